"""From checked arguments to one call of a Mamba kernel: copies, conversions and outputs."""

from typing import Any

import torch
from torch import Tensor

from turnout.kernels.mamba.chunk_scan import mamba_chunk_scan
from turnout.kernels.mamba.selective_scan import selective_scan
from turnout.kernels.mamba.state_update import selective_state_update
from turnout.ops.library.operators import Operator
from turnout.ops.library.tensors import copied, of_one_dtype, padded, readable


def _chunk_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None, dt_bias: Tensor | None,
    initial_states: Tensor | None, seq_idx: Tensor | None, cu_seqlens: Tensor | None,
    softplus: bool, least: float, most: float, gives_final: bool, ends_dtype: torch.dtype | None,
) -> list[Tensor]:  # fmt: skip
    (batch, _, heads, p), n = x.shape, B.shape[3]
    state = (heads, padded(p, x.dtype), padded(n, x.dtype))
    xs, bs, cs, zs = (None if each is None else readable(each.to(x.dtype)) for each in (x, B, C, z))
    out = x.new_empty((*x.shape[:3], state[1]))
    final, ends = (
        x.new_empty((count, *state), dtype=torch.float32) if wanted else None
        for count, wanted in ((batch, gives_final), (0 if cu_seqlens is None else len(cu_seqlens) - 1, ends_dtype))
    )
    skip = None if D is None else _grown((D if D.dim() == 2 else D[:, None]).expand(heads, p), state[:2])
    initial = None if initial_states is None else readable(_grown(initial_states.float(), state))
    extras = (seq_idx, cu_seqlens, initial, final, ends, softplus, least, most)
    mamba_chunk_scan(xs, dt, A.float(), bs, cs, out, skip, zs, dt_bias, *extras)
    results = [out[..., :p].contiguous()]
    results += [] if final is None else [final[..., :p, :n].contiguous()]
    return results + ([] if ends is None else [ends[..., :p, :n].to(ends_dtype).contiguous()])


def _chunk_scan_results(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, *rest: Any) -> list[Tensor]:
    (cu_seqlens, _, _, _, gives_final, ends_dtype), state = rest[-6:], (*x.shape[2:], B.shape[3])
    final = [x.new_empty((x.shape[0], *state), dtype=torch.float32)] if gives_final else []
    ends = [x.new_empty((cu_seqlens.shape[0] - 1, *state), dtype=ends_dtype)] if ends_dtype else []
    return [x.new_empty(x.shape), *final, *ends]


def _scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    delta_bias: Tensor | None, softplus: bool, gives_final: bool,
) -> list[Tensor]:  # fmt: skip
    (batch, channels, time), n = u.shape, A.shape[1]

    def mixer(tensor: Tensor) -> Tensor:
        if tensor.dim() == 2:
            return tensor[None, :, :, None].expand(batch, channels, n, time)
        return readable(tensor if tensor.dim() == 4 else tensor[:, None])

    us, deltas, zs = (x if x is None or x.stride(2) == 1 else x.contiguous() for x in of_one_dtype(u, delta, z))
    out, *final = _scan_results(us, delta, A, gives_final)
    if channels:
        extras = (D, zs, delta_bias, final[0] if final else None, softplus)
        selective_scan(us, deltas, A.float(), *map(mixer, of_one_dtype(B, C)), out, *extras)
    return [out.to(u.dtype), *final]


def _scan_results(u: Tensor, delta: Tensor, A: Tensor, *rest: Any) -> list[Tensor]:
    return [u.new_empty(u.shape), *([u.new_empty((u.shape[0], *A.shape), dtype=torch.float32)] if rest[-1] else [])]


def _update(
    state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    dt_bias: Tensor | None, slots: Tensor | None, softplus: bool,
) -> Tensor:  # fmt: skip
    def with_heads(tensor: Any, at: int = 1) -> Any:
        return tensor if state.dim() > 3 or tensor is None else tensor.unsqueeze(at)

    xs, zs = of_one_dtype(x, z)
    out: Tensor = xs.new_empty(x.shape)
    mixers = [each if each.dim() == 3 else each[:, None] for each in of_one_dtype(B, C)]
    first = (*map(with_heads, (state, xs, dt)), with_heads(A.float(), 0), *mixers, with_heads(out))
    extras = (with_heads(D, 0), with_heads(zs), with_heads(dt_bias, 0), slots)
    selective_state_update(*first, *extras, softplus)
    torch.autograd.graph.increment_version(state)
    return out.to(x.dtype)


def _grown(tensor: Tensor, last: tuple[int, ...]) -> Tensor:
    """The tensor, or a copy with zeros that make its last dimensions these."""
    return tensor if tensor.shape[-len(last) :] == last else copied(tensor, (*tensor.shape[: -len(last)], *last))


chunk_scan = Operator("mamba_chunk_scan_combined", _chunk_scan, _chunk_scan_results)
scan = Operator("selective_scan_fn", _scan, _scan_results)
update = Operator("selective_state_update", _update, lambda state, x, *_: x.new_empty(x.shape), mutates=("state",))
