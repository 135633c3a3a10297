"""The three functions of `mamba_ssm`, with its argument names, order and defaults."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from turnout.dsl.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from turnout.kernels.mamba.steps import MAX_STATES
from turnout.ops.library.operators import autocast
from turnout.ops.library.replay import replayed
from turnout.ops.library.shapes import check_shapes
from turnout.ops.library.tensors import (
    FLOATS,
    check_devices,
    check_floats,
    check_tensor,
)
from turnout.ops.mamba import calls as calls

Tensor = torch.Tensor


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

    `chunk_size` is checked and changes nothing: the kernel has a chunk length of its own.
    """
    name = "mamba_chunk_scan_combined"
    (x,) = autocast(x)
    optional = {"D": D, "z": z, "dt_bias": dt_bias, "initial_states": initial_states}
    given = check_floats(name, {"x": x, "dt": dt, "A": A, "B": B, "C": C}, optional)
    if x.dtype == torch.float32:
        raise UnsupportedError(f"{name}: x is float32, and tensor cores need float16 or bfloat16; convert it")
    indices = _indices(name, x, seq_idx=seq_idx, cu_seqlens=cu_seqlens)
    tokens, mixer = "batch time heads p", "batch time groups n"
    shapes = {"x": tokens, "z": tokens, "dt": "batch time heads", "B": mixer, "C": mixer, "D": "heads | heads p"}
    shapes |= {"A": "heads", "dt_bias": "heads", "initial_states": "starts heads p n", "seq_idx": "batch time"}
    sizes = _sizes(name, given | indices, shapes | {"cu_seqlens": "edges"})
    batch, sequences = x.shape[0], sizes.get("edges", 1) - 1
    if not isinstance(chunk_size, numbers.Integral) or chunk_size < 1:
        raise ArgumentError(f"{name}: chunk_size must be a positive integer, not {chunk_size!r}")
    if not hasattr(dt_limit, "__len__") or len(dt_limit) != 2 or not dt_limit[0] <= dt_limit[1]:
        raise ArgumentError(f"{name}: dt_limit must be a pair of numbers, the least first, not {dt_limit!r}")
    if state_dtype not in (None, *FLOATS):
        raise ArgumentTypeError(f"{name}: state_dtype must be float16, bfloat16 or float32, not {state_dtype!r}")
    if cu_seqlens is None and return_varlen_states:
        raise ArgumentError(f"{name}: return_varlen_states needs cu_seqlens")
    if cu_seqlens is not None and (batch != 1 or sequences < 0):
        raise ArgumentError(f"{name}: cu_seqlens needs an entry and a batch of 1, and x has shape {tuple(x.shape)}")
    if sizes.get("starts", batch) != batch and not (sequences and sizes["starts"] == sequences):
        wanted = f"{batch}, one for each row" + f", or {sequences}, one for each sequence" * (sequences > 1)
        raise ArgumentError(f"{name}: initial_states has {sizes['starts']} states, but must have {wanted}")

    tensors = (x, dt, A, B, C, D, z, dt_bias, initial_states, indices.get("seq_idx"), indices.get("cu_seqlens"))
    wanted = bool(return_final_states), (state_dtype or C.dtype) if return_varlen_states else None
    results = calls.chunk_scan(*tensors, bool(dt_softplus), float(dt_limit[0]), float(dt_limit[1]), *wanted)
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
    """Mamba-1's scan, with time last. Returns the output, or with `return_last_state` that and the state."""
    name = "selective_scan_fn"
    if isinstance(A, Tensor) and A.is_complex():
        raise UnsupportedError(f"{name}: A is complex, and only a real A is supported")
    given = check_floats(
        name, {"u": u, "delta": delta, "A": A, "B": B, "C": C}, {"D": D, "z": z, "delta_bias": delta_bias}
    )
    shapes = dict.fromkeys(("u", "delta", "z"), "batch channels time") | {"D": "channels", "delta_bias": "channels"}
    shapes |= {mixer: f"channels n | batch n time | batch {mixer}_groups n time" for mixer in "BC"}
    _sizes(name, given, shapes | {"A": "channels n"})
    results = calls.scan(u, delta, A, B, C, D, z, delta_bias, bool(delta_softplus), bool(return_last_state))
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
    """One step of either Mamba: updates `state` in place, and returns the output."""
    name = "selective_state_update"
    required = {"state": state, "x": x, "dt": dt, "A": A, "B": B, "C": C}
    given = check_floats(name, required, {"D": D, "z": z, "dt_bias": dt_bias})
    indices = _indices(name, x, state_batch_indices=state_batch_indices)
    heads = "heads" * (state.dim() > 3)
    shapes = {
        "state": f"{'pool' if indices else 'batch'} {heads} p n",
        "A": f"{heads} p n",
        "state_batch_indices": "batch",
    }
    shapes |= dict.fromkeys(("x", "dt", "z"), f"batch {heads} p") | dict.fromkeys(("D", "dt_bias"), f"{heads} p")
    _sizes(name, given | indices, shapes | dict.fromkeys("BC", "batch n | batch groups n"))
    slots = indices.get("state_batch_indices")
    return calls.update(state, x, dt, A, B, C, D, z, dt_bias, slots, bool(dt_softplus))  # type: ignore[no-any-return]


def _indices(function: str, beside: Tensor, **tensors: Tensor | None) -> dict[str, Tensor]:
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    for name, tensor in given.items():
        check_tensor(function, name, tensor, (torch.int32, torch.int64))
    check_devices(function, x=beside, **given)
    return {name: _narrowed(tensor, is_labels=name == "seq_idx") for name, tensor in given.items()}


def _narrowed(indices: Tensor, is_labels: bool) -> Tensor:
    """As int32, with the same meaning. A plain conversion would wrap, and turn 2^32 into a valid 0."""
    if indices.dtype is torch.int32:
        return indices
    if is_labels and indices.dim() == 2:  # All that counts is where they change, from a 0 before each row.
        before = torch.nn.functional.pad(indices, (1, 0))[:, :-1]
        return (indices != before).cumsum(1, dtype=torch.int32)
    return indices.clamp(-1, torch.iinfo(torch.int32).max).int()


def _sizes(function: str, tensors: Mapping[str, Tensor], shapes: Mapping[str, str]) -> dict[str, int]:
    sizes = check_shapes(function, tensors, shapes)
    if sizes["n"] > MAX_STATES:
        raise ArgumentError(f"{function}: the state size is {sizes['n']}, and the limit is {MAX_STATES}")
    return sizes
