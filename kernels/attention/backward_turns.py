"""Gives the additions into dq a fixed order, so that it has the same bits in every run.

Each block of queries has a counter for each head. The tiles of keys that see the block are neighbours, and they add
in rising order. Once tile n has added, the counter holds n + 1:

    the first of them      does not wait          adds to dq      adds n + 1 to the counter
    each later one         waits for n            adds to dq      adds 1

So an item waits only for one that started before it. All walk the queries downward, so that one is seldom behind.
"""

import turnout as tn
from turnout.kernels.attention.backward_grid import Step

QUERIES = 16  # There is room for a counter for every so many, which suits the smallest block.


class Turns:
    """One work item's. A turn is passed on a step late, when its addition has long since landed."""

    def __init__(self, counters: tn.View, first: tn.Index, number: tn.Index, followed_until: tn.Index) -> None:
        """`counters` is (heads, blocks), where the sequence's start at `first`. The item holds tile `number` of keys.

        The tile before it sees none of the blocks from `followed_until` on.
        """
        self.counters, self.first, self.number, self.followed_until = counters, first, number, followed_until
        self.held_head = tn.var(-1)  # No turn is held yet, and a signal past an edge does nothing.
        self.held_block = tn.var(0)

    def take(self, step: Step) -> None:
        """Waits until the item may add to a block."""
        tn.wait(self._counter(step.head, step.block), tn.where(self._follows(step.block), self.number, 0))
        self.held_head.set(step.head)
        self.held_block.set(step.block)

    def pass_on(self) -> None:
        """Ends the turn that was last taken."""
        amount = tn.where(self._follows(self.held_block), 1, self.number + 1)
        tn.signal(self._counter(self.held_head, self.held_block), amount)

    def _follows(self, block: tn.Index) -> tn.Tile | bool:
        return block < self.followed_until

    def _counter(self, head: tn.Index, block: tn.Index) -> tn.View:
        return self.counters[head, self.first + block]
