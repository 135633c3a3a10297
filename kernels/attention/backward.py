"""Flash attention's backward pass. It works the weights out again from the log-sum-exps, a block at a time:

    weights = exp(scale * q @ k.T - lse)          dv = weights.T @ dout
    delta   = sum(out * dout) for each row        dk = scale * dscores.T @ q
    dscores = weights * (dout @ v.T - delta)      dq = scale * dscores @ k

Each launch is a function:

    1. `_prepare` works out each row's delta.
    2. `_walk_queries` holds a tile of keys and walks the queries. It sums dk and dv in registers, and adds each step's
       part of dq to memory: five products in all. The additions have no fixed order, unless they take turns.
    3. `QuerySum.finish` scales and rounds that sum. With no memory for it, `_walk_keys` runs in its place, which sums
       dq in registers at the cost of two more products.
    4. `add_up_parts` finishes dk and dv, if several work items shared each tile of keys.
    5. `fill_gaps` zeroes the gradients of the tokens that are in no sequence.

Each walk's loop is compiled twice: a quick copy, and a careful one for the blocks at a mask's edge. A head with large
scores takes the careful copy throughout, since it also rounds each score as the forward pass did.
"""

from dataclasses import dataclass
from math import e, inf, log2
from typing import Annotated

import turnout as tn
from turnout.kernels.attention.arguments import (
    ANY_STRIDES,
    F32_MAX,
    Lengths,
    check_cap,
    check_entries,
    check_heads,
    refuse_unless,
)
from turnout.kernels.attention.backward_arguments import DEFAULT_VARIANTS, Q_SHAPE, Gradients, LikeLse, Saved, Variant
from turnout.kernels.attention.backward_grid import Grid, Item
from turnout.kernels.attention.backward_masks import TransposedMask
from turnout.kernels.attention.backward_rows import PAD, RowStatistics, sums_capacity
from turnout.kernels.attention.backward_schedules import Plan, schedule
from turnout.kernels.attention.backward_scores import SoftmaxGradient
from turnout.kernels.attention.backward_sums import SMALL_TILE, QuerySum, add_up_parts
from turnout.kernels.attention.backward_turns import QUERIES, Turns
from turnout.kernels.attention.check_inputs import for_backward
from turnout.kernels.attention.masks import Mask, Window
from turnout.kernels.common.sequence_gaps import fill_gaps
from turnout.kernels.common.sequences import LocatedTile, Sequences, Span


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS, check_inputs=for_backward)
def attention_backward(
    plan: Plan,
    saved: Saved,
    gradients: Gradients,
    sums: Annotated[tn.InOut, tn.f32, 2, "rows", "heads", "capacity"],
    scale: tn.f32,
    window: Window,
    cap: tn.f32 = 0.0,
    *,
    lengths: Lengths,
    dlse: LikeLse = tn.absent,
    dq_sum: Annotated[tn.InOut, tn.f32, *Q_SHAPE] = tn.absent,
    is_large: Annotated[tn.InOut, tn.i32, "batch", "heads", ANY_STRIDES] = tn.absent,
    variant: Variant,
    turns: Annotated[tn.InOut, tn.i32, "rows", "heads", "counters"] = tn.absent,
    grid: Grid,
) -> None:
    """The gradients of `attention`, whose arguments these are. Those of a token in no sequence are zero.

    `sums`, `dq_sum`, `is_large`, `turns` and the grid's parts are working memory, and need not be cleared. With `turns`
    the pass is deterministic. So it is without `dq_sum`, but slower. Without `is_large`, which marks each sequence's
    heads that have large scores, all take the careful loop.
    """
    rows, seq_q, heads, _ = saved.q.shape
    k_rows, seq_k, kv_heads, _ = saved.k.shape
    queries = lengths.of_queries(rows, seq_q, variant.varlen)
    keys = lengths.of_keys(k_rows, seq_k, variant.varlen)

    check_heads(saved.q, saved.k, variant.head_dim)
    tn.require(variant.varlen or rows == k_rows, "q, k and v must agree in batch")
    tn.require(not variant.adds_to_dq or tn.given(dq_sum), "dq_sum is needed unless deterministic=True")
    tn.require(PAD % plan.tile[1] == PAD % plan.for_dq.tile[0] == 0, f"a tile of queries must divide {PAD}")
    tn.require(
        sums.shape[3] >= sums_capacity(seq_q, lengths.cu_q.shape[0]),
        f"sums needs seq_q rounded up to {PAD}, and {PAD} for each packed sequence",
    )
    tn.require(
        not variant.takes_turns or turns.shape[2] >= sums.shape[3] // QUERIES,
        f"turns needs a counter for every {QUERIES} of the capacity of sums",
    )
    refuse_unless(variant.deterministic is not False, "it needs a deterministic variant", turns=turns)
    grid.check(heads // kv_heads, seq_q)
    tn.require(abs(scale) < F32_MAX / 2, "scale must be finite")
    window.check(variant.mask)
    check_cap(cap, variant.softcap)
    lengths.check(queries, keys, variant.varlen)
    check_entries(queries.number, is_large=is_large)
    tn.require(queries.number == keys.number, "q and k must have as many sequences as each other")

    call = _Call(
        saved=saved,
        gradients=gradients,
        queries=queries,
        keys=keys,
        heads=heads,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        scale=scale,
        window=window,
        softmax=SoftmaxGradient(scale, cap if variant.softcap else None, saved.q.dtype),
        statistics=RowStatistics(sums=sums, is_large=is_large, varlen=variant.varlen),
        dq_sum=QuerySum(values=dq_sum, head_dim=variant.head_dim, evens_first=plan.evens_first),
        turns=turns,
        grid=grid,
        variant=variant,
    )
    _prepare(call, dlse)
    _walk_queries(call, plan)
    if variant.adds_to_dq:
        call.dq_sum.finish(gradients.dq, scale)
    else:
        _walk_keys(call, plan.for_dq)
    add_up_parts(grid, gradients, variant.head_dim)
    fill_gaps([(queries, gradients.dq), (keys, gradients.dk), (keys, gradients.dv)])


@dataclass(frozen=True, eq=False, kw_only=True)
class _Call:
    """What the launches share."""

    saved: Saved
    gradients: Gradients
    queries: Sequences
    keys: Sequences
    heads: tn.Index
    kv_heads: tn.Index
    group: tn.Index  # the query heads that share a head of keys
    scale: tn.Tile
    window: Window
    softmax: SoftmaxGradient
    statistics: RowStatistics
    dq_sum: QuerySum
    turns: tn.View  # (rows, heads, counters)
    grid: Grid
    variant: Variant

    def mask(self, kind: type[Mask], q_span: Span, k_span: Span, number: tn.Index, rows: int) -> Mask:
        """The mask, or the transposed mask, for tile `number` of a sequence."""
        return kind(
            kind=self.variant.mask,
            window=self.window,
            seq_q=q_span.length,
            seq_k=k_span.length,
            first_row=number * rows,
            rows=rows,
        )


def _prepare(call: _Call, dlse: tn.View) -> None:
    """Fills the rows' statistics, and zeroes `dq_sum` and `turns`. Each tile of PAD queries is several work items."""
    shape = SMALL_TILE, call.variant.head_dim
    pieces = PAD // SMALL_TILE
    lse_by_token, dlse_by_token = call.saved.lse.permute(0, 2, 1), dlse.permute(0, 2, 1)
    extents = pieces, call.queries.slots(PAD), call.heads, call.queries.rows
    for piece, slot, head, row in tn.tiles(*extents, schedule=tn.Schedule()):
        found = call.queries.locate(row, slot, PAD)
        with tn.when(found.exists):
            span, number = found.span, found.number * pieces + piece
            out = tn.load(span.tile(call.saved.out, number, head, shape)).to(tn.f32)
            dout = tn.load(span.tile(call.gradients.dout, number, head, shape)).to(tn.f32)
            lse = tn.load(span.tile(lse_by_token, number, head, (SMALL_TILE,)), fill=-inf)
            delta = (out * dout).sum(axis=1)[:, 0] - tn.load(span.tile(dlse_by_token, number, head, (SMALL_TILE,)))

            # A row that has no key, or is past the end, gets a log-sum-exp of +inf, which makes all its weights 0.
            targets = call.statistics.of_tile(found.batch, span, number, head, SMALL_TILE)
            tn.store(targets.lse, tn.where(lse == -inf, inf, lse * log2(e)))
            tn.store(targets.delta, tn.where(lse == -inf, 0.0, delta))
            with tn.when(number == 0):
                call.statistics.mark_if_large(found.batch, head, span.of(lse_by_token)[:, head])
        if call.variant.adds_to_dq:
            tn.store(call.dq_sum.values[row, :, head].tiled(*shape)[slot * pieces + piece, 0], 0.0)
        if call.variant.takes_turns:
            with tn.when(piece == 0):
                tn.store(call.turns[row, head].tiled(PAD // QUERIES)[slot], 0)


def _walk_queries(call: _Call, plan: Plan) -> None:
    """Gives dk and dv, and adds to `dq_sum`. Each work item holds one tile of keys, for a share of its queries.

    The scores are transposed, with a row for each key. They are then the left operands that dk and dv need.
    """
    saved, gradients, variant = call.saved, call.gradients, call.variant
    block_n, block_m = plan.tile
    k_shape, q_shape = (block_n, variant.head_dim), (block_m, variant.head_dim)
    # Warps that stand side by side each hold a part of every row, so they meet in shared memory.
    splits_rows = plan.warps[1] > 1
    frugal = plan.frugal and not splits_rows
    most_blocks = tn.cdiv(call.queries.capacity, block_m)

    for item in call.grid.items(call.keys, block_n, call.kv_heads, call.group):
        tile = call.keys.locate(item.row, item.slot, block_n)
        with tn.when(tile.exists):
            batch = tn.maximum(tile.batch, 0)  # It is never negative, but TMA stores need the compiler to know that.
            q_span, k_span = call.queries.span(batch), call.keys.span(batch)
            dk = tn.var(tn.zeros(k_shape))
            dv = tn.var(tn.zeros(k_shape))
            mask = call.mask(TransposedMask, q_span, k_span, tile.number, block_n)
            blocks = mask.blocks(block_m)
            # A tile that hangs over the last key needs the mask for every block.
            unmasked_start = tn.where(mask.first_row + block_n > k_span.length, blocks.stop, blocks.unmasked_start)
            turns = _turns_of(call, plan, item, tile, q_span) if variant.takes_turns else None
            key = tn.load(k_span.tile(saved.k, tile.number, item.kv_head, k_shape))
            value = tn.load(k_span.tile(saved.v, tile.number, item.kv_head, k_shape))

            for walk in item.walks(heads_together=variant.mask == "causal"):
                has_small_scores = call.statistics.has_small_scores(batch, walk.first_head, walk.heads)
                quick_start = walk.steps_before(tn.where(has_small_scores, unmasked_start, blocks.stop))
                quick_stop = walk.steps_before(blocks.unmasked_stop)
                for number in tn.loop(walk.steps_before(blocks.start), walk.steps_before(blocks.stop), reverse=True):
                    head, block = step = walk.step(number, most_blocks)
                    query = tn.load(q_span.tile(saved.q, block, head, q_shape))
                    statistics = call.statistics.of_tile(batch, q_span, block, head, block_m)
                    lse, delta = tn.load(statistics.lse), tn.load(statistics.delta)
                    products = key @ query.T
                    dout = tn.load(q_span.tile(gradients.dout, block, head, q_shape))
                    needs_care = number < quick_start
                    if mask.has_two_edges:
                        needs_care = needs_care | (number >= quick_stop)
                    if not frugal:
                        dweights = value @ dout.T
                    weights = call.softmax.weights(
                        products, lse=lse, mask=mask, first_column=block * block_m, needs_care=needs_care
                    )
                    if frugal:
                        dv += weights.narrow @ dout
                        dweights = value @ dout.T
                    dscores = call.softmax.dscores(weights, dweights, delta)
                    shared_dscores = tn.shared(dscores, "ds") if splits_rows or variant.adds_to_dq else dscores
                    if not frugal:
                        dv += (tn.shared(weights.narrow, "p") if splits_rows else weights.narrow) @ dout

                    # A product starts before each flag and before the addition, and so hides their time.
                    if turns:
                        turns.pass_on()
                    if frugal:
                        dk += dscores @ query
                    if variant.adds_to_dq:
                        dq_part = call.dq_sum.part(shared_dscores, key)
                    if not frugal:
                        dk += (shared_dscores if splits_rows else dscores) @ query
                    if turns:
                        turns.take(step)
                    if variant.adds_to_dq:
                        call.dq_sum.add(q_span.tile(call.dq_sum.values, block, head, q_shape), dq_part)

            if turns:
                turns.pass_on()
            scaled_dk = dk * call.scale
            with tn.when(call.grid.shares == 1):
                for gradient, total in ((gradients.dv, dv), (gradients.dk, scaled_dk)):
                    tn.store(k_span.tile(gradient, tile.number, item.kv_head, k_shape), total.to(gradient.dtype))
            with tn.when(call.grid.shares > 1):
                for parts, total in ((call.grid.dv_parts, dv), (call.grid.dk_parts, scaled_dk)):
                    tn.store(k_span.tile(parts[item.share], tile.number, item.kv_head, k_shape), total)


def _turns_of(call: _Call, plan: Plan, item: Item, tile: LocatedTile, q_span: Span) -> Turns:
    block_n, block_m = plan.tile
    # The tile before is looked up as its own item does. With a wrong table there may be none, and a wait would not end.
    before = call.keys.locate(item.row, item.slot - 1, block_n)
    follows = (tile.number > 0) & before.exists & (before.batch == tile.batch)
    its_mask = call.mask(TransposedMask, q_span, tile.span, tn.maximum(tile.number - 1, 0), block_n)
    return Turns(
        counters=call.turns[q_span.row],
        first=call.statistics.first_tile(tile.batch, q_span, block_m),
        number=tile.number,
        followed_until=tn.where(follows, its_mask.blocks(block_m).stop, 0),
    )


def _walk_keys(call: _Call, plan: tn.Schedule) -> None:
    """Gives dq with the same bits in every run. Each work item holds one tile of queries, as in the forward pass."""
    saved, gradients, head_dim = call.saved, call.gradients, call.variant.head_dim
    block_m, block_n = plan.tile
    q_shape, k_shape = (block_m, head_dim), (block_n, head_dim)

    for slot, head, row in tn.tiles(call.queries.slots(block_m), call.heads, call.queries.rows, schedule=plan):
        tile = call.queries.locate(row, slot, block_m)
        with tn.when(tile.exists):
            q_span, k_span = tile.span, call.keys.span(tile.batch)
            dq = tn.var(tn.zeros(q_shape))
            mask = call.mask(Mask, q_span, k_span, tile.number, block_m)
            blocks = mask.blocks(block_n)
            has_small_scores = call.statistics.has_small_scores(tile.batch, head)
            quick_stop = tn.where(has_small_scores, blocks.unmasked_stop, blocks.start)
            query = tn.load(q_span.tile(saved.q, tile.number, head, q_shape))
            dout = tn.load(q_span.tile(gradients.dout, tile.number, head, q_shape))
            statistics = call.statistics.of_tile(tile.batch, q_span, tile.number, head, block_m)
            lse, delta = tn.load(statistics.lse).T, tn.load(statistics.delta).T

            for block in tn.loop(blocks.start, blocks.stop):
                key = tn.load(k_span.tile(saved.k, block, head // call.group, k_shape))
                value = tn.load(k_span.tile(saved.v, block, head // call.group, k_shape))
                needs_care = block >= quick_stop
                if mask.has_two_edges:
                    needs_care = needs_care | (block < blocks.unmasked_start)
                products, dweights = query @ key.T, dout @ value.T
                weights = call.softmax.weights(
                    products, lse=lse, mask=mask, first_column=block * block_n, needs_care=needs_care
                )
                dq += call.softmax.dscores(weights, dweights, delta) @ key

            tn.store(q_span.tile(gradients.dq, tile.number, head, q_shape), (dq * call.scale).to(gradients.dq.dtype))
