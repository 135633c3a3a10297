"""The three functions of `mamba_ssm`, with its argument names, order and defaults."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from turnout.dsl.errors import ArgumentError, UnsupportedError
from turnout.kernels.mamba.steps import MAX_STATES
from turnout.ops.library.indices import as_indices, as_labels, checked_integers
from turnout.ops.library.operators import autocast
from turnout.ops.library.replay import replayed
from turnout.ops.library.shapes import check_shapes
from turnout.ops.library.tensors import check_floats
from turnout.ops.mamba import calls, gradients, selective_gradients  # noqa: F401  (Two give the calls backward passes.)
from turnout.ops.mamba.options import check_scan_options

# Each argument's dimensions, as `check_shapes` reads them.
CHUNK_SCAN_SHAPES = {
    "x": "batch time heads p",
    "dt": "batch time heads",
    "A": "heads",
    "B": "batch time groups n",
    "C": "batch time groups n",
    "D": "heads | heads p",
    "z": "batch time heads p",
    "dt_bias": "heads",
    "initial_states": "starts heads p n",
    "seq_idx": "batch time",
    "cu_seqlens": "edges",
}
SCAN_SHAPES = {
    "u": "batch channels time",
    "delta": "batch channels time",
    "A": "channels n",
    "B": "channels n | batch n time | batch B_groups n time",
    "C": "channels n | batch n time | batch C_groups n time",
    "D": "channels",
    "z": "batch channels time",
    "delta_bias": "channels",
}


@replayed
def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """Mamba-2's scan. Returns the output, then the final states and each sequence's, if they are asked for.

        x, z              (batch, time, heads, p)
        dt                (batch, time, heads)
        A, dt_bias        (heads)
        B, C              (batch, time, groups, n)
        D                 (heads) or (heads, p)
        initial_states    (batch, heads, p, n), or one for each sequence of cu_seqlens
        seq_idx           (batch, time): the state returns to zero where it changes
        cu_seqlens        (sequences + 1): where each sequence starts, in a batch of 1

    `chunk_size` is checked and changes nothing: the kernel has a chunk length of its own.
    """
    name = "mamba_chunk_scan_combined"
    (x,) = autocast(x)
    optional = {"D": D, "z": z, "dt_bias": dt_bias, "initial_states": initial_states}
    given = check_floats(name, {"x": x, "dt": dt, "A": A, "B": B, "C": C}, optional)
    if x.dtype == torch.float32:
        raise UnsupportedError(f"{name}: x is float32, and tensor cores need float16 or bfloat16; convert it")
    indices = checked_integers(name, x, seq_idx=seq_idx, cu_seqlens=cu_seqlens)
    sizes = _checked_sizes(name, given | indices, CHUNK_SCAN_SHAPES)
    batch = sizes["batch"]
    sequences = sizes.get("edges", 1) - 1
    check_scan_options(name, chunk_size, dt_limit, state_dtype)
    if cu_seqlens is None and return_varlen_states:
        raise ArgumentError(f"{name}: return_varlen_states needs cu_seqlens")
    if cu_seqlens is not None and (batch != 1 or sequences < 0):
        raise ArgumentError(f"{name}: cu_seqlens needs an entry and a batch of 1, and x has shape {tuple(x.shape)}")
    states = sizes.get("starts", batch)
    if states != batch and not (sequences and states == sequences):
        wanted = f"{batch}, one for each row"
        if sequences > 1:
            wanted += f", or {sequences}, one for each sequence"
        raise ArgumentError(f"{name}: initial_states has {states} states, but must have {wanted}")

    results = calls.chunk_scan(
        x=x,
        dt=dt,
        A=A,
        B=B,
        C=C,
        D=D,
        z=z,
        dt_bias=dt_bias,
        initial_states=initial_states,
        seq_idx=as_labels(seq_idx),
        cu_seqlens=as_indices(cu_seqlens),
        softplus=bool(dt_softplus),
        least=float(dt_limit[0]),
        most=float(dt_limit[1]),
        gives_final=bool(return_final_states),
        ends_dtype=(state_dtype or C.dtype) if return_varlen_states else None,
    )
    return tuple(results) if len(results) > 1 else results[0]


@replayed
def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """Mamba-1's scan, with time last. Returns the output, or with `return_last_state` that and the state.

    u, delta, z       (batch, channels, time)
    A                 (channels, n), and real
    B, C              (channels, n), (batch, n, time) or (batch, groups, n, time)
    D, delta_bias     (channels)
    """
    name = "selective_scan_fn"
    if isinstance(A, Tensor) and A.is_complex():
        raise UnsupportedError(f"{name}: A is complex, and only a real A is supported")
    required = {"u": u, "delta": delta, "A": A, "B": B, "C": C}
    optional = {"D": D, "z": z, "delta_bias": delta_bias}
    _checked_sizes(name, check_floats(name, required, optional), SCAN_SHAPES)
    results = calls.scan(**required, **optional, softplus=bool(delta_softplus), gives_final=bool(return_last_state))
    return tuple(results) if return_last_state else results[0]


@replayed
def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """One step of either Mamba: updates `state` in place, and returns the output. For Mamba-1, leave out `heads`.

    state                  (batch, heads, p, n)
    x, dt, z               (batch, heads, p)
    A                      (heads, p, n)
    B, C                   (batch, n) or (batch, groups, n)
    D, dt_bias             (heads, p)
    state_batch_indices    (batch): each item's row of `state`, which is then a pool. A negative one marks padding.
    """
    name = "selective_state_update"
    required = {"state": state, "x": x, "dt": dt, "A": A, "B": B, "C": C}
    optional = {"D": D, "z": z, "dt_bias": dt_bias}
    given = check_floats(name, required, optional)
    indices = checked_integers(name, x, state_batch_indices=state_batch_indices)
    slots = as_indices(state_batch_indices)
    _checked_sizes(name, given | indices, _update_shapes(has_heads=state.dim() > 3, is_pool=slots is not None))
    out: Tensor = calls.update(**required, **optional, slots=slots, softplus=bool(dt_softplus))
    return out


def _update_shapes(has_heads: bool, is_pool: bool) -> dict[str, str]:
    channels = "heads p" if has_heads else "p"
    rows = "pool" if is_pool else "batch"
    return {
        "state": f"{rows} {channels} n",
        "x": f"batch {channels}",
        "dt": f"batch {channels}",
        "A": f"{channels} n",
        "B": "batch n | batch groups n",
        "C": "batch n | batch groups n",
        "D": channels,
        "z": f"batch {channels}",
        "dt_bias": channels,
        "state_batch_indices": "batch",
    }


def _checked_sizes(function: str, tensors: Mapping[str, Tensor], shapes: Mapping[str, str]) -> dict[str, int]:
    sizes = check_shapes(function, tensors, shapes)
    if sizes["n"] > MAX_STATES:
        raise ArgumentError(f"{function}: the state size is {sizes['n']}, and the limit is {MAX_STATES}")
    return sizes
