"""The launch that chooses each sequence's splits from the lengths in use, and the table that it leaves.

A *piece* is one part of the keys for one tile of queries. It is a work item for each head. The launch chooses a
*share*, the most blocks of keys in a piece, and so how many parts each sequence takes. It then lists the sequences
with the longest pieces first, so that the short ones fill the gaps at the end. With a tile each, and a share of 4:

    sequence    0    1    2                SEQUENCE      1    2    0
    blocks      1   12    6                FIRST_PIECE   0    3    5
    PARTS       1    3    2                its blocks    4    3    1

All tiles of a sequence are cut alike, so those that run together read the same keys, and find them in L2.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import turnout as tn
from turnout.kernels.attention.axes import Condition
from turnout.kernels.attention.grid import Grid
from turnout.kernels.common.sequences import Sequences

TABLE_ROWS = 3
FIRST_PIECE, SEQUENCE, PARTS = range(TABLE_ROWS)

CANDIDATES = 16  # the shares that are tried. They aim at 0, 0.5, 1, 1.5 and more waves of work items.
RANKED = 16  # the sequences that one block of the launch finds a place for
AT_A_TIME = 128  # the sequences that it reads in one trip
MORE_WAVES = 6  # The most that splitting may add. The main launch has these items even where they are not needed.

# Estimates, in the time that a work item takes for a block of keys.
ITEM_COST = 1.0  # starting and ending an item
ROW_COST = 3 / 128  # writing one row of a part, and reading it back


def row_cost(value_dim: int) -> float:
    """Wider heads have longer rows, but blocks of fewer keys, which take about as long."""
    return ROW_COST * max(value_dim / 128, 1)


class Work(NamedTuple):
    """What some sequences ask of the card, for each head. Each field is a tile, with an element for each.

    They are floats, since the launch is on every call's path, and a division of integers takes ten times as long.
    """

    tiles: tn.Tile
    rows: tn.Tile  # those in use in a tile
    blocks: tn.Tile  # of keys, for a tile

    def parts(self, share: tn.Tile) -> tn.Tile:
        return tn.maximum(_cdiv(self.blocks, share), 1.0)

    def piece_blocks(self, share: tn.Tile) -> tn.Tile:
        return _cdiv(self.blocks, self.parts(share))


@dataclass(frozen=True, eq=False)
class Workload:
    """All that the choice depends on."""

    grid: Grid
    blocks_of: Callable[[tn.Index], tn.Index]
    most_parts: tn.Index
    least_share: tn.Index
    at_once: tn.Index

    @property
    def sequences(self) -> tn.Index:
        return self.grid.queries.number

    @property
    def heads(self) -> tn.Index:
        """The work items that a piece stands for."""
        _, members, kv_heads, _ = self.grid.extents
        return members * kv_heads

    def of(self, batch: tn.Tile) -> Work:
        """Numbers past the last sequence have no work."""
        rows = tn.where(batch < self.sequences, self.grid.rows_of(batch), 0)
        blocks = tn.where(rows > 0, self.blocks_of(batch), 0)
        tiles = tn.cdiv(rows, self.grid.rows)
        return Work(tiles.to(tn.f32), tn.minimum(rows, self.grid.rows).to(tn.f32), blocks.to(tn.f32))

    def each(self) -> Iterator[tuple[tn.Tile, Work]]:
        """A run-time loop over all the sequences. It gives a row of their numbers at a time, and their work."""
        for trip in tn.loop(tn.cdiv(self.sequences, AT_A_TIME)):
            first = trip * AT_A_TIME
            work = self.of(first + tn.indices(AT_A_TIME)[0])
            # Each thread reads the tables of one sequence, and shares what it finds.
            yield first + tn.indices((1, AT_A_TIME))[1], Work(*(tn.shared(field)[None, :] for field in work))


class Piece(NamedTuple):
    exists: Condition
    batch: tn.Tile
    number: tn.Tile  # which of the sequence's tiles it is
    part: tn.Tile


class SplitTable:
    """`write` is a launch of its own. The launches after it ask `piece` and `parts_of`."""

    def __init__(self, table: tn.View, workload: Workload) -> None:
        self.table = table
        self.workload = workload
        self.is_given = tn.given(table)
        slots, _, _, rows = workload.grid.extents
        tiles = slots * rows
        in_more_waves = tn.cdiv(MORE_WAVES * workload.at_once, workload.heads)
        self.more_pieces = tn.minimum(in_more_waves, tn.minimum(tiles, in_more_waves) * (workload.most_parts - 1))
        self.most_pieces = tiles + self.more_pieces

    def write(self) -> None:
        """Every block chooses the same share for itself, and then lists its own sequences."""
        workload = self.workload
        blocks = tn.where(self.is_given, tn.cdiv(workload.sequences, RANKED), 0)
        for (block,) in tn.tiles(blocks, schedule=tn.Schedule(warps=(8, 1))):
            share = _best_share(workload, self.more_pieces)
            batch = block * RANKED + tn.indices((RANKED, 1))[0]
            own = workload.of(batch)
            own_size = own.piece_blocks(share)

            place = tn.var(tn.zeros((RANKED, 1), tn.i32))
            first_piece = tn.var(tn.zeros((RANKED, 1), tn.i32))
            for other_batch, other in workload.each():
                other_size = other.piece_blocks(share)
                is_before = (other_size > own_size) | ((other_size == own_size) & (other_batch < batch))
                place += tn.where(is_before, 1, 0).sum(axis=1)
                first_piece += tn.where(is_before, (other.tiles * other.parts(share)).to(tn.i32), 0).sum(axis=1)

            entries = self.table[:, : workload.sequences]  # The numbers past the last sequence come last, and fall off.
            tn.store(entries[FIRST_PIECE, place], first_piece)
            tn.store(entries[SEQUENCE, place], batch)
            tn.store(entries[PARTS, batch], own.parts(share).to(tn.i32))

    def parts_of(self, batch: tn.Index) -> tn.Tile:
        return tn.load(self.table[PARTS, batch])

    def piece(self, number: tn.Tile) -> Piece:
        """Within a sequence, the last tile comes first, since under a causal mask it sees the most keys."""
        grid = self.workload.grid
        listed = Sequences(1, self.most_pieces, starts=self.table[FIRST_PIECE])  # They lie as packed tokens do.
        place = listed.owner(number)
        batch = tn.clamp(tn.load(self.table[SEQUENCE, place]), 0, self.workload.sequences)
        tiles = tn.cdiv(grid.rows_of(batch), grid.rows)
        part, from_last = divmod(tn.maximum(number - listed.start(place), 0), tn.maximum(tiles, 1))
        return Piece(exists=tiles > 0, batch=batch, number=tn.maximum(tiles - 1 - from_last, 0), part=part)


def _best_share(workload: Workload, more_pieces: tn.Index) -> tn.Tile:
    """The candidate with which the main launch should end soonest. The first splits nothing, and wins a tie."""
    shares = _candidates(workload)
    long, short = _Pile(), _Pile()
    added = tn.var(tn.zeros((CANDIDATES, 1)))
    for _, work in workload.each():
        parts = work.parts(shares)
        pieces = work.tiles * parts
        blocks = work.blocks / parts
        time = blocks + ITEM_COST + tn.where(parts > 1, work.rows * row_cost(workload.grid.value_dim), 0.0)
        is_long = 2 * blocks > shares
        long.add(tn.where(is_long, pieces, 0.0) * workload.heads, time)
        short.add(tn.where(is_long, 0.0, pieces) * workload.heads, time)
        added += (pieces - work.tiles).sum(axis=1)

    times = tn.where(added <= more_pieces, _time_to_finish(long, short, shares, workload.at_once), inf)
    is_best = tn.indices((CANDIDATES, 1))[0] == times.argmin(axis=0)
    return tn.where(is_best, shares, 1.0).max()


def _candidates(workload: Workload) -> tn.Tile:
    """A column of shares, each of which cuts the longest sequence evenly."""
    longest, total = tn.var(1.0), tn.var(0.0)
    for _, work in workload.each():
        longest.set(tn.maximum(longest, work.blocks.max()))
        total += (work.tiles * work.blocks).sum() * workload.heads
    items = tn.indices((CANDIDATES, 1))[0] * 0.5 * workload.at_once
    parts = tn.floor(items * longest / tn.maximum(total, 1.0) + 0.01)  # The 0.01 covers the division's error.
    return tn.maximum(_cdiv(longest, tn.clamp(parts, 1.0, workload.most_parts)), workload.least_share)


class _Pile:
    """For each candidate, some work items that count as equally long."""

    def __init__(self) -> None:
        self.items = tn.var(tn.zeros((CANDIDATES, 1)))
        self.time = tn.var(tn.zeros((CANDIDATES, 1)))

    def add(self, items: tn.Tile, time: tn.Tile) -> None:
        self.items += items.sum(axis=1)
        self.time += (items * time).sum(axis=1)

    @property
    def mean_time(self) -> tn.Tile:
        return tn.maximum(self.time / tn.maximum(self.items, 1.0), ITEM_COST)


def _time_to_finish(long: _Pile, short: _Pile, shares: tn.Tile, at_once: tn.Index) -> tn.Tile:
    """The long items run in waves. Short ones fill the gaps in the last of those, and the rest run in waves too."""
    long_waves = _cdiv(long.items, at_once)
    gaps = long_waves * at_once - long.items
    left_over = tn.maximum(short.items - gaps * tn.floor(long.mean_time / short.mean_time), 0.0)
    time = long_waves * long.mean_time + _cdiv(left_over, at_once) * short.mean_time
    return tn.maximum(time, shares + ITEM_COST)


def _cdiv(a: tn.Tile, b: tn.Index) -> tn.Tile:
    """Of whole numbers in floats. The quotient is made a little small, so that a rounding cannot add one to it."""
    return tn.ceil(a * ((1 - 2.0**-20) / b))
