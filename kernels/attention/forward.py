"""Flash attention's forward pass: an online softmax over blocks of keys."""

from math import e, inf, log, log2, nan
from typing import Annotated, Any

import turnout as tn
from turnout.kernels.attention import arguments, axes
from turnout.kernels.attention.append import Rotary, append
from turnout.kernels.attention.axes import DTYPE, RESULT, V_ORDER
from turnout.kernels.attention.combine import ANY, F32_MAX, combine
from turnout.kernels.attention.hooks import follows_its_tile, narrowed, scored
from turnout.kernels.attention.masks import Mask
from turnout.kernels.attention.schedules import Plan, schedule
from turnout.kernels.common import check_inputs
from turnout.kernels.common.sequence_gaps import fill_gaps
from turnout.kernels.common.sequences import Cache, Sequences

Starts = Annotated[tn.In, tn.i32, "batch + 1", ANY]
Each = Annotated[tn.In, tn.i32, "batch", ANY]
Fresh = Annotated[tn.In, DTYPE, "new_rows", "seq_new", "kv_heads", "d"]
Angles = Annotated[tn.In, DTYPE, "positions", "half", ANY]
Descale = Annotated[tn.In, tn.f32, "batch", "kv_heads", ANY]


@tn.kernel(schedule=schedule, default_variants=axes.DEFAULT_VARIANTS, check_inputs=check_inputs.for_attention)
def attention(
    plan: Plan,
    q: Annotated[tn.In, DTYPE, "rows", "seq_q", "heads", "d"],
    k: Annotated[tn.InOut, DTYPE, "k_rows", "seq_k", "kv_heads", "d"],
    v: Annotated[tn.InOut, DTYPE, "k_rows", "seq_k", "kv_heads", "d", V_ORDER],
    out: Annotated[tn.Out, RESULT, "rows", "seq_q", "heads", "d"],
    lse: Annotated[tn.Out, tn.f32, "rows", "heads", "seq_q", tn.Strides(align=4)],
    scale: tn.f32, left: tn.i32 = -1, right: tn.i32 = -1, chunk: tn.i32 = 0, cap: tn.f32 = 0.0, sm_margin: tn.i32 = 0,
    cu_q: Starts = tn.absent, cu_k: Starts = tn.absent, used_q: Each = tn.absent, used_k: Each = tn.absent,
    cache_rows: Each = tn.absent, leftpad: Each = tn.absent,
    pages: Annotated[tn.In, tn.i32, "tables", "most_pages", ANY] = tn.absent,
    new_k: Fresh = tn.absent, new_v: Fresh = tn.absent, cu_new: Starts = tn.absent,
    cos: Angles = tn.absent, sin: Angles = tn.absent, rotary_at: Each = tn.absent, interleaved: tn.boolean = True,
    q_descale: Descale = tn.absent, k_descale: Descale = tn.absent, v_descale: Descale = tn.absent,
    rotated_q: Annotated[tn.InOut, DTYPE, "rows", "seq_q", "heads", "d"] = tn.absent,
    parts: Annotated[tn.InOut, tn.f32, "splits", "rows", "seq_q", "heads", "d"] = tn.absent,
    part_lse: Annotated[tn.InOut, tn.f32, "splits", "rows", "seq_q", "heads", ANY] = tn.absent,
    *, head_dim: Annotated[int, axes.HEAD_DIM], mask: Annotated[str, axes.MASK], short: Annotated[bool, axes.SHORT],
    softcap: Annotated[bool, axes.SOFTCAP], varlen: Annotated[bool, axes.VARLEN],
    paged_kv: Annotated[Any, axes.PAGED_KV], append_kv: Annotated[bool, axes.APPEND_KV],
    pack_gqa: Annotated[bool, axes.PACK_GQA], split: Annotated[bool, axes.SPLIT],
    cluster: bool, score: tn.Hook = None, span: tn.Hook = None,
) -> None:  # fmt: skip
    """out = softmax(scale * q @ k.T) @ v, with each row's log-sum-exp. docs/attention.md describes the arguments."""
    (bm, bn), fp8, levels = plan.tile, q.dtype is tn.e4m3, lse.permute(0, 2, 1)
    (rows, seq_q, heads, _), (k_rows, seq_k, kv_heads, _) = q.shape, k.shape
    arguments.check_heads(q, k, head_dim)
    arguments.check_mask(mask, left, right, chunk)
    arguments.check_cap(softcap, cap)
    arguments.check_softmax(scale, plan.slack, q.dtype)
    tn.require(not split or tn.given(parts) & tn.given(part_lse), "split needs parts and part_lse")

    queries = Sequences(rows, seq_q, *[cu_q, used_q] * varlen)
    keys = Sequences(k_rows, seq_k * pages.shape[1] if paged_kv else seq_k, *[cu_k, used_k] * varlen)
    fresh = Sequences(new_k.shape[0], new_k.shape[1], cu_new) if append_kv else None
    cache = Cache(keys, fresh, cache_rows, leftpad, pages, paged_kv)
    arguments.check_lengths(queries, keys, cu_q, cu_k, used_q, used_k)
    arguments.check_cache(cache, queries.number, seq_k, bn)
    arguments.check_descales(fp8, queries.number, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    arguments.check_new(fresh, queries.number, rotary_at, new_k=new_k, new_v=new_v, cu_new=cu_new, cos=cos, sin=sin)
    if fresh:
        rotary = Rotary(cos, sin, rotary_at, interleaved, mask == "causal" or (left >= 0) | (right >= 0) | (chunk > 0))
        append(fresh, cache, queries, rotary, head_dim, q=(q, rotated_q), k=(new_k, k), v=(new_v, v))

    group, splits = heads // kv_heads, parts.shape[0] if split else 1
    pack, members = (group, 1) if pack_gqa else (1, group)
    in_l2 = plan.l2_share // (4 * head_dim) // tn.maximum(keys.room, 1) if plan.l2_share else 1
    host_rates = None if fp8 and not (softcap or score) else _rates(1.0 if score else cap if softcap else scale, fp8)
    extents = queries.slots(bm, pack), members, kv_heads, splits, rows
    for slot, member, kv_head, part, row in tn.tiles(*extents, interleave=in_l2, spare=sm_margin):
        b, i, q_span, exists = queries.locate(row, slot, bm, pack)
        with tn.when(exists):
            k_span, mine = cache.span(b), (i, kv_head * group + member, pack, bm)
            seen = narrowed(span, Mask(mask, left, right, chunk, q_span.length, k_span.length, i * bm, pack), b)
            q_unit, k_unit, v_unit = (tn.load(x[b, kv_head], fill=1.0) for x in (q_descale, k_descale, v_descale))
            unit = scale * q_unit * k_unit if fp8 else scale
            exact_rate, coarse_rate, coarse_from, lowest = host_rates or _rates(unit, fp8)
            start, stop, clear_from, clear_to = seen.blocks(bm, bn, part, splits, plan.skips_empty)

            # What the host cannot check is checked here. A peak that starts as NaN stays so, and spoils its row.
            is_right = cache.holds(b) & cache.has_pages(k_span, *seen.reach(bm, start * bn, stop * bn), seq_k)
            is_right = is_right & follows_its_tile(span, seen, bm, bn) & (not fp8 or _keeps_order(unit))
            first_peak = tn.full((bm, 1), tn.where(is_right, lowest, nan))
            peak, mass, acc = map(tn.var, (first_peak, tn.zeros((bm, 1)), tn.zeros((bm, head_dim))))
            with tn.when(not plan.skips_empty or start < stop):
                query = tn.load(q_span.tile(rotated_q if append_kv else q, *mine, head_dim), name="q")
                for j in tn.loop(start, tn.maximum(stop, start + 1), reverse=True):
                    with tn.stage("scores"):
                        s = tn.var(query @ tn.load(cache.block(k, k_span, kv_head, j, bn, head_dim)).T)
                    with tn.stage("peak"):
                        if softcap or score:
                            raw, worth = (tn.tanh(s * (unit / cap)), cap) if softcap else (s, unit)
                            s.set(scored(score, raw, worth, seen, b, mine[1], j * bn))
                        with tn.when((j >= clear_to) | (seen.kind == "local" and j < clear_from), split=True):
                            s.set(seen.applied(s, j * bn))
                        new_peak = tn.maximum(peak, s.max(axis=1))
                        if plan.slack:
                            new_peak = tn.where((new_peak - peak) * exact_rate > plan.slack, new_peak, peak)
                        mass *= (decay := tn.exp2((peak - new_peak) * exact_rate))
                        peak.set(new_peak)
                    with tn.stage("weights"):
                        rate = tn.where(abs(new_peak) < coarse_from, exact_rate, coarse_rate)
                        p = tn.exp2(s * rate - _offset(new_peak, rate, fp8))
                        mass += p.partial_sum(axis=1)
                    with tn.stage("narrow"):
                        weights = p.to(v.dtype)
                    with tn.stage("rescale"):
                        acc *= decay
                    with tn.stage("output"):
                        acc += weights @ tn.load(cache.block(v, k_span, kv_head, j, bn, head_dim))

            target, target_levels = (parts[part], part_lse[part]) if split else (out, levels)
            total = tn.where(peak == peak, mass.total(), nan)  # A NaN counts even if no block was walked.
            level, divisor = _finished(peak, total, 1.0 if score else cap if softcap else unit, v.dtype)
            tn.store(q_span.tile(target_levels, *mine), level[:, 0])
            norm = tn.where(total == 0, 0.0, (v_unit if fp8 else 1) / divisor)
            tn.store(q_span.tile(target, *mine, head_dim), (acc * norm).to(target.dtype))
    if split:
        combine(queries, parts, part_lse, out, levels)
    fill_gaps([(queries, out), (queries, levels)], also_check=[keys, fresh] if fresh else [keys])


def _keeps_order(unit: tn.Tile) -> Any:
    """Whether a row's greatest score is still its greatest once it is scaled. The maximum is taken beforehand."""
    return (unit >= 0) & (unit < F32_MAX / 2)


def _offset(peak: Any, rate: Any, fp8: bool) -> Any:
    """What is taken from a scaled score to give its weight's power of two. FP8's are 256 times as large, for range."""
    return peak * rate - 8 if fp8 else peak * rate


def _finished(peak: Any, total: Any, unit: Any, dtype: Any) -> tuple[Any, Any]:
    """A row's log-sum-exp, and the divisor of its output, from its greatest score and the sum of its weights.

    The peak's own weight is not quite 1: its offset was rounded, and it was rounded again to `dtype` for the product.
    With both errors taken out, a row that one key rules gives exactly that key's scaled score, and its value. The
    backward pass subtracts these from its own, where for large scores a last bit is a large error.
    """
    fp8 = dtype is tn.e4m3
    exact_rate, coarse_rate, coarse_from, _ = _rates(unit, fp8)  # Keeping the host's would lengthen the main loop.
    rate = tn.where(abs(peak) < coarse_from, exact_rate, coarse_rate)
    offset, top_score = _offset(peak, rate, fp8), tn.rounded_mul(peak, unit)
    own_power = peak * rate - offset
    own_weight = tn.exp2(own_power)
    level = tn.where(total == 0, -inf, top_score + (tn.log2(total) - own_power) * log(2))
    return level, total + (own_weight.to(dtype) - own_weight)


def _rates(unit: Any, fp8: bool) -> tuple[tn.Tile, ...]:
    """A weight is exp2(s * rate - peak * rate). The two products round differently, and for huge scores the gap could
    overflow. There f32 is too coarse to feel the scale's last bit, so a power of two stands in for it."""
    exact, coarse = tn.maximum(unit * log2(e), 2.0**-149), tn.exp2(tn.floor(tn.log2(tn.maximum(unit, 2.0**-149))))
    lowest = -F32_MAX / tn.maximum(coarse, 1.0)  # Finite, so that a row with no key computes no inf - inf.
    return exact, coarse, 2.0 ** (22 if fp8 else 26) / exact, lowest
