"""Gated linear attention, with a gate for each token and head. Token by token it is

    state = exp(gate) * state + outer(k, v)
    out = q @ state

A block walks one head a chunk at a time. Within a chunk this is attention with a decay, and the state brings the rest.
"""

import math
from typing import Annotated

import turnout as tn

Keys = Annotated[tn.In, tn.bf16, "batch", "heads", "length", tn.Switch("d", 128, 64)]


def schedule(arch: tn.Arch) -> tn.Schedule:
    # A trip is a chain of small products, so a second block keeps the tensor cores busy where it fits.
    return tn.Schedule(tile=(64, 64), warps=(4, 1), depth=2, resident=2 if arch == tn.sm90 else 1)


@tn.kernel(schedule=schedule)
def linear_attention(
    plan: tn.Schedule,
    q: Keys,
    k: Keys,
    v: Annotated[tn.In, tn.bf16, "batch", "heads", "length", "width"],
    gates: Annotated[tn.In, tn.f32, "batch", "heads", "length", tn.Strides(align=4)],
    out: Annotated[tn.Out, tn.bf16, "batch", "heads", "length", "width"],
) -> None:
    """The gates are logarithms, at most 0. Each sequence starts from a state of zeros."""
    chunk, columns = plan.tile
    batch, heads, length, d = q.shape
    for j, h, b in tn.tiles(tn.cdiv(v.shape[3], columns), heads, batch):
        state = tn.var(tn.zeros((columns, d)))  # transposed, so that the values are a left operand
        for c in tn.loop(tn.cdiv(length, chunk)):
            queries, keys = tn.load(q[b, h].tiled(chunk)[c]), tn.load(k[b, h].tiled(chunk)[c])
            values = tn.load(v[b, h].tiled(chunk, columns)[c, j])
            steps = tn.load(gates[b, h].tiled(chunk)[c]) * math.log2(math.e)
            decay, whole = tn.cumsum(steps, axis=0), steps.sum(axis=0)

            later, earlier = tn.indices((chunk, chunk))
            scores = tn.where(later >= earlier, queries @ keys.T * tn.exp2(decay[:, None] - decay), 0)
            result = tn.var(queries @ state.to(q.dtype).T * tn.exp2(decay)[:, None])
            result += scores.to(v.dtype) @ values
            tn.store(out[b, h].tiled(chunk, columns)[c, j], result.to(out.dtype))

            state *= tn.exp2(whole)
            state += (values.T * tn.exp2(whole - decay)).to(v.dtype) @ keys
