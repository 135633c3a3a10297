"""A layout over a view's coordinates: how the coordinates of its modes become those of the view's axes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from turnout.dsl.core import Layout, SwizzledLayout, coalesce, composition, concatenate
from turnout.dsl.core.compose import as_tiler
from turnout.dsl.core.integers import is_constant
from turnout.dsl.core.tuples import leaves
from turnout.dsl.errors import LayoutError
from turnout.dsl.tracing.extents import widened
from turnout.dsl.tracing.functions import maximum
from turnout.dsl.tracing.tiles import Index

if TYPE_CHECKING:
    from turnout.dsl.tracing.views import View


@dataclass(frozen=True)
class Composed:
    parent: View
    layouts: tuple[Layout | SwizzledLayout, ...]
    """One for each of the parent's axes, to give its coordinate. Or, unless `by_axis`, one to give an index."""
    by_axis: bool
    divided: bool = False
    """By a static tiler. A mode of run-time size then counts tiles, and what lies past it lies past the parent."""

    @staticmethod
    def linear(parent: View, layout: Layout | SwizzledLayout) -> Composed:
        """The layout gives a column-major index."""
        layout, shape = _widened(layout), parent._extents
        if len(shape) == 1:
            return Composed(parent, (layout,), by_axis=True)
        if isinstance(layout, Layout) and layout.is_static and Layout(shape[:-1]).is_static:
            with contextlib.suppress(LayoutError):
                if min(leaves(layout.stride)) >= 0:
                    axes = _axes((*shape[:-1], 2))  # The last mode has no end, whatever its size.
                    return Composed(parent, tuple(composition(axis, layout) for axis in axes), by_axis=True)
        return Composed(parent, (layout,), by_axis=False)

    @staticmethod
    def by_operation(parent: View, operation: Callable[[Any, Any], Any], tiler: Any) -> Composed:
        """A tuple works on each axis apart, so a tile that hangs over one edge does not run on into the next column."""
        if isinstance(tiler, SwizzledLayout) and operation is composition:
            return Composed.linear(parent, tiler)
        tiler, shape = _widened(as_tiler(tiler)), _widened(parent._extents)
        if isinstance(tiler, tuple):
            result = Composed(parent, tuple(operation(axis, tiler) for axis in _axes(shape)), by_axis=True)
        else:
            result = Composed.linear(parent, operation(Layout(math.prod(shape), 1), tiler))
        is_static = all(isinstance(leaf, int) or getattr(leaf, "is_static", False) for leaf in leaves(tiler))
        return replace(result, divided=is_static)

    @cached_property
    def sizes(self) -> tuple[Index, ...]:
        return tuple(mode.size for mode in _plain(self.layouts[0]))

    def parts(self, mode: int) -> int:
        return _plain(self.layouts[0])[mode].rank

    def opened(self, mode: int) -> Composed:
        """With the parts of one mode in its place."""

        def spliced(layout: Layout | SwizzledLayout) -> Layout | SwizzledLayout:
            modes = list(_plain(layout))
            flatter = concatenate(*modes[:mode], *modes[mode], *modes[mode + 1 :])
            return layout.swizzle @ flatter if isinstance(layout, SwizzledLayout) else flatter

        return replace(self, layouts=tuple(map(spliced, self.layouts)))

    def straight(self, modes: Sequence[int]) -> dict[int, int]:
        """Of these modes, each that takes steps of 1 along one of the parent's axes, which no other of them moves."""
        if not self.by_axis or not all(isinstance(layout, Layout) for layout in self.layouts):
            return {}
        moves = {
            (mode, axis): stride
            for axis, layout in enumerate(self.layouts)
            for mode in modes
            if not is_constant(stride := coalesce(_plain(layout)[mode]).stride, 0)
        }
        return {
            mode: axis
            for (mode, axis), stride in moves.items()
            if is_constant(stride, 1) and sum(mode == m or axis == a for m, a in moves) == 1
        }

    def has(self, at: Sequence[Index]) -> Any:
        """Whether each mode has this coordinate."""
        inside: Any = True
        for coordinate, size in zip(at, self.sizes):
            if isinstance(size, int) or not (self.divided or is_constant(coordinate, 0)):
                inside = inside & (coordinate >= 0) & (coordinate < size)
        return inside

    def point(self, at: Sequence[Index]) -> list[Any]:
        return [_widened(layout)(*_widened(tuple(at))) for layout in self.layouts]

    def bounded_point(self, at: Sequence[Index], inside: Any) -> tuple[list[Index], Any]:
        """The parent's coordinates, and whether there is such an element."""
        point, inside = self.point(at), inside & self.has(at)
        for extent in () if self.by_axis else self.parent._extents[:-1]:
            divisor = maximum(extent, 1)
            point[-1:] = point[-1] % divisor, point[-1] // divisor
        for coordinate, extent in zip(point, self.parent._extents):
            inside = inside & (coordinate >= 0) & (coordinate < extent)
        return point, inside


def _widened(item: Any) -> Any:
    """A layout, a tiler or a coordinate whose run-time integers are exact."""
    if isinstance(item, SwizzledLayout):
        return item.swizzle @ _widened(item.layout)
    if isinstance(item, Layout):
        return item if item.is_static else Layout(_widened(item.shape), _widened(item.stride))
    return tuple(map(_widened, item)) if isinstance(item, tuple) else widened(item)


def _axes(shape: Sequence[Index]) -> list[Layout]:
    """For each axis, the layout that gives the coordinate along it."""
    return [Layout(shape, [int(n == axis) for n in range(len(shape))]) for axis in range(len(shape))]


def _plain(layout: Layout | SwizzledLayout) -> Layout:
    return layout.layout if isinstance(layout, SwizzledLayout) else layout
