"""Converts between a register tile's axis layouts and the one thread-value layout that CuTe would give it.

Passes work with the former. Schedules state the latter, and `explain` shows it.
"""

import math
from collections.abc import Sequence

import numpy as np

from turnout.dsl.core import Layout, coalesce, complement, concatenate
from turnout.dsl.core.layout import from_modes
from turnout.dsl.errors import LayoutError
from turnout.dsl.ir.expressions import Shape
from turnout.lowering.layouts.axis_layouts import AxisLayout, Threads


def thread_value_layout(axis_layouts: Sequence[AxisLayout], shape: Shape) -> Layout:
    pitches = [math.prod(shape[:axis]) for axis in range(len(shape))]
    steps = [
        sum(s.threads.stride[n] * p for s, p in zip(axis_layouts, pitches)) for n in range(axis_layouts[0].threads.rank)
    ]
    values = [(size, step * p) for s, p in zip(axis_layouts, pitches) for size, step in s.values.flat_modes]
    return concatenate(coalesce(Layout(axis_layouts[0].threads.shape, steps)), coalesce(from_modes(values)))


def axis_layouts_for(layout: Layout, shape: Shape, threads: Threads) -> tuple[AxisLayout, ...]:
    """The axis layouts in which each thread holds what the layout gives it. A `LayoutError` says why there are none."""
    size = math.prod(shape)
    if not layout.is_static or layout.rank != 2:
        raise LayoutError("must be static, with two modes: one for threads and one for values")
    if layout[0].size != threads.count:
        raise LayoutError(f"has {layout[0].size} threads, but the schedule has {threads.count}")
    if layout[1].size > size:
        raise LayoutError(f"gives each thread {layout[1].size} values, but the tile, of shape {shape}, has {size}")
    if layout.cosize > size or any(step < 0 for _, step in layout.flat_modes):
        raise LayoutError(f"reaches outside the tile, whose shape {shape} has the indices 0 to {size - 1}")
    held = _holdings(layout)
    if (missing := np.setdiff1d(np.arange(size), held)).size:
        element = tuple(map(int, np.unravel_index(missing[0], shape, order="F")))
        raise LayoutError(f"gives element {element} of the tile's shape {shape} to no thread")
    if (held[:, 1:] == held[:, :-1]).any():
        raise LayoutError("gives a thread the same element twice")
    steps = np.unravel_index([layout[0](first) for first in np.cumprod((1, *threads.radices[:-1]))], shape, order="F")
    try:
        axis_layouts = tuple(_axis_layout(threads, along.tolist(), extent) for along, extent in zip(steps, shape))
        if (np.count_nonzero(steps, axis=0) <= 1).all() and np.array_equal(
            _holdings(thread_value_layout(axis_layouts, shape)), held
        ):
            return axis_layouts
    except LayoutError:
        pass
    raise LayoutError(
        f"does not part into one layout for each axis of the shape {shape}: each bit of a lane's number, and each "
        "prime factor of the warps, must step along one axis, and the values must fill the gaps"
    )


def _holdings(layout: Layout) -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
    """A row for each thread. The order of its values is the compiler's to choose."""
    return np.sort(layout(*np.indices([mode.size for mode in layout], sparse=True)), axis=1)


def _axis_layout(threads: Threads, steps: list[int], extent: int) -> AxisLayout:
    return threads.axis_layout(dict(enumerate(steps)), complement(Layout(threads.radices, steps), extent))
