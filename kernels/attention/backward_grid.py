"""How the backward pass cuts its main launch into work items, and in what order each walks its queries.

An item holds one tile of keys. All the queries of a group of heads may see that tile, and with few heads of keys such
items are too few to fill a card. So they can be cut into *shares*: by query heads, and then by blocks of queries. Each
share gives a part of dk and of dv, and a last launch adds the parts up.

A *stream* is the items of one row, one head of keys and one share of its query heads. They read the same queries, so
they should run together. Under a causal mask a stream's first items are its longest, and the card would end up waiting
for those of the last stream. So `interleave` streams start together, a tile of keys at a time:

                  tile of keys  0  1  2
    interleave=2    stream 0    0  2  4
                    stream 1    1  3  5
                    stream 2    6  8 10
                    stream 3    7  9 11
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import turnout as tn
from turnout.kernels.attention.backward_arguments import K_SHAPE, V_SHAPE
from turnout.kernels.common.sequences import Sequences

MOST_QUERY_SHARES = 32
MOST_STEPS = 2**30


@dataclass(frozen=True, eq=False, kw_only=True)
class Item:
    """One work item."""

    row: tn.Index
    slot: tn.Index  # of its tile of keys
    kv_head: tn.Index
    share: tn.Index  # which part of dk and dv it gives
    first_head: tn.Index
    heads: tn.Index  # how many query heads it takes
    query_share: tn.Index  # It takes this block of queries, and each `query_shares`-th after it.
    query_shares: tn.Index

    def walks(self, heads_together: bool) -> Iterator["Walk"]:
        """One walk through all its heads at once, or else a loop with one for each.

        Neighbouring items should be at nearly the same queries, or L2 forgets those before the second comes. In a
        window they are a tile apart, which is few steps only if heads take a walk each. Under a causal mask their walks
        differ in length, so they would drift further apart with each.
        """
        if heads_together:
            yield Walk(self, self.first_head, self.heads)
        else:
            for head in tn.loop(self.first_head, self.first_head + self.heads):
                yield Walk(self, head, 1)


class Grid(tn.ArgumentGroup):
    """These change speed and rounding, and nothing else. Without the parts, there is one share."""

    dk_parts: Annotated[tn.InOut, tn.f32, "shares", *K_SHAPE] = tn.absent
    dv_parts: Annotated[tn.InOut, tn.f32, "shares", *V_SHAPE] = tn.absent
    query_shares: tn.i32 = 1  # into how many of the shares the queries are cut. The other factor cuts the heads.
    interleave: tn.i32 = 1

    @property
    def shares(self) -> tn.Index:
        return tn.maximum(self.dk_parts.shape[0], 1)

    def check(self, group: tn.Index, seq_q: tn.Index) -> None:
        tn.require(tn.given(self.dk_parts) == tn.given(self.dv_parts), "dk_parts and dv_parts must be given together")
        tn.require(self.interleave >= 1, "interleave must be at least 1")
        tn.require(
            (self.query_shares >= 1) & (self.query_shares <= MOST_QUERY_SHARES),
            f"query_shares must be from 1 to {MOST_QUERY_SHARES}",
        )
        tn.require(
            (self.shares % self.query_shares == 0) & (group % (self.shares // self.query_shares) == 0),
            "the shares of dk_parts must be query_shares times a divisor of the query heads for each head of keys",
        )
        tn.require(tn.cdiv(seq_q, 16) <= MOST_STEPS // tn.maximum(group, 1), "a group of heads has too many queries")

    def items(self, plan: tn.Schedule, keys: Sequences, kv_heads: tn.Index, group: tn.Index) -> Iterator[Item]:
        """The launch. Every share of a tile starts before any of the stream's next tile."""
        head_shares = tn.maximum(self.shares // self.query_shares, 1)
        heads = tn.maximum(group // head_shares, 1)
        streams = keys.rows * kv_heads * head_shares
        width = tn.clamp(streams, 1, self.interleave)
        bands = tn.cdiv(streams, width)
        lacking = bands * width - streams  # The first band is the narrow one, since only the last must end evenly.

        extents = self.query_shares, width, keys.slots(plan.tile[0]), bands
        for query_share, member, slot, band in tn.tiles(*extents, schedule=plan):
            stream = band * width + member - lacking
            with tn.when(stream >= 0):
                stream = tn.maximum(stream, 0)
                head_share, group_number = stream % head_shares, stream // head_shares
                kv_head = group_number % kv_heads
                yield Item(
                    row=group_number // kv_heads,
                    slot=slot,
                    kv_head=kv_head,
                    share=head_share * self.query_shares + query_share,
                    first_head=kv_head * group + head_share * heads,
                    heads=heads,
                    query_share=query_share,
                    query_shares=self.query_shares,
                )


class Step(NamedTuple):
    """One trip of an item's main loop."""

    head: tn.Index
    block: tn.Index  # of queries


class Walk:
    """Numbers an item's steps through `heads` query heads, with the heads counted fastest.

    Items walk them downward, from the last query. Under a causal mask, those that start together then stay together.
    """

    def __init__(self, item: Item, first_head: tn.Index, heads: tn.Index) -> None:
        self.item, self.first_head, self.heads = item, first_head, heads

    def steps_before(self, block: tn.Index) -> tn.Index:
        """How many steps are of the blocks before this one."""
        own_blocks = tn.cdiv(tn.maximum(block - self.item.query_share, 0), self.item.query_shares)
        return tn.clamp(own_blocks * self.heads, 0, MOST_STEPS)

    def step(self, number: tn.Index, blocks: tn.Index) -> Step:
        """No step reaches block number `blocks`. Saying so lets the compiler prove that no coordinate wraps."""
        block = number // self.heads * self.item.query_shares + self.item.query_share
        return Step(head=tn.maximum(self.first_head + number % self.heads, 0), block=tn.clamp(block, 0, blocks))
