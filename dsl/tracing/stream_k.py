"""Stream-K: shares out the last, partly filled wave of a tiled sum, so that no multiprocessor idles in it.

It is only index arithmetic, written with the rest of the language. Five workers take seven tiles, A to G, like this:

    worker 0   | A          | F0 |
    worker 1   | B          | G0 |          F and G are left over, so each is cut into three parts along its sum:
    worker 2   | C          | F1 |          two long ones, and a short one. The worker that has no long part takes
    worker 3   | D          | G1 |          all the short ones.
    worker 4   | E          |F2|G2|

Every tile is cut at the same steps. Workers with the same part of their tiles then read the same operands at the same
time, and L2 serves all but one of them. Equal shares of the steps, laid end to end, would start each at another step.
"""

from typing import NamedTuple

from turnout.dsl.errors import KernelError
from turnout.dsl.tracing.functions import cdiv, clamp, maximum, minimum, where
from turnout.dsl.tracing.tiles import Index, Tile

LEAST_STEPS = 4  # of a part. A shorter one would spend most of its time on storing its sum.
STORE_STEPS = 2  # Storing a part's sum takes about as long as this many steps.


class Piece(NamedTuple):
    """What one work item sums: the steps from `start` to `stop` of tile (i, j). A few items have no steps at all."""

    i: Index
    j: Index
    start: Index
    stop: Index
    is_whole: Tile | bool
    """The sum is the tile's result."""
    is_part: Tile | bool
    """The sum must be kept in `slot` of the working memory, for a second launch to add up."""
    slot: Index


class StreamK:
    """The work items of a result of `down` x `across` tiles, each of which is a sum of `steps` steps.

        work = tn.StreamK(down, across, steps, workers)
        for (item,) in tn.tiles(work.items):
            piece = work.piece(item)
            ...
        for (tile,) in tn.tiles(work.split_tiles):
            i, j = work.place(tile)
            ...  # Add up the slots `work.slot(tile, part)`, for each part below `work.parts`.

    Give a worker to each multiprocessor. Any other count gives the right result too, as no item waits for another.
    Tiles are walked in bands of `group` rows. With Python integers it computes in Python, as `tn.cdiv` does.
    """

    def __init__(self, down: Index, across: Index, steps: Index, workers: Index, *, group: int = 16) -> None:
        if type(group) is not int or group < 1:
            raise KernelError(f"the group of tn.StreamK must be a positive Python integer, not {group!r}")
        self._down, self._across, self._steps = down, across, steps
        self._band_rows = clamp(down, 1, group)
        self._workers = workers = maximum(workers, 1)
        tiles = down * across
        left_over = maximum(tiles % workers, 1)  # Where none is left over, what follows only has to be harmless.

        long_parts = maximum(minimum(workers // left_over, steps // LEAST_STEPS), 1)
        spare_workers = workers - long_parts * left_over
        short_each = cdiv(left_over, maximum(spare_workers, 1))
        # This length lets a spare worker finish all its short parts just as the others finish their one long part.
        short = (steps - long_parts * (short_each - 1) * STORE_STEPS) // (long_parts * short_each + 1)
        has_short = (spare_workers > 0) & (short >= LEAST_STEPS)
        self._short_start = steps - where(has_short, short, 0)
        self._long = maximum(cdiv(self._short_start, long_parts), 1)
        self._long_parts = cdiv(self._short_start, self._long)  # Rounding the length up may have saved some.

        self.parts: Index = self._long_parts + where(has_short, 1, 0)
        """Into how many parts each of the split tiles is cut."""
        self.split_tiles: Index = where(self.parts > 1, tiles % workers, 0)
        """How many tiles a second launch must add up."""
        self.slots: Index = self.parts * self.split_tiles
        """The tiles of working memory that it needs, which are fewer than twice the workers."""
        self._whole_tiles = tiles - self.split_tiles
        self._long_slots = self._long_parts * self.split_tiles
        self._spare_workers = maximum(workers - self._long_slots, 1)
        rounds = cdiv(self.slots - self._long_slots, self._spare_workers)
        self.items: Index = self._whole_tiles + where(rounds > 1, rounds * workers, self.slots)
        """The extent of the first launch."""

    def piece(self, item: Index) -> Piece:
        """The work of one item of the first launch."""
        is_whole = item < self._whole_tiles
        # A persistent block takes one item of each round. After the first round, only the spare workers' have work.
        later_round, worker = divmod(maximum(item - self._whole_tiles, 0), self._workers)
        slot = worker + later_round * self._spare_workers
        has_work = ((later_round == 0) | (worker >= self._long_slots)) & (slot < self.slots)
        is_part = (item >= self._whole_tiles) & has_work

        part, tile = divmod(slot, maximum(self.split_tiles, 1))
        start = where(is_part, clamp(part * self._long, 0, self._short_start), 0)
        stop = where(part < self._long_parts, minimum(start + self._long, self._short_start), self._steps)
        stop = where(is_whole, self._steps, where(is_part, stop, 0))
        i, j = self._coordinates(where(is_whole, item, self._whole_tiles + tile))
        return Piece(i, j, _within(start, self._steps), _within(stop, self._steps), is_whole, is_part, slot)

    def place(self, tile: Index) -> tuple[Index, Index]:
        """Where in the result one of the split tiles lies."""
        return self._coordinates(self._whole_tiles + tile)

    def slot(self, tile: Index, part: Index) -> Index:
        """Where a part of one of the split tiles is kept. From part number `parts` on, that is `slots` or more."""
        return part * self.split_tiles + tile

    def _coordinates(self, number: Index) -> tuple[Index, Index]:
        """In the order that a schedule's `group` gives."""
        band, in_band = divmod(number, maximum(self._band_rows * self._across, 1))
        first_row = band * self._band_rows
        j, row = divmod(in_band, clamp(self._down - first_row, 1, self._band_rows))
        return _within(first_row + row, self._down - 1), _within(j, self._across - 1)


def _within(index: Index, most: Index) -> Index:
    """It changes no value, but shows the compiler bounds that spare the main loop its masks."""
    return maximum(minimum(index, most), 0)
