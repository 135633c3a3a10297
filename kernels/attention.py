"""Flash attention's forward pass: an online softmax over blocks of keys."""

from math import e, inf, log2
from typing import Annotated

import turnout as tn
from turnout.kernels.attention_schedules import Plan, schedule

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)
HEAD_DIM = tn.Switch("head_dim", 64, 96, 128, 192, 256, pick=lambda q: q.shape[-1])
MASK = tn.Switch("mask", "none", "causal")

F32_MAX, F32_TINY = 3.4028234e38, 2.0**-149


@tn.kernel(schedule=schedule)
def attention(
    plan: Plan,
    q: Annotated[tn.In, DTYPE, "batch", "seq_q", "heads", "d"],
    k: Annotated[tn.In, DTYPE, "batch", "seq_k", "kv_heads", "d"],
    v: Annotated[tn.In, DTYPE, "batch", "seq_k", "kv_heads", "d"],
    out: Annotated[tn.Out, DTYPE, "batch", "seq_q", "heads", "d"],
    lse: Annotated[tn.Out, tn.f32, "batch", "heads", "seq_q", tn.Strides(align=4)],
    scale: tn.f32,
    *,
    head_dim: Annotated[int, HEAD_DIM],
    mask: Annotated[str, MASK] = "none",
) -> None:
    """out = softmax(scale * q @ k.T) @ v, with each row's log-sum-exp. The causal diagonal ends at the last key."""
    bm, bn = plan.tile
    batch, seq_q, heads, d = q.shape
    _, seq_k, kv_heads, _ = k.shape
    tn.require(d <= head_dim, f"the head size must be at most head_dim, {head_dim}")
    tn.require(kv_heads > 0, "k and v must have at least one head")
    tn.require(heads % kv_heads == 0, "q's heads must be a multiple of k's and v's")
    tn.require((scale >= 0) & (scale < F32_MAX / 2), "scale must be finite and not negative")
    group = heads // kv_heads
    in_l2 = plan.l2_share // (4 * head_dim) // tn.maximum(seq_k, 1) if plan.l2_share else 1

    # A weight is exp2(s * rate - peak * rate). The two products round differently, and past 2^26 the gap could
    # overflow. There f32 scores are too coarse to feel the scale's last bit, so a power of two stands in for it.
    exact_rate = tn.maximum(scale * log2(e), F32_TINY)
    coarse_rate = tn.exp2(tn.floor(tn.log2(tn.maximum(scale, F32_TINY))))
    coarse_from = 2.0**26 / exact_rate
    lowest = -F32_MAX / tn.maximum(coarse_rate, 1.0)  # Finite, so that a row with no key computes no inf - inf.

    def visible(row: tn.Index) -> tn.Index:
        """How many keys a query row sees."""
        keys: tn.Index = tn.clamp(row + 1 + seq_k - seq_q, 0, seq_k) if mask == "causal" else seq_k
        return keys

    for i, member, kv_head, b in tn.tiles(tn.cdiv(seq_q, bm), group, kv_heads, batch, interleave=in_l2):
        h = kv_head * group + member
        keys, values = k[b, :, kv_head].tiled(bn, head_dim), v[b, :, kv_head].tiled(bn, head_dim)
        query = tn.load(q[b, :, h].tiled(bm, head_dim)[i, 0])

        # Key blocks below `clear` need no mask, and those from `stop` on are never read. There is always one.
        clear = visible(i * bm) // bn
        stop = tn.maximum(tn.cdiv(visible(i * bm + bm - 1), bn), 1)

        peak = tn.var(tn.full((bm, 1), lowest))
        mass = tn.var(tn.zeros((bm, 1)))
        acc = tn.var(tn.zeros((bm, head_dim)))
        for j in tn.loop(stop, reverse=True):
            with tn.stage("scores"):
                s = tn.var(query @ tn.load(keys[j, 0]).T)
            with tn.stage("peak"):
                with tn.when(j >= clear, split=True):
                    row, col = tn.indices(s.shape)
                    s.set(tn.where(col < visible(i * bm + row) - j * bn, s, -inf))
                new_peak = tn.maximum(peak, s.max(axis=1))
                if plan.slack:
                    new_peak = tn.where((new_peak - peak) * exact_rate > plan.slack, new_peak, peak)
                decay = tn.exp2((peak - new_peak) * exact_rate)
                peak.set(new_peak)
                mass *= decay
            with tn.stage("weights"):
                rate = tn.where(abs(new_peak) < coarse_from, exact_rate, coarse_rate)
                p = tn.exp2(s * rate - new_peak * rate)
                mass += p.partial_sum(axis=1)
            with tn.stage("narrow"):
                weights = p.to(v.dtype)
            with tn.stage("rescale"):
                acc *= decay
            with tn.stage("output"):
                acc += weights @ tn.load(values[j, 0])

        total = mass.total()
        tn.store(lse[b, h].tiled(bm)[i], tn.where(total > 0, peak * scale + tn.log(total), -inf)[:, 0])
        norm = tn.where(total > 0, 1 / total, 0.0)
        tn.store(out[b, :, h].tiled(bm, head_dim)[i, 0], (acc * norm).to(out.dtype))
