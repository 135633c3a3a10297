"""The backward pass's main launch, which gives dk and dv, and as a rule adds up dq as well."""

from dataclasses import replace

import turnout as tn
from turnout.kernels.attention.backward_call import Call
from turnout.kernels.attention.backward_grid import Item
from turnout.kernels.attention.backward_masks import BoundedMask, TransposedMask
from turnout.kernels.attention.backward_routes import along_list, along_range
from turnout.kernels.attention.backward_schedules import Plan
from turnout.kernels.attention.backward_scores import ScoreBlock
from turnout.kernels.attention.backward_spans import SpannedMask, find_seers
from turnout.kernels.attention.backward_turns import Turns
from turnout.kernels.common.sequences import LocatedTile, Span


def walk_queries(call: Call, plan: Plan, *, gives_dk: bool = True, gives_dv: bool = True) -> None:
    """Gives dk and dv, and adds to `dq_sum`. Each work item holds one tile of keys, for a share of its queries.

    The scores are transposed, with a row for each key. They are then the left operands that dk and dv need.
    """
    saved, gradients, variant = call.saved, call.gradients, call.variant
    block_n, block_m = plan.tile
    k_shape, q_shape = (block_n, variant.head_dim), (block_m, variant.head_dim)
    v_shape, out_shape = (block_n, variant.value_dim), (block_m, variant.value_dim)
    # Warps that stand side by side each hold a part of every row, so they meet in shared memory.
    splits_rows = plan.warps[1] > 1
    frugal = plan.frugal and not splits_rows and gives_dk and gives_dv
    lean = plan.lean and not call.odds  # Dropout leaves the rounded weights incomplete.
    most_blocks = tn.cdiv(call.queries.capacity, block_m)
    lists = None
    if variant.sparse:
        lists = call.block_mask.of_queries(call.queries.capacity, call.keys.capacity, block_m, block_n)
        lists.check("q", call.queries.rows, call.heads)
    if span := call.hooks.span:
        find_seers(call.seers, span, call.queries, call.keys, block_n)

    for item in call.grid.items(plan, call.keys, call.kv_heads, call.group):
        tile = call.keys.locate(item.row, item.slot, block_n)
        with tn.when(tile.exists):
            batch = tn.maximum(tile.batch, 0)  # It is never negative, but TMA stores need the compiler to know that.
            q_span, k_span = call.queries.span(batch), call.keys.span(batch)
            dk = tn.var(tn.zeros(k_shape))
            dv = tn.var(tn.zeros(v_shape))
            mask = call.mask(BoundedMask if call.hooks.score else TransposedMask, q_span, k_span, tile.number, block_n)
            if span:
                mask = SpannedMask(**vars(mask), span=span, batch=batch, seers=call.seers[item.row, item.slot])
            blocks = mask.blocks(block_m)
            is_full = mask.first_row + block_n <= k_span.length  # One that hangs over the last key is always masked.
            turns = _turns_of(call, plan, item, tile, q_span) if variant.takes_turns else None
            draws = call.odds.draws(batch) if call.odds else None
            key = tn.load(k_span.tile(saved.k, tile.number, item.kv_head, k_shape))
            value = tn.load(k_span.tile(saved.v, tile.number, item.kv_head, v_shape))

            for walk in item.walks(heads_together=variant.mask == "causal" and not lists):
                may_be_quick = is_full & call.statistics.has_small_scores(batch, walk.first_head, walk.heads)
                if lists:
                    visits = along_list(walk, blocks, may_be_quick, lists.of_tile(batch, walk.first_head, tile.number))
                else:
                    visits = along_range(walk, blocks, may_be_quick, most_blocks)
                for step, needs_care, is_partial in visits:
                    head, block = step
                    query = tn.load(q_span.tile(saved.q, block, head, q_shape))
                    statistics = call.statistics.of_tile(batch, q_span, block, head, block_m)
                    lse, delta = tn.load(statistics.lse), tn.load(statistics.delta)
                    excess = tn.load(statistics.excess) if call.hooks.score else 0.0
                    products = key @ query.T
                    dout = tn.load(q_span.tile(gradients.dout, block, head, out_shape))
                    if gives_dk and not frugal:
                        dweights = value @ dout.T
                    place = ScoreBlock(
                        batch=batch,
                        head=head,
                        mask=mask,
                        first_column=block * block_m,
                        needs_care=needs_care,
                        is_partial=is_partial,
                        draws=draws,
                        column_warps=plan.warps[1],
                    )
                    weights = call.softmax.weights(products, place, lse, excess, call.learned)
                    if frugal:
                        dv += weights.narrow @ dout
                        dweights = value @ dout.T
                    if lean:
                        weights = replace(weights, exact=weights.narrow.to(tn.f32))
                    if gives_dk:
                        dscores = call.softmax.dscores(weights, dweights, delta)
                        shared_dscores = tn.shared(dscores, "ds") if splits_rows or variant.adds_to_dq else dscores
                    if gives_dv and not frugal:
                        dv += (tn.shared(weights.narrow, "p") if splits_rows else weights.narrow) @ dout

                    # A product starts before each flag and before the addition, and so hides their time.
                    if turns:
                        turns.pass_on()
                    if frugal:
                        dk += (shared_dscores if lean else dscores) @ query
                    if variant.adds_to_dq:
                        dq_part = call.dq_sum.part(shared_dscores, key)
                    if gives_dk and not frugal:
                        dk += (shared_dscores if splits_rows else dscores) @ query
                    if turns:
                        turns.take(step)
                    if variant.adds_to_dq:
                        call.dq_sum.add(q_span.tile(call.dq_sum.values, block, head, q_shape), dq_part)

            if turns:
                turns.pass_on()
            results = []
            if gives_dv:
                results.append((dv * call.odds.scale if call.odds else dv, gradients.dv, call.grid.dv_parts))
            if gives_dk:
                results.append((dk * call.scale, gradients.dk, call.grid.dk_parts))
            with tn.when(call.grid.shares == 1):
                for total, gradient, _ in results:
                    tn.store(k_span.tile(gradient, tile.number, item.kv_head, total.shape), total.to(gradient.dtype))
            with tn.when(call.grid.shares > 1):
                for total, _, parts in results:
                    tn.store(k_span.tile(parts[item.share], tile.number, item.kv_head, total.shape), total)


def _turns_of(call: Call, plan: Plan, item: Item, tile: LocatedTile, q_span: Span) -> Turns:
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
