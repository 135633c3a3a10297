"""Flash attention's backward pass.

A block holds a tile of keys and walks the queries, with the scores transposed so that they are already left operands.
It sums dk and dv in registers, and adds each step's part of dq to memory: five products in all. A deterministic pass
sums dq in registers too, in a walk over the keys that takes two more.

Each loop is compiled twice: a quick copy, and a careful one for the blocks at a mask's edge. A head with large scores
takes the careful copy throughout, since it also rounds each score as the forward pass did.
"""

from math import e, inf, log2
from typing import Annotated, Any

import turnout as tn
from turnout.kernels.attention import arguments, axes
from turnout.kernels.attention.backward_masks import Seers
from turnout.kernels.attention.backward_schedules import Plan, schedule
from turnout.kernels.attention.combine import ANY, F32_MAX
from turnout.kernels.attention.forward import Each, Starts
from turnout.kernels.attention.masks import Mask
from turnout.kernels.common.check_inputs import for_attention_backward
from turnout.kernels.common.sequence_gaps import fill_gaps
from turnout.kernels.common.sequences import Sequences, Span

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)
VARLEN = tn.Flag(
    "varlen",
    pick=lambda cu_q, cu_k, used_q, used_k: sum(map(tn.given, (cu_q, cu_k, used_q, used_k))),
    fallback={False: True},
)
DETERMINISTIC = tn.Flag("deterministic", pick=lambda dq_sum: ~tn.given(dq_sum), fallback={False: True})
_GENERAL = {"head_dim": (128, 256), "mask": "local", "varlen": True, "softcap": (False, True)}
DEFAULT_VARIANTS: list[Any] = [{"mask": axes.MASK.values}, {"varlen": True, "mask": ("none", "causal")}]
DEFAULT_VARIANTS += [_GENERAL | {"deterministic": (False, True)}]
PAD = 128  # In `sums`, each sequence starts at a multiple of this, so that its tiles are aligned and whole.
LARGE_LSE = 1024.0  # Below this, the last bit of a log-sum-exp is worth less than that of a weight in f16.
Q, K = ("rows", "seq_q", "heads", "d"), ("k_rows", "seq_k", "kv_heads", "d")
Queries = Annotated[tn.In, DTYPE, *Q]
Keys = Annotated[tn.In, DTYPE, *K]
Levels = Annotated[tn.In, tn.f32, "rows", "heads", "seq_q", ANY]


def room_for_sums(seq_q: Any, starts: Any) -> Any:
    """The last dimension of `sums`. `starts` is the length of cu_q, or 0."""
    return (tn.cdiv(seq_q, PAD) + tn.maximum(starts - 1, 0)) * PAD


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS, check_inputs=for_attention_backward)
def attention_backward(
    plan: Plan, q: Queries, k: Keys, v: Keys, out: Queries, lse: Levels, dout: Queries,
    dq: Annotated[tn.Out, DTYPE, *Q], dk: Annotated[tn.Out, DTYPE, *K], dv: Annotated[tn.Out, DTYPE, *K],
    sums: Annotated[tn.InOut, tn.f32, 2, "rows", "heads", "room"],
    scale: tn.f32, left: tn.i32 = -1, right: tn.i32 = -1, chunk: tn.i32 = 0, cap: tn.f32 = 0.0,
    cu_q: Starts = tn.absent, cu_k: Starts = tn.absent, used_q: Each = tn.absent, used_k: Each = tn.absent,
    dlse: Levels = tn.absent, dq_sum: Annotated[tn.InOut, tn.f32, *Q] = tn.absent,
    is_large: Annotated[tn.InOut, tn.i32, "batch", "heads", ANY] = tn.absent,
    *, head_dim: Annotated[int, axes.HEAD_DIM], mask: Annotated[str, axes.MASK], softcap: Annotated[bool, axes.SOFTCAP],
    varlen: Annotated[bool, VARLEN], deterministic: Annotated[bool, DETERMINISTIC],
) -> None:  # fmt: skip
    """The gradients of `attention`, whose arguments these are. Those of a token in no sequence are zero.

    `sums`, `dq_sum` and `is_large` are working memory. Without `dq_sum` the pass is deterministic, and slower.
    Without `is_large`, which marks each sequence's heads that have large scores, all take the careful loop.
    """
    (rows, seq_q, heads, _), (k_rows, seq_k, kv_heads, _) = q.shape, k.shape
    arguments.check_heads(q, k, head_dim)
    tn.require(varlen or rows == k_rows, "q, k and v must agree in batch")
    tn.require(deterministic or tn.given(dq_sum), "dq_sum is needed unless deterministic=True")
    tn.require(PAD % plan.tile[1] == PAD % plan.for_dq.tile[0] == 0, f"a tile of queries must divide {PAD}")
    room = room_for_sums(seq_q, cu_q.shape[0])
    tn.require(sums.shape[3] >= room, f"sums needs seq_q rounded up to {PAD}, and {PAD} for each packed sequence")
    queries, keys = Sequences(rows, seq_q, *[cu_q, used_q] * varlen), Sequences(k_rows, seq_k, *[cu_k, used_k] * varlen)
    tn.require(abs(scale) < F32_MAX / 2, "scale must be finite")
    arguments.check_mask(mask, left, right, chunk)
    arguments.check_cap(softcap, cap)
    arguments.check_lengths(queries, keys, cu_q, cu_k, used_q, used_k)
    arguments.check_entries(queries.number, is_large=is_large)
    tn.require(queries.number == keys.number, "q and k must have as many sequences as each other")
    group, worth, inward = heads // kv_heads, cap if softcap else scale, scale / cap if softcap else scale
    rate = worth * log2(e)

    def per_query(b: tn.Index, span: Span, i: tn.Index, h: tn.Index, size: int) -> list[tn.View]:
        """A tile's log-sum-exps in base 2, and its sums of out * dout, each as a row."""
        first = tn.maximum(span.first // PAD + b - span.row, 0) * (PAD // size) if varlen else 0
        return [sums[n, span.row].tiled(1, size)[h, first + i] for n in range(2)]

    def gradient(
        s: tn.Tile, dp: tn.Tile, level: tn.Tile, delta: tn.Tile, seen: Mask, first: tn.Index, needs_care: Any
    ) -> tuple[tn.Tile, tn.Tile]:
        """The weights, and the gradient of the scaled scores, for the block whose columns start at `first`."""
        s = tn.tanh(s * inward) if softcap else s
        power = tn.var(s * rate - level)
        with tn.when(needs_care, split=True):
            # A row's top score went through these two roundings on its way into `level`, so they cancel exactly.
            in_base_2 = tn.rounded_mul(s * worth, log2(e))
            power.set(seen.applied(in_base_2 - level, first))
        p = tn.exp2(power)
        ds = p * (dp - delta)
        return p.to(q.dtype), (ds * (1 - s * s) if softcap else ds).to(q.dtype)

    for part, slot, h, row in tn.tiles(PAD // 32, queries.slots(PAD), heads, rows, schedule=tn.Schedule()):
        b, whole, span, exists = queries.locate(row, slot, PAD)
        with tn.when(exists):
            i = whole * (PAD // 32) + part
            o, pulled = (tn.load(span.tile(x, i, h, 1, 32, head_dim)).to(tn.f32) for x in (out, dout))
            level = tn.load(span.tile(lse.permute(0, 2, 1), i, h, 1, 32), fill=-inf)
            delta = (o * pulled).sum(axis=1)[:, 0] - tn.load(span.tile(dlse.permute(0, 2, 1), i, h, 1, 32))
            levels, deltas = per_query(b, span, i, h, 32)
            tn.store(levels, tn.where(level == -inf, inf, level * log2(e)))  # A row with no keys has no weight.
            tn.store(deltas, tn.where(level == -inf, 0.0, delta))
            with tn.when(i == 0):
                tn.store(is_large[b, h], _has_a_large_entry(span.of(lse.permute(0, 2, 1))[:, h]))
        if not deterministic:
            tn.store(dq_sum[row, :, h].tiled(32, head_dim)[slot * (PAD // 32) + part, 0], 0.0)

    bn, bm = plan.tile
    for slot, kv_head, row in tn.tiles(keys.slots(bn), kv_heads, k_rows):
        b, j, _, exists = keys.locate(row, slot, bn)
        with tn.when(exists):
            q_span, k_span = (side.span(tn.maximum(b, 0)) for side in (queries, keys))  # TMA stores need the sign.
            k_acc, v_acc = (tn.var(tn.zeros((bn, head_dim))) for _ in range(2))
            seers = Seers(mask, left, right, chunk, q_span.length, k_span.length, j * bn, 1)
            start, stop, clear_from, clear_to = seers.blocks(bn, bm, 0, 1, may_be_empty=True)
            clear_from = tn.where(j * bn + bn > k_span.length, stop, clear_from)
            key, value = (tn.load(k_span.tile(x, j, kv_head, 1, bn, head_dim)) for x in (k, v))
            for h in tn.loop(kv_head * group, kv_head * group + group):
                quick_from = tn.where(tn.load(is_large[b, h], fill=1) == 0, clear_from, stop)
                for i in tn.loop(start, stop):
                    query = tn.load(q_span.tile(q, i, h, 1, bm, head_dim))
                    level, delta = map(tn.load, per_query(b, q_span, i, h, bm))
                    s = key @ query.T
                    pulled = tn.load(q_span.tile(dout, i, h, 1, bm, head_dim))
                    needs_care = (i < quick_from) | (mask == "local" and i >= clear_to)
                    p, ds = gradient(s, value @ pulled.T, level, delta, seers, i * bm, needs_care)
                    apart = plan.warps[1] > 1  # Warps that stand side by side hold parts of each row.
                    shared = tn.shared(ds, "ds") if apart or not deterministic else ds
                    v_acc += (tn.shared(p, "p") if apart else p) @ pulled
                    if not deterministic:
                        # With the channels down the rows, neighbouring lanes add to neighbouring addresses.
                        place, down = q_span.tile(dq_sum, i, h, 1, bm, head_dim), head_dim % 64 == 0
                        place, share = (place.permute(1, 0), key.T @ shared) if down else (place, shared.T @ key)
                    k_acc += (shared if apart else ds) @ query
                    if not deterministic:
                        tn.store(place, share, add=True)
            for target, total in ((dv, v_acc), (dk, k_acc * scale)):
                tn.store(k_span.tile(target, j, kv_head, 1, bn, head_dim), total.to(target.dtype))

    if not deterministic:
        for i, h, row in tn.tiles(tn.cdiv(seq_q, 32), heads, rows, schedule=tn.Schedule()):
            summed, result = (x[row, :, h].tiled(32, head_dim)[i, 0] for x in (dq_sum, dq))
            tn.store(result, (tn.load(summed) * scale).to(dq.dtype))
    else:
        bm, bn = plan.for_dq.tile
        for slot, h, row in tn.tiles(queries.slots(bm), heads, rows, schedule=plan.for_dq):
            b, i, q_span, exists = queries.locate(row, slot, bm)
            with tn.when(exists):
                k_span, acc = keys.span(b), tn.var(tn.zeros((bm, head_dim)))
                seen = Mask(mask, left, right, chunk, q_span.length, k_span.length, i * bm, 1)
                start, stop, clear_from, clear_to = seen.blocks(bm, bn, 0, 1, may_be_empty=True)
                quick_to = tn.where(tn.load(is_large[b, h], fill=1) == 0, clear_to, start)
                query, pulled = (tn.load(q_span.tile(x, i, h, 1, bm, head_dim)) for x in (q, dout))
                level, delta = (tn.load(x).T for x in per_query(b, q_span, i, h, bm))
                for j in tn.loop(start, stop):
                    key, value = (tn.load(k_span.tile(x, j, h // group, 1, bn, head_dim)) for x in (k, v))
                    needs_care = (j >= quick_to) | (mask == "local" and j < clear_from)
                    _, ds = gradient(query @ key.T, pulled @ value.T, level, delta, seen, j * bn, needs_care)
                    acc += ds @ key
                tn.store(q_span.tile(dq, i, h, 1, bm, head_dim), (acc * scale).to(dq.dtype))

    fill_gaps([(queries, dq), (keys, dk), (keys, dv)])


def _has_a_large_entry(levels: tn.View) -> Any:
    """1 or 0, for the log-sum-exps of one sequence and head. A row with no key has -inf, which does not count."""
    pieces = levels.tiled(1024)
    found = tn.var(tn.zeros(1024, tn.i32))
    for n in tn.loop(pieces.shape[0]):
        size = abs(tn.load(pieces[n]))
        found.set(tn.where((size >= LARGE_LSE) & (size < inf), 1, found))
    return found.max(axis=0)[0]
