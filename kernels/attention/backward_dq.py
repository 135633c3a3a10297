"""The launch that gives dq where the main one does not: with `deterministic=True`."""

from math import nan

import turnout as tn
from turnout.kernels.attention.backward_call import Call
from turnout.kernels.attention.backward_scores import ScoreBlock
from turnout.kernels.attention.masks import Mask


def walk_keys(call: Call, plan: tn.Schedule) -> None:
    """Gives dq with the same bits in every run. Each work item holds one tile of queries, as in the forward pass."""
    saved, gradients = call.saved, call.gradients
    head_dim, value_dim = call.variant.head_dim, call.variant.value_dim
    block_m, block_n = plan.tile
    q_shape, k_shape = (block_m, head_dim), (block_n, head_dim)
    out_shape, v_shape = (block_m, value_dim), (block_n, value_dim)
    lists = None
    if call.variant.sparse:
        lists = call.block_mask.of_keys(call.queries.capacity, call.keys.capacity, block_m, block_n)
        lists.check("kv", call.queries.rows, call.heads)

    for slot, head, row in tn.tiles(call.queries.slots(block_m), call.heads, call.queries.rows, schedule=plan):
        tile = call.queries.locate(row, slot, block_m)
        with tn.when(tile.exists):
            q_span, k_span = tile.span, call.keys.span(tile.batch)
            mask = call.hooks.narrow(call.mask(Mask, q_span, k_span, tile.number, block_m), tile.batch)
            # As in the forward pass, a row that the user's spans would lead astray is NaN.
            dq = tn.var(tn.zeros(q_shape) + tn.where(call.hooks.blocks_suit_rows(mask, block_n), 0.0, nan))
            draws = call.odds.draws(tile.batch) if call.odds else None
            blocks = mask.blocks(block_n)
            has_small_scores = call.statistics.has_small_scores(tile.batch, head)
            quick_stop = tn.where(has_small_scores, blocks.unmasked_stop, 0)
            query = tn.load(q_span.tile(saved.q, tile.number, head, q_shape))
            dout = tn.load(q_span.tile(gradients.dout, tile.number, head, out_shape))
            statistics = call.statistics.of_tile(tile.batch, q_span, tile.number, head, block_m)
            lse, delta = tn.load(statistics.lse).T, tn.load(statistics.delta).T

            listed = lists.of_tile(tile.batch, head, tile.number) if lists else None
            for number in tn.loop(listed.length) if listed else tn.loop(blocks.start, blocks.stop):
                block = listed.tile_at(number) if listed else number
                key = tn.load(k_span.tile(saved.k, block, head // call.group, k_shape))
                value = tn.load(k_span.tile(saved.v, block, head // call.group, v_shape))
                needs_care = block >= quick_stop
                if mask.has_two_edges:
                    needs_care = needs_care | (block < blocks.unmasked_start)
                is_partial = None
                if listed:
                    is_partial = number < listed.partial
                    needs_care = needs_care | is_partial
                products, dweights = query @ key.T, dout @ value.T
                place = ScoreBlock(
                    batch=tile.batch,
                    head=head,
                    mask=mask,
                    first_column=block * block_n,
                    needs_care=needs_care,
                    is_partial=is_partial,
                    draws=draws,
                    column_warps=plan.warps[1],
                )
                weights = call.softmax.weights(products, place, lse)
                dscores = call.softmax.dscores(weights, dweights, delta)
                dq += (tn.shared(dscores, "ds") if plan.warps[1] > 1 else dscores) @ key

            tn.store(q_span.tile(gradients.dq, tile.number, head, q_shape), (dq * call.scale).to(gradients.dq.dtype))
