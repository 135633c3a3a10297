"""Into how many shares the backward pass cuts each tile of keys, and how many streams start together.

`kernels/attention/backward_grid.py` explains both. Only shapes are read, so that the choice never waits for the card.
Times are counted in steps of the main loop.
"""

import math
from functools import lru_cache
from typing import NamedTuple

QUERIES = 64  # of a typical step
ITEM_COST = 2.0  # Starting and ending a work item.
PART_COST = 3.0  # Writing a share's part of dk and dv in f32, and reading it back.
L2_BYTES = 48 * 2**20  # The streams that run together should keep their queries in this much.
BAND_WAVES = 1.5  # the work items in a band of streams, for each multiprocessor
QUERY_SHARES = (1, 2, 4, 8, 16)


class Work(NamedTuple):
    """A call, at the length of its longest sequence."""

    groups: int  # heads of keys, in all rows
    group: int  # query heads for each
    head_size: int
    value_size: int
    tokens: int  # the keys in a row, which may hold several sequences
    seq_q: int
    seq_k: int
    reach: int | None  # the most queries that see one key, if there is a mask
    is_causal: bool  # and has no window
    takes_turns: bool

    @property
    def keys(self) -> int:
        """Those of a tile."""
        return 128 if self.head_size + self.value_size <= 320 else 64

    @property
    def seen(self) -> int:
        """The most queries that see a tile of keys."""
        return self.seq_q if self.reach is None else min(self.reach + self.keys, self.seq_q)


class Sharing(NamedTuple):
    head_shares: int
    query_shares: int
    interleave: int

    @property
    def shares(self) -> int:
        return self.head_shares * self.query_shares


def longest_of(tokens: int, sequences: int) -> int:
    """A guess for packed sequences, which errs where it is cheap to.

    A longer one would bring so much work that the card is full anyway. A shorter one makes no long items.
    """
    return math.ceil(tokens / math.sqrt(sequences))


@lru_cache(maxsize=4096)
def best_sharing(work: Work, multiprocessors: int, l2_bytes: int) -> Sharing:
    """The fewest shares that come within 2% of the shortest time."""
    if work.reach is not None and not work.is_causal:  # Short items also bring many keys through L2.
        l2_bytes = l2_bytes * 2 // 3
    choices = []
    for head_shares in (n for n in range(1, work.group + 1) if work.group % n == 0):
        heads_together = work.group // head_shares if work.is_causal else 1
        query_bytes = 6 * work.head_size + 2 * work.value_size  # q and dout, and dq in f32
        stream_bytes = heads_together * work.seq_q * query_bytes
        if stream_bytes <= l2_bytes or heads_together == 1:
            interleave = max(min(_enough_streams(work, multiprocessors), l2_bytes // stream_bytes), 1)
            choices += [Sharing(head_shares, query_shares, interleave) for query_shares in QUERY_SHARES]
    times = {choice: _time(work, choice, multiprocessors) for choice in choices}
    enough = 1.02 * min(times.values())
    return min((choice for choice in choices if times[choice] <= enough), key=lambda c: (c.shares, c.query_shares))


def _enough_streams(work: Work, multiprocessors: int) -> int:
    """With so many in a band, uneven items end together, and each is a few steps behind the one that it waits for."""
    if work.reach is None and not work.takes_turns:
        return 1
    return math.ceil(BAND_WAVES * multiprocessors / math.ceil(min(work.seen, work.seq_k) / work.keys))


def _time(work: Work, sharing: Sharing, multiprocessors: int) -> float:
    keys, seen = work.keys, work.seen
    streams = work.groups * sharing.head_shares
    items = streams * sharing.query_shares * math.ceil(work.tokens / keys)
    steps = work.group // sharing.head_shares * math.ceil(seen / QUERIES / sharing.query_shares)
    overhead = ITEM_COST + (PART_COST if sharing.shares > 1 else 0)
    if work.reach is None and work.tokens == work.seq_k:  # All items are alike, so they run in waves.
        return math.ceil(items / multiprocessors) * (steps + overhead)

    # Ever fewer queries see a sequence's last keys. Those items fill the gaps that the longer ones leave at the end,
    # if there are enough of them in the last band of streams.
    tapering = 0 if work.reach is None else min(seen, work.seq_k)
    mean_steps = steps * (1 - tapering / work.seq_k / 2)
    short_items = min(sharing.interleave, streams) * sharing.query_shares * tapering / keys
    idle = steps * max(2 / 3 - short_items / multiprocessors / 2, 0)
    return max(items * (mean_steps + overhead) / multiprocessors + idle, steps + overhead)
