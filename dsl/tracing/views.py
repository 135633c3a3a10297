"""Views of tensor arguments.

A view is a box in some space of coordinates. That space is a tensor, or a layout composed with another view:

    tensor <- box (index, slice, tiled, permute) <- layout (compose) <- box <- ...

A box straight on a tensor is what TMA and 16-byte accesses can move. Tiles of indices gather along some of its axes,
and leave the rest as wide as they were. An access to a composed view becomes one to its parent, in which each axis that
walks straight along one of the parent's stays a box, and the others are gathered.
"""

from __future__ import annotations

import itertools
import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

from turnout.dsl.core import Layout, SwizzledLayout
from turnout.dsl.dtypes import DType, boolean, i32, i64
from turnout.dsl.ir.expressions import Expr, Shape, rearrange
from turnout.dsl.ir.statements import Box, Tensor, Window
from turnout.dsl.tracing.builder import error
from turnout.dsl.tracing.composed import Composed
from turnout.dsl.tracing.extents import index_of, narrowed, static_shape, widened
from turnout.dsl.tracing.functions import cdiv, full, indices, maximum, minimum, where
from turnout.dsl.tracing.operands import common_shape, fitted, operand, scalar, with_rank
from turnout.dsl.tracing.tiles import Index, Tile, tile_of


class Axis(NamedTuple):
    dimension: int | None  # None if tiles of indices run along it
    extent: Index
    whole: bool = True  # It spans its dimension, so the space's own edge is the axis's edge.
    of_indices: int | None = None  # which of those tiles' axes it is


@dataclass(frozen=True, eq=False, repr=False)
class View:
    """Some elements of a tensor argument. Indices never wrap: what is out of range is past the edge."""

    _tensor: Tensor
    _role: str
    _origin: tuple[Index, ...]
    _axes: tuple[Axis, ...]
    _windows: tuple[tuple[int, Index, Index], ...] = ()
    _composed: Composed | None = None

    @staticmethod
    def _of(tensor: Tensor, role: str) -> View:
        axes = tuple(Axis(n, index_of(extent)) for n, extent in enumerate(tensor.extents))
        return View(tensor, role, (0,) * len(axes), axes)

    @property
    def shape(self) -> tuple[Index, ...]:
        return tuple(map(narrowed, self._extents))

    @property
    def _extents(self) -> tuple[Any, ...]:
        """Exact, as a view's coordinates are."""
        return tuple(axis.extent for axis in self._axes)

    @property
    def dtype(self) -> DType:
        return self._tensor.dtype

    def __repr__(self) -> str:
        sizes = ", ".join(str(n) if isinstance(n, int) else n.value.name or "?" for n in self._extents)
        return f"a ({sizes}) view of {self._tensor.name}"

    def __bool__(self) -> bool:
        raise error(f"{self!r} is neither true nor false; tn.given says at run time whether a tensor was left out")

    def __eq__(self, other: object) -> bool:
        """Python would call a view unequal to every number, whatever it holds."""
        if isinstance(other, numbers.Number | Tile):
            raise error(f"{self!r} cannot be compared with {other!r}; read it with tn.load")
        return self is other

    __hash__ = object.__hash__

    def __iter__(self) -> Any:
        raise error(f"Python cannot iterate over {self!r}; index it in a tn.loop")

    def __getitem__(self, key: object) -> View:
        """Indexes and slices by scalars. Tiles of indices broadcast together, and their axes replace the first's.

        A tuple indexes a nested mode of a layout, with None for a part that stays an axis.
        """
        items = key if isinstance(key, tuple) else (key,)
        if len(items) > len(self._axes):
            raise error(f"{self!r} has {len(self._axes)} axes, but got {len(items)} indices")
        if (nested := next((n for n, item in enumerate(items) if isinstance(item, tuple)), None)) is not None:
            inner = (slice(None) if item is None else item for item in items[nested])
            return self._opened(nested, len(items[nested]))[*items[:nested], *inner, *items[nested + 1 :]]
        gathered = {n: operand(item) for n, item in enumerate(items) if isinstance(item, Tile) and item.shape}
        shape = self._gathered_shape(list(gathered.values()))
        view = self
        for n, item in reversed(list(enumerate(items))):
            if n in gathered:
                view = view._moved(n, tile_of(with_rank(gathered[n], len(shape))), None)
                if n == min(gathered):
                    new = (Axis(None, size, False, axis) for axis, size in enumerate(shape))
                    view = replace(view, _axes=(*view._axes[:n], *new, *view._axes[n:]))
            elif not isinstance(item, slice):
                view = view._moved(n, _position(item), None)
            elif item.step is not None:
                raise error("a slice takes no step; use view.compose(layout) for a strided view")
            elif item.start is not None or item.stop is not None:
                extent = self._axes[n].extent
                start = 0 if item.start is None else _position(item.start)
                stop = extent if item.stop is None else minimum(_position(item.stop), extent)
                view = view._moved(n, start, widened(maximum(stop, start)) - widened(start))
        return view

    @property
    def _is_gathered(self) -> bool:
        return any(axis.dimension is None for axis in self._axes)

    def _gathered_shape(self, tiles: list[Expr]) -> Shape:
        if tiles and self._is_gathered:
            raise error(f"{self!r} is already indexed by tiles; give them all in one index")
        for tile in tiles:
            if tile.dtype not in (i32, i64):
                raise error(f"a tile that indexes a view must hold i32, not {tile.dtype}")
        shape = common_shape(*tiles)
        if shape is None:
            raise error(
                f"indices of shapes {' and '.join(str(tile.shape) for tile in tiles)} do not broadcast together"
            )
        return shape

    def tiled(self, *sizes: Index) -> Tiling:
        """Divides the leading axes into tiles. The last tile of each may hang over the edge."""
        if not 0 < len(sizes) <= len(self._axes):
            raise error(f"{self!r} has {len(self._axes)} axes, but got {len(sizes)} tile sizes")
        return Tiling(self, static_shape(sizes, "tile sizes"))

    def permute(self, *axes: int) -> View:
        if sorted(axes) != list(range(len(self._axes))):
            raise error(f"{axes} is not an order of the {len(self._axes)} axes of {self!r}")
        return replace(self, _axes=tuple(self._axes[axis] for axis in axes))

    def compose(self, layout: Layout | SwizzledLayout) -> View:
        """Looks through a layout: element `c` is this view's element number `layout(c)`, counted column-major."""
        if not isinstance(layout, Layout | SwizzledLayout):
            raise error(f"compose takes a tn.Layout, not {layout!r}")
        return self._through(Composed.linear(self._composable(), layout))

    def _composable(self) -> View:
        if not self._axes:
            raise error(f"{self!r} has no axis to compose with")
        if self._is_gathered:
            raise error(f"{self!r} is indexed by tiles; compose first, and index the result")
        return self

    def _through(self, composed: Composed) -> View:
        axes = tuple(itertools.starmap(Axis, enumerate(composed.sizes)))
        return View(self._tensor, self._role, (0,) * len(axes), axes, (), composed)

    def _opened(self, n: int, parts: int) -> View:
        """The same elements, with an axis for each part of the nested mode that is axis `n`."""
        axis, composed = self._axes[n], self._composed
        if not (composed and axis.whole and axis.dimension is not None and composed.parts(axis.dimension) == parts):
            raise error(
                f"axis {n} of {self!r} is not a whole mode of a layout with {parts} parts, so it takes no tuple"
            )
        mode, opened = axis.dimension, composed.opened(axis.dimension)

        def moved(number: Any) -> Any:
            return number + parts - 1 if number is not None and number > mode else number

        axes = [other._replace(dimension=moved(other.dimension)) for other in self._axes]
        axes[n : n + 1] = (Axis(part, opened.sizes[part]) for part in range(mode, mode + parts))
        origin = (*self._origin[:mode], *[0] * parts, *self._origin[mode + 1 :])
        windows = tuple((moved(number), *ends) for number, *ends in self._windows)
        return View(self._tensor, self._role, origin, tuple(axes), windows, opened)  # type: ignore[arg-type]

    def _moved(self, n: int, offset: Index, extent: Index | None) -> View:
        """Starts axis `n` at `offset`, with a new extent or none at all. The old extent still bounds it."""
        axis = self._axes[n]
        if axis.dimension is None:
            if isinstance(offset, int) and isinstance(extent, int) and (offset, extent) == (0, axis.extent):
                return self
            raise error(f"axis {n} of {self!r} comes from tiles of indices, so it cannot be cut; change those tiles")
        origin, start = list(self._origin), self._origin[axis.dimension]
        windows = self._windows
        if axis.whole:
            origin[axis.dimension] = offset
        else:
            origin[axis.dimension] = widened(start) + widened(offset)
            windows += ((axis.dimension, start, widened(start) + widened(axis.extent)),)
        kept = () if extent is None else (Axis(axis.dimension, extent, whole=False),)
        axes = (*self._axes[:n], *kept, *self._axes[n + 1 :])
        return replace(self, _origin=tuple(origin), _axes=axes, _windows=windows)

    def _access(self, verb: str) -> Box:
        if not all(isinstance(size, int) and size > 0 for size in self._extents):
            raise error(
                f"tn.{verb} needs a view whose sizes are static and positive, not {self!r}; "
                "take one tile of it with .tiled(...)[...]"
            )
        shape: Shape = self._extents
        if self._composed:
            return self._in_parent(self._composed, verb) or self._gather(indices(shape), True, shape)
        windows = tuple(Window(n, operand(start), operand(stop)) for n, start, stop in self._windows)
        dimensions = tuple(axis.dimension for axis in self._axes)
        return Box(self._tensor, tuple(map(operand, self._corner())), dimensions, shape, windows)

    def _in_parent(self, composed: Composed, verb: str) -> Box | None:
        """The access as one to the parent, if some of its axes stay boxes there."""
        modes = [axis.dimension for axis in self._axes if axis.dimension is not None]
        straight = composed.straight(modes)  # mode -> the parent's axis
        crooked = [n for n, mode in enumerate(modes) if mode not in straight]
        others = [p for p in range(len(composed.parent._axes)) if p not in straight.values()]
        if self._is_gathered or not straight or (crooked and not others):
            return None
        at = [0 if mode in straight else widened(start) for mode, start in enumerate(self._origin)]
        for n, index in zip(crooked, indices([self.shape[n] for n in crooked])):
            at[modes[n]] += widened(index)
        inside = composed.has(at) & _within(at, [window for window in self._windows if window[0] not in straight])
        view, point = composed.parent, composed.point(at)
        for mode, p in straight.items():
            view, start = view._moved(p, point[p], composed.sizes[mode]), 0
            for first, last in (ends for number, *ends in self._windows if number == mode):
                first = widened(first)
                view, start = view._moved(p, first - start, widened(last) - first), first  # type: ignore[assignment]
            view = view._moved(p, widened(self._origin[mode]) - start, self.shape[modes.index(mode)])
        if crooked:
            gathered = full([self.shape[n] for n in crooked], widened(point[others[0]]), i64)
            point[others[0]], inside = where(inside, gathered, -1), True
        view = view[tuple(point[p] if p in others else slice(None) for p in range(len(point)))]
        places = [(straight.get(mode, others and others[0]), n) for n, mode in enumerate(modes)]
        box = view.permute(*map(sorted(places).index, places))._access(verb)
        return box.but(inside=box.inside & operand(inside))

    def _corner(self) -> list[Index]:
        """The origin, with its tiles of indices laid along the view's axes."""
        axes = tuple(axis.of_indices for axis in self._axes)
        return [tile_of(rearrange(at.value, axes)) if isinstance(at, Tile) else at for at in self._origin]

    def _gather(self, point: Sequence[Index], inside: Tile | bool, shape: Shape) -> Box:
        """Follows the coordinates of some of this view's elements down to the tensor."""
        at = self._corner()
        for axis, coordinate in zip(self._axes, point):
            if axis.dimension is not None:
                at[axis.dimension] = widened(at[axis.dimension]) + widened(coordinate)
        inside = inside & _within(at, self._windows)
        if composed := self._composed:
            return composed.parent._gather(*composed.bounded_point(at, inside), shape)
        mask = fitted(inside, boolean, shape, "the mask")
        return Box(self._tensor, tuple(map(operand, at)), (None,) * len(shape), shape, inside=mask)


def _within(at: Sequence[Index], windows: Sequence[tuple[int, Index, Index]]) -> Any:
    return reduce(operator.and_, ((at[n] >= start) & (at[n] < stop) for n, start, stop in windows), True)


class In(View):
    """In a signature: a tensor that the kernel only reads."""


class Out(View):
    """In a signature: a tensor that the kernel only writes."""


class InOut(View):
    """In a signature: a tensor that the kernel reads and writes."""


class Tiling:
    """A view divided into tiles. `shape` counts them, and indexing gives one."""

    def __init__(self, view: View, sizes: Shape) -> None:
        self._view, self._sizes = view, sizes
        self.shape: tuple[Index, ...] = tuple(cdiv(extent, size) for extent, size in zip(view._extents, sizes))

    def __iter__(self) -> Any:
        raise error("Python cannot iterate over tiles; index them in a tn.tiles or tn.loop")

    def __getitem__(self, key: Index | tuple[Index, ...]) -> View:
        items = key if isinstance(key, tuple) else (key,)
        if len(items) != len(self._sizes):
            raise error(f"tiles of size {self._sizes} take {len(self._sizes)} indices, not {len(items)}")
        view = self._view
        for n, (item, size) in enumerate(zip(items, self._sizes)):
            view = view._moved(n, widened(_position(item)) * size, size)
        return view


def _position(item: object) -> Index:
    if isinstance(item, Tile) and item.dtype is i64:  # A composed view's own coordinate.
        return item
    position = index_of(scalar(item, i32, "an index of a view"))
    if isinstance(position, int) and position < 0:
        raise error(f"index {position} does not count from the end, as indices never wrap; subtract from the extent")
    return position
