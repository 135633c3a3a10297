"""The blocks of keys that a tile of queries walks.

Under a sliding window, a tile sees a slanted band of the keys. Blocks outside it are never loaded, and only those that
an edge of the band crosses need a mask:

    block    0        1        2        3        4        5
         |........|...xxxxx|xxxxxxxx|xxxxxxxx|xx......|........|   the tile's first row
         |........|......xx|xxxxxxxx|xxxxxxxx|xxxxx...|........|   its last row
                  start    unmasked_start    unmasked_stop
                                                      stop
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import turnout as tn
from turnout.kernels.attention.axes import Condition


@dataclass(frozen=True, eq=False, kw_only=True)
class Blocks:
    """Two ranges of block numbers. As in Python, neither includes its `stop`."""

    size: int  # the keys in a block
    start: tn.Index
    stop: tn.Index
    unmasked_start: tn.Index
    unmasked_stop: tn.Index
    has_two_edges: bool  # If not, all the masked blocks lie at one end.

    @property
    def has_any(self) -> Condition:
        return self.start < self.stop

    def or_one_past(self, seq_k: tn.Index) -> "Blocks":
        """These blocks, or if there are none, the one after the last key, which loads as zeros and is all masked.

        `last_first` always takes a block. This keeps it from loading one that the tile must not touch.
        """
        return replace(self, start=tn.where(self.has_any, self.start, tn.cdiv(seq_k, self.size)))

    def last_first(self) -> Iterator["Block"]:
        """A run-time loop over the blocks. Under a causal mask the masked ones come first, as in FlashAttention.

        It always makes at least one trip. Knowing that, the compiler can start the first loads with no test.
        """
        for number in tn.loop(self.start, tn.maximum(self.stop, self.start + 1), reverse=True):
            yield Block(self, number)


@dataclass(frozen=True, eq=False)
class Block:
    """One trip's block of keys."""

    blocks: Blocks
    number: tn.Tile
    is_partial: tn.Tile | None = None  # Under a block mask, whether the user's mask function must look at it.

    @property
    def first_key(self) -> tn.Tile:
        return self.number * self.blocks.size

    @property
    def needs_mask(self) -> tn.Tile:
        """It compares the loop's index with fixed bounds, so `tn.when(..., split=True)` can split the loop at them."""
        is_at_an_edge = self.number >= self.blocks.unmasked_stop
        if self.blocks.has_two_edges:
            is_at_an_edge = is_at_an_edge | (self.number < self.blocks.unmasked_start)
        return is_at_an_edge
