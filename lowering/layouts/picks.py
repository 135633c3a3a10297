"""Finds out whether a reshape, a slice or a concatenation can do without shared memory, by trying every thread."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from turnout.dsl.ir.expressions import Expr
from turnout.dsl.ir.regroups import Array, Regroup
from turnout.lowering.ir.tiles import Pick
from turnout.lowering.ir.values import layouts_of
from turnout.lowering.layouts.axis_layouts import LANE_DIGITS
from turnout.lowering.targets.limits import WARP


def as_pick(stmt: Regroup) -> Pick | None:
    """The statement as one that all threads do alike, with their own values or by shuffles, if there is one."""
    numbered = _numbered(stmt.values)
    held = np.concatenate([_holdings(value, elements) for value, elements in zip(stmt.values, numbered)], axis=1)
    wanted = _holdings(stmt.target, stmt.of_arrays(numbered))

    # What the first thread does is the only candidate. Of lanes that hold copies, it asks the first.
    elements, places = np.unique(held[:WARP], return_index=True)
    if not np.isin(wanted[0], elements).all():
        return None
    partners, numbers = np.divmod(places[np.searchsorted(elements, wanted[0])], held.shape[1])
    thread = np.arange(len(held))[:, None]
    for kept in (WARP - 1, _lanes(stmt.target)):  # With the second, lanes that get copies all ask the same one.
        asked = thread // WARP * WARP + (thread & kept ^ partners)
        if np.array_equal(held[asked, numbers], wanted):
            shuffles = tuple(partners.tolist()) if (asked != thread).any() else ()
            return Pick(stmt.target, stmt.values, tuple(numbers.tolist()), shuffles, kept, **stmt.at)
    return None


def _numbered(tiles: Sequence[Expr]) -> list[Array]:
    """A number for each element, counted on through all the tiles."""
    ends = list(itertools.accumulate((math.prod(tile.shape) for tile in tiles), initial=0))
    return [np.arange(first, end).reshape(tile.shape) for tile, first, end in zip(tiles, ends, ends[1:])]


def _holdings(tile: Expr, elements: Array) -> Array:
    """A row for each thread, with its elements in the row-major order of its values."""
    layouts = layouts_of(tile)
    thread, *values = np.indices((layouts[0].threads.size, *(along.count for along in layouts)), sparse=True)
    coordinates = [thread * 0 + along.threads(thread) + along.values(value) for along, value in zip(layouts, values)]
    held: Array = elements[tuple(coordinates)].reshape(len(thread), -1)
    return held


def _lanes(tile: Expr) -> int:
    """The bits of a lane's number that tell which elements it holds."""
    return sum(1 << digit for along in layouts_of(tile) for digit in along.digits if digit < LANE_DIGITS)
