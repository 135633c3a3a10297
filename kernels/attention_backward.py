"""Flash attention's backward pass. Each gradient is summed in one block's registers, so every run gives the same bits.

One launch walks the keys of each tile of queries, for dq. Another walks the queries of each tile of keys, for dk and
dv, with the scores transposed so that they are already left operands. Both compute the weights again from `lse`.
"""

from dataclasses import dataclass
from math import e, inf, log2
from typing import Annotated, Any

import turnout as tn
from turnout.kernels import attention_axes as axes
from turnout.kernels.attention import Each, Starts
from turnout.kernels.attention_combine import ANY
from turnout.kernels.attention_masks import Mask
from turnout.kernels.attention_sequences import Sequences

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)
VARLEN = tn.Flag(
    "varlen",
    pick=lambda cu_q, cu_k, used_q, used_k: sum(map(tn.given, (cu_q, cu_k, used_q, used_k))),
    fallback={False: True},
)
DEFAULT_VARIANTS: list[Any] = [{"mask": axes.MASK.values}, {"varlen": True, "mask": ("none", "causal")}]
DEFAULT_VARIANTS += [{"head_dim": (128, 256), "mask": "local", "varlen": True, "softcap": (False, True)}]
Q, K = ("rows", "seq_q", "heads", "d"), ("k_rows", "seq_k", "kv_heads", "d")
Queries = Annotated[tn.In, DTYPE, *Q]
Keys = Annotated[tn.In, DTYPE, *K]
Levels = Annotated[tn.In, tn.f32, "rows", "heads", "seq_q", ANY]


@dataclass(frozen=True, kw_only=True)
class Plan(tn.Schedule):
    for_dq: tn.Schedule  # Its own fields are for dk and dv. Each tile is (held tokens, walked tokens).


def schedule(arch: tn.Arch, head_dim: int) -> Plan:
    wide, hopper = head_dim > 128, arch == tn.sm90
    queries = 128 if hopper else 64
    for_dq = tn.Schedule(
        tile=(queries, 32 if wide else 64),
        warps=(queries // 16, 1),
        depth={"q": 1, "dout": 1, ...: 1 if wide and not hopper else 2},
        last_first=True,
    )
    keys = 128 if hopper and not wide else 64
    walked = 64 if head_dim == 64 or (hopper and not wide) else 16 if wide and arch == tn.sm86 else 32
    depth: Any = {"k": 1, "v": 1, "sums": 1, ...: 1 if wide and not hopper else 2}
    return Plan(tile=(keys, walked), warps=(keys // 16, 1), depth=depth, for_dq=for_dq)


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS)
def attention_backward(
    plan: Plan, q: Queries, k: Keys, v: Keys, out: Queries, lse: Levels, dout: Queries,
    dq: Annotated[tn.Out, DTYPE, *Q], dk: Annotated[tn.Out, DTYPE, *K], dv: Annotated[tn.Out, DTYPE, *K],
    sums: Annotated[tn.InOut, tn.f32, 2, "rows", "heads", "seq_q", tn.Strides(align=4)],
    scale: tn.f32, left: tn.i32 = -1, right: tn.i32 = -1, chunk: tn.i32 = 0, cap: tn.f32 = 0.0,
    cu_q: Starts = tn.absent, cu_k: Starts = tn.absent, used_q: Each = tn.absent, used_k: Each = tn.absent,
    dlse: Levels = tn.absent,
    *, head_dim: Annotated[int, axes.HEAD_DIM], mask: Annotated[str, axes.MASK], softcap: Annotated[bool, axes.SOFTCAP],
    varlen: Annotated[bool, VARLEN],
) -> None:  # fmt: skip
    """The gradients of `attention`, whose arguments these are. `sums` is working memory. Unused tokens get none."""
    (rows, seq_q, heads, d), (k_rows, seq_k, kv_heads, _) = q.shape, k.shape
    tn.require(d <= head_dim, f"the head size must be at most head_dim, {head_dim}")
    tn.require((kv_heads > 0) & (heads % kv_heads == 0), "q's heads must be a multiple of k's and v's")
    tn.require(varlen or rows == k_rows, "q, k and v must agree in batch")
    queries, keys = Sequences(rows, seq_q, *[cu_q, used_q] * varlen), Sequences(k_rows, seq_k, *[cu_k, used_k] * varlen)
    group, (levels, deltas) = heads // kv_heads, (sums[n].permute(0, 2, 1) for n in range(2))
    rate, inward = (cap if softcap else scale) * log2(e), scale / cap if softcap else None

    def gradient(s: tn.Tile, dp: tn.Tile, level: tn.Tile, delta: tn.Tile, hide: Any) -> tuple[tn.Tile, tn.Tile]:
        """The weights, and the gradient of the scaled scores. `hide` sets the powers of unseen pairs to -inf."""
        s = tn.tanh(s * inward) if softcap else s
        hide(power := tn.var(s * rate - level))
        p = tn.exp2(power)
        ds = p * (dp - delta)
        return p.to(q.dtype), (ds * (1 - s * s) if softcap else ds).to(q.dtype)

    for i, h, row in tn.tiles(tn.cdiv(seq_q, 32), heads, rows, schedule=tn.Schedule()):
        a, b = (tn.load(x[row, :, h].tiled(32, head_dim)[i, 0]).to(tn.f32) for x in (out, dout))
        level, pull = (tn.load(x[row, h].tiled(32)[i]) for x in (lse, dlse))
        tn.store(sums[0, row, h].tiled(32)[i], tn.where(level == -inf, inf, level * log2(e)))
        tn.store(sums[1, row, h].tiled(32)[i], tn.where(level == -inf, 0.0, (a * b).sum(axis=1)[:, 0] - pull))

    bm, bn = plan.for_dq.tile
    for slot, h, row in tn.tiles(queries.slots(bm), heads, rows, schedule=plan.for_dq):
        b, i, q_span, exists = queries.locate(row, slot, bm)
        with tn.when(exists):
            k_span, acc = keys.span(b), tn.var(tn.zeros((bm, head_dim)))
            seen = Mask(mask, left, right, chunk, q_span.length, k_span.length, i * bm, 1)
            start, stop, clear_from, clear_to = seen.blocks(bm, bn, 0, 1, may_be_empty=True)
            query, pulled = (tn.load(q_span.tile(x, i, h, 1, bm, head_dim)) for x in (q, dout))
            level, delta = (tn.load(q_span.tile(x, i, h, 1, bm))[:, None] for x in (levels, deltas))
            for j in tn.loop(start, stop):
                key, value = (tn.load(k_span.tile(x, j, h // group, 1, bn, head_dim)) for x in (k, v))
                hide = _hider(seen, j, bn, (j >= clear_to) | (mask == "local" and j < clear_from))
                acc += gradient(query @ key.T, pulled @ value.T, level, delta, hide)[1] @ key
            tn.store(q_span.tile(dq, i, h, 1, bm, head_dim), (acc * scale).to(dq.dtype))

    # Past 128 channels, two accumulators would not fit in registers, so a block takes half of them.
    (bn, bm), width = plan.tile, head_dim if head_dim <= 128 else head_dim // 2
    for slot, part, kv_head, row in tn.tiles(keys.slots(bn), head_dim // width, kv_heads, k_rows):
        b, j, k_span, exists = keys.locate(row, slot, bn)
        with tn.when(exists):
            q_span, k_acc, v_acc = queries.span(b), tn.var(tn.zeros((bn, width))), tn.var(tn.zeros((bn, width)))
            seen = _Seers(mask, left, right, chunk, q_span.length, k_span.length, j * bn, 1)
            start, stop, clear_from, clear_to = seen.blocks(bn, bm, 0, 1, may_be_empty=True)
            key, value = (tn.load(k_span.tile(x, j, kv_head, 1, bn, head_dim)) for x in (k, v))
            for h in tn.loop(kv_head * group, kv_head * group + group):
                for i in tn.loop(start, stop):
                    level = tn.load(q_span.tile(levels, i, h, 1, bm), fill=inf)
                    delta = tn.load(q_span.tile(deltas, i, h, 1, bm))
                    query, pulled = (tn.load(q_span.tile(x, i, h, 1, bm, head_dim)) for x in (q, dout))
                    hide = _hider(
                        seen, i, bm, mask != "none" and (i < clear_from) | (mask == "local" and i >= clear_to)
                    )
                    p, ds = gradient(key @ query.T, value @ pulled.T, level, delta, hide)
                    if width < head_dim:
                        query, pulled = (tn.load(q_span.of(x)[:, h].tiled(bm, width)[i, part]) for x in (q, dout))
                    v_acc += p @ pulled
                    k_acc += ds @ query
            for target, total in ((dv, v_acc), (dk, k_acc * scale)):
                tn.store(k_span.of(target)[:, kv_head].tiled(bn, width)[j, part], total.to(target.dtype))


def _hider(seen: Mask, block: tn.Index, size: int, at_an_edge: Any) -> Any:
    def hide(power: Any) -> None:
        with tn.when(at_an_edge, split=True):
            power.set(seen.applied(power, block * size))

    return hide


class _Seers(Mask):
    """The mask transposed: its rows are keys."""

    def visible(self, row: tn.Index) -> tuple[Any, Any]:
        """The first query that sees a key, and the one after the last."""
        kind, left, right, chunk, queries, keys, first, _ = self
        key = tn.minimum(first + row, keys - 1)
        level = key - keys + queries
        if kind != "local":
            return tn.maximum(level, 0) if kind == "causal" else 0, queries
        into = key % tn.maximum(chunk, 1)
        back = tn.minimum(tn.where(right >= 0, right, queries), tn.where(chunk > 0, into, queries))
        ahead = tn.minimum(tn.where(left >= 0, left, keys), tn.where(chunk > 0, chunk - 1 - into, keys))
        return tn.maximum(level, back) - back, tn.maximum(level + tn.minimum(ahead, keys - 1 - key) + 1, 0)

    def applied(self, scores: tn.Tile, first_key: tn.Index) -> Any:
        row, column = tn.indices((scores.shape[0], 1))[0], tn.indices((1, scores.shape[1]))[1]
        low, high = (edge - first_key for edge in self.visible(row))
        return tn.where((column >= low) & (self.kind != "local" or column < high), scores, -inf)
