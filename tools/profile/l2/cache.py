"""A cache that starts empty, and drops what was used longest ago.

Time is cut into windows, each of which asks for a small part of the capacity. A cell is still held if the cells that
were last used after it fit in the cache.
"""

import itertools
from typing import NamedTuple

import numpy as np

from turnout.dsl.interpreter import Array

_WINDOWS_IN_THE_CACHE = 16
_MOST_WINDOWS = 2048


class Misses(NamedTuple):
    """By access: whether it moves its cell from DRAM, or to it."""

    reads: Array
    writes: Array


def misses(cells: Array, sizes: Array, times: Array, reads: Array, writes: Array, capacity: int) -> Misses:
    """`sizes` has each cell's bytes. The other arrays are by access, and one access may both read and write."""
    in_time = np.argsort(times, kind="stable")
    asked = np.cumsum(sizes[cells[in_time]])
    width = max(capacity / _WINDOWS_IN_THE_CACHE, asked[-1] / _MOST_WINDOWS) if sizes.sum() > capacity else np.inf
    windows = (asked // width).astype(np.int64)

    # Within a window only a cell's first access can miss, and only one of its writes can reach DRAM.
    keys = windows * len(sizes) + cells[in_time]
    distinct, firsts = np.unique(keys, return_index=True)
    written, first_writes = np.unique(keys[writes[in_time]], return_index=True)
    is_written = np.zeros(len(distinct), bool)
    is_written[np.searchsorted(distinct, written)] = True
    is_held, is_dirty = _play(*np.divmod(distinct, len(sizes)), is_written, sizes, capacity)

    found = Misses(np.zeros(len(cells), bool), np.zeros(len(cells), bool))
    found.reads[in_time[firsts]] = reads[in_time[firsts]] & ~is_held
    found.writes[in_time[writes[in_time]][first_writes]] = ~is_dirty[is_written]
    return found


def _play(windows: Array, cells: Array, is_written: Array, sizes: Array, capacity: int) -> tuple[Array, Array]:
    """For each use of a cell in a window: whether the cache held the cell, and whether it held it changed."""
    is_held, is_dirty = np.zeros(len(cells), bool), np.zeros(len(cells), bool)
    last_used, changed = np.full(len(sizes), -1), np.zeros(len(sizes), bool)
    held = np.zeros(windows[-1] + 1)  # by window: the bytes that were last used in it
    bounds = np.searchsorted(windows, np.arange(len(held) + 1))
    for window, (start, stop) in enumerate(itertools.pairwise(bounds)):
        mine = cells[start:stop]
        was_used = last_used[mine] >= 0
        last = last_used[mine][was_used]
        since = np.cumsum(held[window::-1])[::-1] - held[: window + 1] / 2
        is_held[start:stop][was_used] = since[last] <= capacity
        is_dirty[start:stop] = is_held[start:stop] & changed[mine]

        changed[mine] = is_dirty[start:stop] | is_written[start:stop]
        last_used[mine] = window
        held[: window + 1] -= np.bincount(last, sizes[mine][was_used], window + 1)
        held[window] = sizes[mine].sum()
    return is_held, is_dirty
