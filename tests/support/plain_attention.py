"""Attention as a user would first write it: static head sizes, a loop that may be empty, and no lagging maximum."""

from math import e, inf, log2
from typing import Annotated

import turnout as tn

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)
HEAD_DIM = tn.Switch("head_dim", 64, 128)
MASK = tn.Switch("mask", "none", "causal")


def attention_schedule(arch: tn.Arch, head_dim: int, mask: str) -> tn.Schedule:
    if arch == tn.sm90:
        bm = 192 if head_dim == 64 else 128
        return tn.Schedule(
            tile=(bm, 128),
            warps=(bm // 16, 1),
            depth={"q": 1, "k": 2, "v": 2},
            order=("scores", tn.lag("output"), "softmax", "rescale"),
            turns=("scores", "output"),
            skip_if_one=("rescale",),  # A warp whose factors are all 1 skips the multiply.
            persistent=True,
            last_first=mask == "causal",  # Late query blocks see the most keys.
        )
    if head_dim == 64:
        return tn.Schedule(tile=(128, 128), warps=(4, 1), depth=1)
    if arch == tn.sm86:
        return tn.Schedule(tile=(128, 128), warps=(8, 1), depth=1, in_registers=("q",))
    return tn.Schedule(tile=(128, 64), warps=(4, 1), depth=1)


@tn.kernel(schedule=attention_schedule)
def attention(
    plan: tn.Schedule,
    q: Annotated[tn.In, DTYPE, "batch", "seq_q", "heads", HEAD_DIM],
    k: Annotated[tn.In, DTYPE, "batch", "seq_k", "kv_heads", HEAD_DIM],
    v: Annotated[tn.In, DTYPE, "batch", "seq_k", "kv_heads", HEAD_DIM],
    out: Annotated[tn.Out, DTYPE, "batch", "seq_q", "heads", HEAD_DIM],
    lse: Annotated[tn.Out, tn.f32, "batch", "heads", "seq_q"],
    scale: tn.f32,
    *,
    mask: Annotated[str, MASK],
) -> None:
    """softmax(scale * q @ k.T) @ v. The causal diagonal ends at the last key."""
    bm, bn = plan.tile
    batch, seq_q, heads, head_dim = q.shape
    _, seq_k, kv_heads, _ = k.shape
    tn.require(heads % kv_heads == 0, "heads must be a multiple of kv_heads")
    tn.require(scale > 0, "scale must be positive")
    scale2 = scale * log2(e)

    def visible(row: tn.Index) -> tn.Index:
        """How many keys a query row sees."""
        return tn.clamp(row + 1 + seq_k - seq_q, 0, seq_k) if mask == "causal" else seq_k

    for i, h, b in tn.tiles(tn.cdiv(seq_q, bm), heads, batch):
        kv_head = h // (heads // kv_heads)
        keys, values = k[b, :, kv_head].tiled(bn), v[b, :, kv_head].tiled(bn)
        query = tn.load(q[b, :, h].tiled(bm)[i])

        # Key blocks below `clear` need no mask; those from `stop` on are never read.
        clear = visible(i * bm) // bn
        stop = tn.cdiv(visible(i * bm + bm - 1), bn)

        peak = tn.var(tn.full((bm, 1), -inf, tn.f32))
        mass = tn.var(tn.zeros((bm, 1), tn.f32))
        acc = tn.var(tn.zeros((bm, head_dim), tn.f32))

        for j in tn.loop(stop, reverse=True):
            with tn.stage("scores"):
                s = tn.var(query @ tn.load(keys[j]).T)
            with tn.stage("softmax"):
                with tn.when(j >= clear, split=True):
                    row, col = tn.indices(s.shape)
                    s.set(tn.where(col < visible(i * bm + row) - j * bn, s, -inf))
                new_peak = tn.maximum(peak, s.max(axis=1))
                # A row with no key so far must not compute inf - inf.
                base = tn.where(new_peak == -inf, 0.0, new_peak)
                decay = tn.exp2((peak - base) * scale2)
                p = tn.exp2(s * scale2 - base * scale2)
                mass.set(mass * decay + p.partial_sum(axis=1))
                peak.set(new_peak)
            with tn.stage("rescale"):
                weights = p.to(v.dtype)
                acc *= decay
            with tn.stage("output"):
                acc += weights @ tn.load(values[j])

        total = mass.total()
        norm = tn.where(total > 0, 1 / total, 0.0)
        tn.store(out[b, :, h].tiled(bm)[i], (acc * norm).to(out.dtype))
        tn.store(lse[b, h].tiled(bm)[i], (peak * scale + tn.log(total))[:, 0])
