"""The launches that hold a tile of queries and walk its keys, as the forward pass does."""

from collections.abc import Iterator
from math import inf, nan

import turnout as tn
from turnout.kernels.attention.backward_call import Call
from turnout.kernels.attention.backward_rows import LARGE_LSE
from turnout.kernels.attention.backward_scores import ScoreBlock
from turnout.kernels.attention.masks import Mask
from turnout.kernels.attention.sparsity import Lists
from turnout.kernels.common.sequences import LocatedTile

RECOUNT = tn.Schedule(tile=(64, 32), warps=(2, 1))  # Small blocks, since nearly all of them have nothing to do.


def walk_keys(call: Call, plan: tn.Schedule) -> None:
    """Gives dq with the same bits in every run. Only `deterministic=True` has this launch."""
    head_dim, value_dim = call.variant.head_dim, call.variant.value_dim
    for item in _items(call, plan):
        # As in the forward pass, a row that the user's spans would lead astray is NaN.
        is_valid = call.hooks.blocks_suit_rows(item.mask, plan.tile[1])
        dq = tn.var(tn.zeros((plan.tile[0], head_dim)) + tn.where(is_valid, 0.0, nan))
        query = tn.load(item.of_queries(call.saved.q, head_dim))
        dout = tn.load(item.of_queries(call.gradients.dout, value_dim))
        lse, delta = tn.load(item.statistics.lse).T, tn.load(item.statistics.delta).T
        excess = tn.load(item.statistics.excess).T if call.hooks.score else 0.0

        for number, block in item.blocks(call.statistics.has_small_scores(item.tile.batch, item.head)):
            key = tn.load(item.of_keys(call.saved.k, number, head_dim))
            value = tn.load(item.of_keys(call.saved.v, number, value_dim))
            products, dweights = query @ key.T, dout @ value.T
            weights = call.softmax.weights(products, block, lse, excess)
            dscores = call.softmax.dscores(weights, dweights, delta)
            dq += (tn.shared(dscores, "ds") if plan.warps[1] > 1 else dscores) @ key

        tn.store(item.of_queries(call.gradients.dq, head_dim), (dq * call.scale).to(call.gradients.dq.dtype))


def recount(call: Call) -> None:
    """Finds what a huge log-sum-exp lost when it was rounded, by adding the row's weights up again.

    A mask that is added to the scores often hides a whole row of padding with -1e9 or less. All its n scores then round
    to that number, and so does their log-sum-exp. Each weight would come out as 1, where the forward pass had 1 / n.
    """
    for item in _items(call, RECOUNT):
        lse = tn.load(item.statistics.lse).T
        with tn.when(((abs(lse) >= LARGE_LSE) & (lse < inf)).any()):
            query = tn.load(item.of_queries(call.saved.q, call.variant.head_dim))
            total = tn.var(tn.zeros(lse.shape))
            for number, block in item.blocks():
                products = query @ tn.load(item.of_keys(call.saved.k, number, call.variant.head_dim)).T
                total += call.softmax.weights(products, block, lse).exact.sum(axis=1)
            tn.store(item.statistics.excess, tn.log2(tn.maximum(total, 1.0)).T)


def _items(call: Call, plan: tn.Schedule) -> Iterator["_Item"]:
    """The launch."""
    block_m, block_n = plan.tile
    lists = None
    if call.variant.sparse:
        lists = call.block_mask.of_keys(call.queries.capacity, call.keys.capacity, block_m, block_n)
        lists.check("kv", call.queries.rows, call.heads)
    for slot, head, row in tn.tiles(call.queries.slots(block_m), call.heads, call.queries.rows, schedule=plan):
        tile = call.queries.locate(row, slot, block_m)
        with tn.when(tile.exists):
            yield _Item(call, plan, lists, tile, head)


class _Item:
    """One tile of one head's queries."""

    def __init__(self, call: Call, plan: tn.Schedule, lists: Lists | None, tile: LocatedTile, head: tn.Index) -> None:
        self.call, self.plan, self.lists, self.tile, self.head = call, plan, lists, tile, head
        self.k_span = call.keys.span(tile.batch)
        self.mask = call.hooks.narrow(call.mask(Mask, tile.span, self.k_span, tile.number, plan.tile[0]), tile.batch)
        self.statistics = call.statistics.of_tile(tile.batch, tile.span, tile.number, head, plan.tile[0])

    def of_queries(self, x: tn.View, columns: int) -> tn.View:
        return self.tile.span.tile(x, self.tile.number, self.head, (self.plan.tile[0], columns))

    def of_keys(self, x: tn.View, number: tn.Index, columns: int) -> tn.View:
        return self.k_span.tile(x, number, self.head // self.call.group, (self.plan.tile[1], columns))

    def blocks(self, may_be_quick: tn.Tile | None = None) -> Iterator[tuple[tn.Index, ScoreBlock]]:
        """A run-time loop over the blocks of keys, each with its number. Without `may_be_quick`, all need care."""
        batch, size = self.tile.batch, self.plan.tile[1]
        blocks = self.mask.blocks(size)
        quick_stop = 0 if may_be_quick is None else tn.where(may_be_quick, blocks.unmasked_stop, 0)
        listed = self.lists.of_tile(batch, self.head, self.tile.number) if self.lists else None
        draws = self.call.odds.draws(batch) if self.call.odds else None

        for position in tn.loop(listed.length) if listed else tn.loop(blocks.start, blocks.stop):
            number = listed.tile_at(position) if listed else position
            needs_care = number >= quick_stop
            if self.mask.has_two_edges:
                needs_care = needs_care | (number < blocks.unmasked_start)
            is_partial = position < listed.partial if listed else None
            block = ScoreBlock(
                batch=batch,
                head=self.head,
                mask=self.mask,
                first_column=number * size,
                needs_care=needs_care if is_partial is None else needs_care | is_partial,
                is_partial=is_partial,
                draws=draws,
                column_warps=self.plan.warps[1],
            )
            yield number, block
