"""A layout over a view's coordinates: how the coordinates of its modes become those of the view's axes.

That view is called the *parent* here. Only its extents matter, so this module is arithmetic on layouts.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from turnout.dsl.core import AnyLayout, Layout, SwizzledLayout, Tiler, coalesce, composition, concatenate
from turnout.dsl.core.compose import as_tiler
from turnout.dsl.core.integers import is_constant
from turnout.dsl.core.tuples import leaves
from turnout.dsl.errors import LayoutError
from turnout.dsl.tracing.extents import widened
from turnout.dsl.tracing.functions import maximum
from turnout.dsl.tracing.tiles import Index, Tile


@dataclass(frozen=True)
class Composed:
    """Layouts of one shape, whose top-level modes are the dimensions of the composed view."""

    parent_extents: tuple[Index, ...]
    layouts: tuple[AnyLayout, ...]
    by_axis: bool
    """Whether there is a layout for each of the parent's axes, which gives the coordinate along it.

    Otherwise there is one layout. It gives a column-major index, which has to be divided up at run time.
    """
    divided: bool = False
    """Whether a static tiler made it. A mode of run-time size then counts tiles, and needs no bound of its own:
    what lies past it lies past the parent."""

    @staticmethod
    def linear(parent_extents: tuple[Index, ...], layout: AnyLayout) -> Composed:
        """For a layout that gives a column-major index into the parent. It is split by axis where that can be done."""
        layout = _widened(layout)
        if len(parent_extents) == 1:
            return Composed(parent_extents, (layout,), by_axis=True)
        is_static = isinstance(layout, Layout) and layout.is_static and Layout(parent_extents[:-1]).is_static
        if is_static and min(leaves(_plain(layout).stride), default=0) >= 0:
            with contextlib.suppress(LayoutError):
                axes = _coordinate_layouts((*parent_extents[:-1], 2))  # The last mode has no end, whatever its size.
                return Composed(parent_extents, tuple(composition(axis, layout) for axis in axes), by_axis=True)
        return Composed(parent_extents, (layout,), by_axis=False)

    @staticmethod
    def by_operation(
        parent_extents: tuple[Index, ...], operation: Callable[[Layout, Tiler], Layout], tiler: Tiler
    ) -> Composed:
        """For `composition` or a divide.

        A tuple works on each axis apart, so a tile that hangs over one edge does not run on into the next column.
        """
        if isinstance(tiler, SwizzledLayout) and operation is composition:
            return Composed.linear(parent_extents, tiler)
        tiler = _widened(as_tiler(tiler))
        shape = _widened(parent_extents)
        if isinstance(tiler, tuple):
            layouts = tuple(operation(axis, tiler) for axis in _coordinate_layouts(shape))
            result = Composed(parent_extents, layouts, by_axis=True)
        else:
            result = Composed.linear(parent_extents, operation(Layout(math.prod(shape), 1), tiler))
        is_static = all(isinstance(leaf, int) or getattr(leaf, "is_static", False) for leaf in leaves(tiler))
        return replace(result, divided=is_static)

    @cached_property
    def sizes(self) -> tuple[Index, ...]:
        """The size of each top-level mode."""
        return tuple(mode.size for mode in _plain(self.layouts[0]))

    def rank_of(self, mode: int) -> int:
        """How many parts a mode has."""
        return _plain(self.layouts[0])[mode].rank

    def unnested(self, mode: int) -> Composed:
        """The same mapping, with the parts of one mode in its place: (a, (b, c)) becomes (a, b, c)."""

        def spliced(layout: AnyLayout) -> AnyLayout:
            modes = list(_plain(layout))
            flatter = concatenate(*modes[:mode], *modes[mode], *modes[mode + 1 :])
            return layout.swizzle @ flatter if isinstance(layout, SwizzledLayout) else flatter

        return replace(self, layouts=tuple(map(spliced, self.layouts)))

    def contiguous_modes(self, modes: Sequence[int]) -> dict[int, int]:
        """Those of `modes` that are a plain slice of one of the parent's axes, each with that axis.

        Such a mode takes steps of 1 along its axis, moves along no other, and shares the axis with none of `modes`.
        """
        if not self.by_axis or not all(isinstance(layout, Layout) for layout in self.layouts):
            return {}
        strides = {}
        for axis, layout in enumerate(self.layouts):
            for mode in modes:
                stride = coalesce(_plain(layout)[mode]).stride
                if not is_constant(stride, 0):
                    strides[mode, axis] = stride
        return {
            mode: axis
            for (mode, axis), stride in strides.items()
            if is_constant(stride, 1) and sum(mode == m or axis == a for m, a in strides) == 1
        }

    def contains(self, point: Sequence[Index]) -> Tile | bool:
        """Whether each coordinate lies within its mode."""
        inside: Tile | bool = True
        for coordinate, size in zip(point, self.sizes):
            if isinstance(size, int) or not (self.divided or is_constant(coordinate, 0)):
                inside = inside & (coordinate >= 0) & (coordinate < size)
        return inside

    def evaluate(self, point: Sequence[Index]) -> list[Index]:
        """What each layout gives for these coordinates."""
        return [_widened(layout)(*_widened(tuple(point))) for layout in self.layouts]

    def in_parent(self, point: Sequence[Index], inside: Tile | bool) -> tuple[list[Index], Tile | bool]:
        """The parent's coordinates for `point`, and `inside` narrowed to where the parent has such an element."""
        coordinates = self.evaluate(point)
        inside = inside & self.contains(point)
        if not self.by_axis:
            for extent in self.parent_extents[:-1]:
                divisor = maximum(extent, 1)
                index = coordinates.pop()
                coordinates += [index % divisor, index // divisor]
        for coordinate, extent in zip(coordinates, self.parent_extents):
            inside = inside & (coordinate >= 0) & (coordinate < extent)
        return coordinates, inside


def _widened(item: Any) -> Any:
    """A layout, a tiler or a coordinate, with each run-time integer in it widened."""
    if isinstance(item, SwizzledLayout):
        return item.swizzle @ _widened(item.layout)
    if isinstance(item, Layout):
        return item if item.is_static else Layout(_widened(item.shape), _widened(item.stride))
    return tuple(map(_widened, item)) if isinstance(item, tuple) else widened(item)


def _coordinate_layouts(shape: Sequence[Index]) -> list[Layout]:
    """For each axis, the layout that gives the coordinate along it: strides (1, 0) and (0, 1) for two axes."""
    return [Layout(shape, [int(n == axis) for n in range(len(shape))]) for axis in range(len(shape))]


def _plain(layout: AnyLayout) -> Layout:
    """A layout without its swizzle."""
    return layout.layout if isinstance(layout, SwizzledLayout) else layout
