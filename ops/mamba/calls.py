"""From checked arguments to one call of a Mamba kernel: copies, conversions and outputs.

The parameters of each `_run_` function are the schema of a torch operator. Beside it stands a function that only
allocates its results, for `torch.compile` to trace with.
"""

from typing import Any

import torch
from torch import Tensor

from turnout.kernels.mamba.chunk_scan import mamba_chunk_scan
from turnout.kernels.mamba.selective_scan import selective_scan
from turnout.kernels.mamba.spans import Field
from turnout.kernels.mamba.state_update import selective_state_update
from turnout.ops.library.operators import Operator, by_name
from turnout.ops.library.tensors import capacity, copied, of_one_dtype, padded, readable
from turnout.ops.mamba.cuts import count_cuts


def _run_chunk_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    softplus: bool,
    least: float,
    most: float,
    gives_final: bool,
    ends_dtype: torch.dtype | None,
) -> list[Tensor]:
    """The output, then each row's final state if `gives_final`, then each sequence's if there is an `ends_dtype`."""
    batch, time, heads, p = x.shape
    n = B.shape[3]
    inputs = chunk_scan_inputs(x, dt, A, B, C, D, z, dt_bias, initial_states)
    state_shape = (*inputs["x"].shape[2:], inputs["B"].shape[3])

    out = x.new_empty(inputs["x"].shape)
    final = ends = None
    if gives_final:
        final = x.new_empty((batch, *state_shape), dtype=torch.float32)
    if ends_dtype is not None:
        ends = x.new_empty((count_sequences(cu_seqlens), *state_shape), dtype=torch.float32)
    is_packed = seq_idx is not None or cu_seqlens is not None
    cuts = count_cuts(batch, time, heads, p, count_sequences(cu_seqlens), capacity(x.device)[0])

    mamba_chunk_scan(
        **inputs,
        out=out,
        seq_idx=seq_idx,
        cu_seqlens=cu_seqlens,
        final=final,
        ends=ends,
        softplus=softplus,
        least=least,
        most=most,
        span_gains=x.new_empty((batch, cuts, *state_shape), dtype=torch.float32) if cuts else None,
        span_decays=x.new_empty((batch, cuts, heads), dtype=torch.float32) if cuts else None,
        cut_table=x.new_empty((batch, cuts, len(Field)), dtype=torch.int32) if cuts and is_packed else None,
    )
    results = [out[..., :p].contiguous()]
    if final is not None:
        results.append(final[..., :p, :n].contiguous())
    if ends is not None:
        results.append(ends[..., :p, :n].to(ends_dtype).contiguous())
    return results


def chunk_scan_inputs(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
) -> dict[str, Any]:
    """As the kernels of both passes take them, in the same order.

    Tensor cores read rows of whole 16 bytes, so the kernels see p and n padded with zeros.
    """
    heads, p = x.shape[2:]
    padded_p = padded(p, x.dtype)
    skip = None
    if D is not None:
        per_channel = D if D.dim() == 2 else D[:, None]
        skip = _padded_to(per_channel.expand(heads, p), (heads, padded_p))
    return {
        "x": readable(x),
        "dt": dt,
        "A": A.float(),
        "B": readable(B.to(x.dtype)),
        "C": readable(C.to(x.dtype)),
        "D": skip,
        "z": None if z is None else readable(z.to(x.dtype)),
        "dt_bias": dt_bias,
        "initial": padded_states(initial_states, (heads, padded_p, padded(B.shape[3], x.dtype))),
    }


def padded_states(states: Tensor | None, state_shape: tuple[int, ...]) -> Tensor | None:
    return None if states is None else readable(_padded_to(states.float(), state_shape))


def _chunk_scan_results(
    x: Tensor, B: Tensor, cu_seqlens: Tensor | None, gives_final: bool, ends_dtype: torch.dtype | None
) -> list[Tensor]:
    batch, _, heads, p = x.shape
    state_shape = (heads, p, B.shape[3])
    results = [x.new_empty(x.shape)]
    if gives_final:
        results.append(x.new_empty((batch, *state_shape), dtype=torch.float32))
    if ends_dtype is not None:
        results.append(x.new_empty((count_sequences(cu_seqlens), *state_shape), dtype=ends_dtype))
    return results


def count_sequences(cu_seqlens: Tensor | None) -> int:
    return 0 if cu_seqlens is None else cu_seqlens.shape[0] - 1


def _padded_to(tensor: Tensor, last_sizes: tuple[int, ...]) -> Tensor:
    """The tensor if its last dimensions have these sizes, and otherwise a copy that zeros fill out to them."""
    rank = len(last_sizes)
    if tensor.shape[-rank:] == last_sizes:
        return tensor
    return copied(tensor, (*tensor.shape[:-rank], *last_sizes))


def _run_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    softplus: bool,
    gives_final: bool,
) -> list[Tensor]:
    """The output, then the last state if `gives_final`."""
    if not u.shape[1]:
        return _scan_results(u, A, gives_final)
    inputs = scan_inputs(u, delta, A, B, C, D, z, delta_bias)
    results = _scan_results(inputs["u"], A, gives_final)
    selective_scan(**inputs, out=results[0], final=results[1] if gives_final else None, softplus=softplus)
    results[0] = results[0].to(u.dtype)
    return results


def scan_inputs(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
) -> dict[str, Any]:
    """As the kernels of both passes take them."""
    batch, channels, time = u.shape

    def with_groups(mixer: Tensor) -> Tensor:
        """B or C, in any of its three forms, as (batch, groups, n, time)."""
        if mixer.dim() == 2:  # It is constant in time, and each channel is a group.
            return mixer[None, :, :, None].expand(batch, channels, A.shape[1], time)
        return readable(mixer if mixer.dim() == 4 else mixer[:, None])

    u, delta, z = of_one_dtype(u, delta, z)
    B, C = of_one_dtype(B, C)
    return {
        "u": with_time_contiguous(u),
        "delta": with_time_contiguous(delta),
        "A": A.float(),
        "B": with_groups(B),
        "C": with_groups(C),
        "D": D,
        "z": None if z is None else with_time_contiguous(z),
        "delta_bias": delta_bias,
    }


def _scan_results(u: Tensor, A: Tensor, gives_final: bool) -> list[Tensor]:
    results = [u.new_empty(u.shape)]
    if gives_final:
        results.append(u.new_empty((u.shape[0], *A.shape), dtype=torch.float32))
    return results


def with_time_contiguous(signal: Tensor) -> Tensor:
    return signal if signal.stride(2) == 1 else signal.contiguous()


def _run_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    slots: Tensor | None,
    softplus: bool,
) -> Tensor:
    has_heads = state.dim() > 3
    out_dtype = x.dtype

    def with_heads(tensor: Tensor | None, dimension: int) -> Tensor | None:
        """To the kernel, Mamba-1 has one head."""
        return tensor if has_heads or tensor is None else tensor.unsqueeze(dimension)

    x, z = of_one_dtype(x, z)
    B, C = of_one_dtype(B, C)
    out: Tensor = x.new_empty(x.shape)
    selective_state_update(
        state=with_heads(state, 1),
        x=with_heads(x, 1),
        dt=with_heads(dt, 1),
        A=with_heads(A.float(), 0),
        B=B if B.dim() == 3 else B[:, None],
        C=C if C.dim() == 3 else C[:, None],
        out=with_heads(out, 1),
        D=with_heads(D, 0),
        z=with_heads(z, 1),
        dt_bias=with_heads(dt_bias, 0),
        slots=slots,
        softplus=softplus,
        tied=A.stride()[-2:] == (0, 0),
    )
    torch.autograd.graph.increment_version(state)
    return out.to(out_dtype)


def _update_result(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


chunk_scan = Operator("mamba_chunk_scan_combined", _run_chunk_scan, by_name(_chunk_scan_results, _run_chunk_scan))
scan = Operator("selective_scan_fn", _run_scan, by_name(_scan_results, _run_scan))
update = Operator("selective_state_update", _run_update, by_name(_update_result, _run_update), mutates=("state",))
