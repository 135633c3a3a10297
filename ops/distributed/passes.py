"""Context-parallel attention, a step at a time.

A rank's queries stay where they are, and the keys and values go round the ring. Each step starts a transfer, computes
one block, and only then waits for what the next step needs. Sums over the steps are kept in float32.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from turnout.ops.attention.functions import flash_attn_func
from turnout.ops.attention.gradients import Saved, gradients_of
from turnout.ops.distributed.ring import Ring
from turnout.ops.distributed.zigzag import Block, block_over, own_block_in_two


class Options(NamedTuple):
    """What a call takes besides its tensors and its group."""

    causal: bool
    scale: float | None
    cap: float
    margin: int
    deterministic: bool


class RingAttention(torch.autograd.Function):
    """It saves only a rank's own keys and values, so the backward pass sends them round again."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: Ring, options: Options) -> tuple[Tensor, Tensor]:
        out, lse = _forward(q, k, v, ring, options)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.ring, ctx.options = ring, options
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        rows = _Rows(q=q, out=out, lse=lse, dout=dout, dlse=dlse, dq=_new_sum(q))
        dk, dv = _backward(rows, k, v, ctx.ring, ctx.options)
        return rows.dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None, None


def _forward(q: Tensor, k: Tensor, v: Tensor, ring: Ring, options: Options) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp of this rank's queries, over the keys of all ranks."""
    held = [k, v]
    for step in range(ring.size):
        is_last = step == ring.size - 1
        transfer = ring.pass_on() if is_last else ring.pass_on(*held)
        block = block_over(ring.owner_in(step), rank=ring.rank, queries=q.shape[1], causal=options.causal)
        part, part_lse = _attend(block, q, held, options)
        if step == 0:  # The first block has every query.
            out, lse = part.float(), part_lse
        else:
            _merge(out[:, block.queries], lse[..., block.queries], part, part_lse)
        held = transfer.wait()
    return out.to(q.dtype), lse


def _attend(block: Block, q: Tensor, held: list[Tensor], options: Options) -> tuple[Tensor, Tensor]:
    k, v = held
    results: tuple[Tensor, Tensor] = flash_attn_func(
        q[:, block.queries],
        k[:, block.keys],
        v[:, block.keys],
        softmax_scale=options.scale,
        causal=block.causal,
        softcap=options.cap,
        sm_margin=options.margin,
        return_attn_probs=True,
    )
    return results


def _merge(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    """Updates `out` and `lse` in place, so that they cover the keys of one more part."""
    # The part's share of the softmax. A part with no key has none, even where it is the only one so far.
    share = torch.where(part_lse.isneginf(), 0.0, torch.sigmoid(part_lse - lse))
    share = share.transpose(1, 2)[..., None]
    out.mul_(1 - share).addcmul_(part, share)
    lse.copy_(torch.logaddexp(lse, part_lse))


class _Rows(NamedTuple):
    """What the backward pass has for each of this rank's queries. `out` and `lse` are over the keys of all ranks."""

    q: Tensor
    out: Tensor
    lse: Tensor
    dout: Tensor
    dlse: Tensor
    dq: Tensor  # the sum so far


def _backward(rows: _Rows, k: Tensor, v: Tensor, ring: Ring, options: Options) -> list[Tensor]:
    """Adds up the gradient of q in `rows`, and returns those of this rank's keys and values.

    The sums of the keys' and values' gradients follow them round the ring, one step behind, and end at their owner.
    Nothing could hide the first transfer or the last, except a rank's block over its own keys. So half of that block
    comes first, and half last.
    """
    queries = rows.q.shape[1]
    first_block, last_block = own_block_in_two(queries, options.causal)
    own_sums = [_new_sum(k), _new_sum(v)]

    transfer = ring.pass_on(k, v)
    _add_to(own_sums, first_block, _differentiate(first_block, rows, [k, v], options))
    held = transfer.wait()

    sums: list[Tensor] = []  # of the keys and values that were held in the step before
    for step in range(1, ring.size):
        onward = held if step < ring.size - 1 else []  # The next rank has its own keys already.
        transfer = ring.pass_on(*onward, *sums)
        block = block_over(ring.owner_in(step), rank=ring.rank, queries=queries, causal=options.causal)
        parts = _differentiate(block, rows, held, options)
        arrived = transfer.wait()
        held, sums = arrived[: len(onward)], arrived[len(onward) :]
        if step == 1:  # These keys come straight from their owner.
            sums = [_new_sum(k), _new_sum(v)]
        _add_to(sums, block, parts)

    transfer = ring.pass_on(*sums)
    _add_to(own_sums, last_block, _differentiate(last_block, rows, [k, v], options))
    return [own.add_(others) for own, others in zip(own_sums, transfer.wait())]


def _differentiate(block: Block, rows: _Rows, held: list[Tensor], options: Options) -> list[Tensor]:
    """Adds a block's part of the gradient of q to `rows`, and returns its parts of those of the keys and values.

    Given the log-sum-exp over all keys, the kernel finds the very weights that the whole softmax gives these.
    """
    k, v = held
    saved = Saved(
        q=rows.q[:, block.queries],
        k=k[:, block.keys],
        v=v[:, block.keys],
        out=rows.out[:, block.queries],
        lse=rows.lse[..., block.queries],
        cu_q=None,
        cu_k=None,
        used_q=None,
        used_k=None,
        scale=options.scale,
        left=-1,
        right=0 if block.causal else -1,
        chunk=0,
        cap=options.cap,
        deterministic=options.deterministic,
    )
    dq, dk, dv = gradients_of(saved, rows.dout[:, block.queries], rows.dlse[..., block.queries])
    rows.dq[:, block.queries].add_(dq)
    return [dk, dv]


def _new_sum(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.float32)


def _add_to(sums: list[Tensor], block: Block, parts: list[Tensor]) -> None:
    for total, part in zip(sums, parts):
        total[:, block.keys].add_(part)
