"""About how many cycles a GEMM takes at each size, which is enough to rank the sizes. No rate here was measured.

It computes with Python's numbers when `ops.matmul` plans its working memory, and with traced ones in the pick.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import turnout as tn
from turnout.kernels.gemm.schedules import schedule

Cycles = Any  # a float, or a scalar of f32


class Rates(NamedTuple):
    """What one multiprocessor of a typical card does in a cycle."""

    operations: int  # on its tensor cores
    l2_bytes: int
    dram_bytes: int  # its share, when all of them load
    multiprocessors: int  # of that card


RATES = {
    tn.sm80: Rates(operations=2048, l2_bytes=28, dram_bytes=11, multiprocessors=108),  # A100
    tn.sm86: Rates(operations=512, l2_bytes=16, dram_bytes=6, multiprocessors=82),  # RTX 3090
    tn.sm90: Rates(operations=4096, l2_bytes=56, dram_bytes=13, multiprocessors=132),  # H100
}
SHARED_BYTES = 128  # in a cycle, on every card
STORED_BYTES = 64  # of a finished tile, in a cycle
TILE_CYCLES = 500  # to start a tile and to drain its products
LAUNCH_CYCLES = 3000  # for a second launch
MARGIN = 1.02  # Only the "large" schedule has been timed, by hand, so any other must promise this much more.
UNHIDDEN = 0.05  # the share of a multiprocessor's time that adds to DRAM's, even where DRAM is the slower


class _Tile(NamedTuple):
    rows: int
    columns: int
    step: int  # along k
    term_cycles: float  # for each term of its sums, if L2 keeps up
    other_cycles: float


@cache
def _tile(arch: tn.Arch, size: str) -> _Tile:
    """A later card has the tiles of the `arch` that it is to a schedule, so one answer serves them both."""
    plan = schedule(arch, size)
    rows, columns, step = plan.tile
    tensor = 2 * rows * columns / RATES[arch].operations
    # Both operands are written to shared memory. b is then read by each warp, or warpgroup, that has rows of its own.
    b_readers = plan.warps[0] // 4 if arch == tn.sm90 else plan.warps[0]
    shared = 2 * (rows + columns + rows * plan.warps[1] + columns * b_readers) / SHARED_BYTES
    term_cycles = max(tensor, shared) * (1 if size == "large" else MARGIN)
    return _Tile(rows, columns, step, term_cycles, TILE_CYCLES + 2 * rows * columns / STORED_BYTES)


@dataclass(frozen=True)
class Estimates:
    """For a result of m x n, with sums of k terms. Only `whole` knows of a `batch` of such results."""

    arch: tn.Arch
    multiprocessors: tn.Index
    m: tn.Index
    n: tn.Index
    k: tn.Index
    batch: tn.Index = 1

    def tiles(self, size: str) -> tuple[tn.Index, tn.Index]:
        """How many there are, down and across."""
        tile = _tile(self.arch, size)
        return tn.cdiv(self.m, tile.rows), tn.cdiv(self.n, tile.columns)

    def whole(self, size: str) -> Cycles:
        """Where each tile is one work item."""
        down, across = self.tiles(size)
        return self._in_waves(down * across * self.batch, self._item(size, self.k))

    def most_splits(self, size: str) -> tn.Index:
        """That still make one wave."""
        down, across = self.tiles(size)
        return self.multiprocessors // (down * across)

    def split(self, size: str, splits: int) -> Cycles:
        """Where every tile is cut into as many parts."""
        down, across = self.tiles(size)
        parts = self._in_waves(down * across * splits, self._item(size, tn.cdiv(self.k, splits)))
        return parts + self._adding_up(splits * self.m * self.n)

    def streamed(self) -> Cycles:
        """Where only the last wave's tiles are cut. It is for Python's numbers alone."""
        rows, columns, step, *_ = _tile(self.arch, "stream")
        down, across = self.tiles("stream")
        work = tn.StreamK(down, across, tn.cdiv(self.k, step), self.multiprocessors)
        if not work.split_tiles:
            return self.whole("stream") + LAUNCH_CYCLES
        waves = down * across // self.multiprocessors
        longest = work.piece(waves * self.multiprocessors)
        computing = waves * self._item("stream", self.k) + self._item("stream", (longest.stop - longest.start) * step)
        return _overlapped(computing, self.dram) + self._adding_up(work.slots * rows * columns)

    def _item(self, size: str, terms: tn.Index) -> Cycles:
        """One work item's time, if DRAM keeps up. Rows past the last are not loaded."""
        tile = _tile(self.arch, size)
        loading = (tn.minimum(self.m, tile.rows) + tile.columns) * (2 / RATES[self.arch].l2_bytes)
        return terms * tn.maximum(loading, tile.term_cycles) + tile.other_cycles

    def _in_waves(self, items: tn.Index, each: Cycles) -> Cycles:
        """The last wave is apart, since a few items cannot keep DRAM busy."""
        earlier_waves = (items - 1) // self.multiprocessors
        dram = self.dram
        earlier_dram = dram * (earlier_waves * self.multiprocessors) / items
        return _overlapped(earlier_waves * each, earlier_dram) + _overlapped(each, dram - earlier_dram)

    @cached_property
    def dram(self) -> Cycles:
        """To read the operands and write the result, once each."""
        m, n = 1.0 * self.m, 1.0 * self.n  # As integers, their products could overflow.
        elements = ((m + n) * self.k + m * n) * self.batch
        return elements * (2 / RATES[self.arch].dram_bytes) / self.multiprocessors

    def _adding_up(self, elements: tn.Index) -> Cycles:
        """Parts of sums are written in f32, and read again by a second launch."""
        return LAUNCH_CYCLES + elements * (8 / RATES[self.arch].dram_bytes) / self.multiprocessors


def _overlapped(computing: Cycles, dram: Cycles) -> Cycles:
    return tn.maximum(computing, dram + UNHIDDEN * computing)
