"""Cuts a tensor into cells, such that each box is a whole number of them. Most boxes are one."""

import math
from typing import NamedTuple

import numpy as np

from turnout.dsl.interpreter import Array
from turnout.sim.machine.meter import SECTOR

_MOST_PIECES = 1 << 21
_PIECES_OF_A_BOX = 4  # on average, where there are more than that many in all


class Memory:
    """Where a tensor lies. Its dimensions are taken from the innermost outward, without those that do not move."""

    def __init__(self, tensor: Array) -> None:
        moving = [n for n in range(tensor.ndim) if tensor.shape[n] > 1 and tensor.strides[n]]
        self._dimensions = sorted(moving, key=lambda n: tensor.strides[n])
        self._extents = [tensor.shape[n] for n in self._dimensions]
        self._pitches = [tensor.strides[n] for n in self._dimensions]
        self.key = (tensor.ctypes.data, *self._extents, *self._pitches)
        """Is the same for a tensor and its transpose."""
        self.bytes = self._in_sectors(tensor.itemsize)
        self.element_bytes = self.bytes / math.prod(self._extents)
        """With its share of the sectors' unused bytes."""

    def _in_sectors(self, itemsize: int) -> int:
        stretch, stretches = itemsize, 1  # A stretch has no gap that could hold a sector.
        for extent, pitch in zip(self._extents, self._pitches):
            if stretches == 1 and pitch - stretch < SECTOR:
                stretch += pitch * (extent - 1)
            else:
                stretches *= extent
        return -(-stretch // SECTOR) * SECTOR * stretches

    def in_order(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Boxes' corners along its own dimensions, widened to whole sectors."""
        low, high = low[self._dimensions], high[self._dimensions]
        for n, (extent, pitch) in enumerate(zip(self._extents, self._pitches)):
            if step := SECTOR // pitch:
                low[n] = low[n] // step * step
                high[n] = np.minimum(-(-high[n] // step) * step, extent)
        return low, high


class Pieces(NamedTuple):
    """Each is the part of one box that lies in one cell."""

    boxes: Array
    cells: Array  # numbered from 0, with no gaps
    elements: Array  # by cell


def cut(low: Array, high: Array) -> Pieces:
    count = low.shape[1]
    edges = [np.unique(np.concatenate(corners), return_counts=True) for corners in zip(low, high)]
    while True:
        firsts = [np.searchsorted(at, corner, "right") - 1 for (at, _), corner in zip(edges, low)]
        spans = [np.searchsorted(at, corner) - first for (at, _), corner, first in zip(edges, high, firsts)]
        pieces = math.prod(spans, start=np.ones(count, np.int64))
        if pieces.sum() <= max(_MOST_PIECES, _PIECES_OF_A_BOX * count):
            break
        worst = max(range(len(spans)), key=lambda n: spans[n].sum())
        edges[worst] = _commoner(*edges[worst])

    boxes = np.repeat(np.arange(count), pieces)
    within = np.arange(len(boxes)) - np.repeat(np.cumsum(pieces) - pieces, pieces)
    places, keys = [], np.zeros(len(boxes), np.int64)
    for (at, _), first, span in zip(edges, firsts, spans):
        within, step = np.divmod(within, span[boxes])
        places.append(first[boxes] + step)
        keys = keys * len(at) + places[-1]
    distinct, cells = np.unique(keys, return_inverse=True)

    # Where edges were dropped, a cell may reach past its pieces. It counts only as far as they do.
    elements = np.ones(len(distinct))
    for (at, _), place, starts, stops in zip(edges, places, low, high):
        start, stop = np.full(len(distinct), at[-1]), np.full(len(distinct), at[0])
        np.minimum.at(start, cells, np.maximum(at[place], starts[boxes]))
        np.maximum.at(stop, cells, np.minimum(at[place + 1], stops[boxes]))
        elements *= stop - start
    return Pieces(boxes, cells, elements)


def _commoner(edges: Array, uses: Array) -> tuple[Array, Array]:
    """The first edge, the last, and the more used half of the others."""
    inner = 1 + np.lexsort((np.arange(len(edges) - 2) % 2, -uses[1:-1]))
    kept = np.sort(np.r_[0, inner[: len(inner) // 2], len(edges) - 1])
    return edges[kept], uses[kept]
