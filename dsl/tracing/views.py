"""Views of tensor arguments, and the loads and stores that go through them.

A view is a box in some space of coordinates. That space is a tensor, or a layout composed with another view:

    tensor <- box (index, slice, tiled, permute) <- layout (compose) <- box <- ...

A box straight on a tensor is what TMA and 16-byte accesses can move. Tiles of indices gather along some of its axes,
and leave the rest as wide as they were. A composed view gathers along all.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

from turnout.dsl.core import Layout, SwizzledLayout
from turnout.dsl.dtypes import DType, boolean, i32
from turnout.dsl.ir.expressions import Expr, Shape, Value, rearrange
from turnout.dsl.ir.statements import Box, Load, Store, Tensor, Window
from turnout.dsl.tracing.builder import builder, error
from turnout.dsl.tracing.functions import cdiv, indices, maximum, minimum, static_shape
from turnout.dsl.tracing.tiles import Index, Tile, common_shape, fitted, index_of, operand, ranked, scalar, tile_of


class Axis(NamedTuple):
    dimension: int | None  # None if tiles of indices run along it
    extent: Index
    whole: bool = True  # It spans its dimension, so the space's own edge is the axis's edge.
    of_indices: int | None = None  # which of those tiles' axes it is


class Composed(NamedTuple):
    parent: View
    layout: Layout | SwizzledLayout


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
    def shape(self) -> tuple[Any, ...]:
        return tuple(axis.extent for axis in self._axes)

    @property
    def dtype(self) -> DType:
        return self._tensor.dtype

    def __repr__(self) -> str:
        sizes = ", ".join(str(n) if isinstance(n, int) else n.value.name or "?" for n in self.shape)
        return f"a ({sizes}) view of {self._tensor.name}"

    def __bool__(self) -> bool:
        raise error(f"{self!r} is neither true nor false; tn.given says at run time whether a tensor was left out")

    def __iter__(self) -> Any:
        raise error(f"Python cannot iterate over {self!r}; index it in a tn.loop")

    def __getitem__(self, key: Any) -> View:
        """Indexes and slices by scalars. Tiles of indices broadcast together, and their axes replace the first's."""
        items = key if isinstance(key, tuple) else (key,)
        if len(items) > len(self._axes):
            raise error(f"{self!r} has {len(self._axes)} axes, but got {len(items)} indices")
        gathered = {n: operand(item) for n, item in enumerate(items) if isinstance(item, Tile) and item.shape}
        shape = self._gathered_shape(list(gathered.values()))
        view = self
        for n, item in reversed(list(enumerate(items))):
            if n in gathered:
                view = view._moved(n, tile_of(ranked(gathered[n], len(shape))), None)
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
                view = view._moved(n, start, maximum(stop - start, 0))
        return view

    @property
    def _is_gathered(self) -> bool:
        return any(axis.dimension is None for axis in self._axes)

    def _gathered_shape(self, tiles: list[Expr]) -> Shape:
        if tiles and self._is_gathered:
            raise error(f"{self!r} is already indexed by tiles; give them all in one index")
        for tile in tiles:
            if tile.dtype is not i32:
                raise error(f"a tile that indexes a view must hold i32, not {tile.dtype}")
        shape = common_shape(*tiles)
        if shape is None:
            raise error(
                f"indices of shapes {' and '.join(str(tile.shape) for tile in tiles)} do not broadcast together"
            )
        return shape

    def tiled(self, *sizes: int) -> Tiling:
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
        if not self._axes:
            raise error(f"{self!r} has no axis to compose with")
        if self._is_gathered:
            raise error(f"{self!r} is indexed by tiles; compose first, and index the result")
        plain = layout if isinstance(layout, Layout) else layout.layout
        axes = tuple(Axis(n, plain[n].size) for n in range(plain.rank))
        return View(self._tensor, self._role, (0,) * len(axes), axes, (), Composed(self, layout))

    def _moved(self, n: int, offset: Index, extent: Index | None) -> View:
        """Starts axis `n` at `offset`, with a new extent or none at all. The old extent still bounds it."""
        axis = self._axes[n]
        if axis.dimension is None:
            if isinstance(offset, int) and isinstance(extent, int) and (offset, extent) == (0, axis.extent):
                return self
            raise error(f"axis {n} of {self!r} comes from tiles of indices, so it cannot be cut; change those tiles")
        origin, start = list(self._origin), self._origin[axis.dimension]
        origin[axis.dimension] = offset if axis.whole else start + offset
        window = () if axis.whole else ((axis.dimension, start, start + axis.extent),)
        kept = () if extent is None else (Axis(axis.dimension, extent, whole=False),)
        axes = (*self._axes[:n], *kept, *self._axes[n + 1 :])
        return replace(self, _origin=tuple(origin), _axes=axes, _windows=self._windows + window)

    def _access(self, verb: str) -> Box:
        if not all(isinstance(size, int) and size > 0 for size in self.shape):
            raise error(
                f"tn.{verb} needs a view whose sizes are static and positive, not {self!r}; "
                "take one tile of it with .tiled(...)[...]"
            )
        if self._composed:
            return self._gather(indices(self.shape), True, self.shape)
        windows = tuple(Window(n, operand(start), operand(stop)) for n, start, stop in self._windows)
        dimensions = tuple(axis.dimension for axis in self._axes)
        return Box(self._tensor, tuple(map(operand, self._corner())), dimensions, self.shape, windows)

    def _corner(self) -> list[Index]:
        """The origin, with its tiles of indices laid along the view's axes."""
        axes = tuple(axis.of_indices for axis in self._axes)
        return [tile_of(rearrange(at.value, axes)) if isinstance(at, Tile) else at for at in self._origin]

    def _gather(self, point: Sequence[Index], inside: Tile | bool, shape: Shape) -> Box:
        """Follows the coordinates of some of this view's elements down to the tensor."""
        at = self._corner()
        for axis, coordinate in zip(self._axes, point):
            if axis.dimension is not None:
                at[axis.dimension] = at[axis.dimension] + coordinate
        for n, start, stop in self._windows:
            inside = inside & (at[n] >= start) & (at[n] < stop)
        if not self._composed:
            mask = fitted(inside, boolean, shape, "the mask")
            return Box(self._tensor, tuple(map(operand, at)), (None,) * len(shape), shape, inside=mask)
        parent, layout = self._composed
        for coordinate, axis in zip(at, parent.compose(layout)._axes):
            inside = inside & (coordinate >= 0) & (coordinate < axis.extent)
        number = layout(*at)
        point = []
        for extent in parent.shape[:-1]:
            divisor = maximum(extent, 1)
            point.append(number % divisor)
            number, inside = number // divisor, inside & (extent > 0)
        return parent._gather([*point, number], inside & (number >= 0) & (number < parent.shape[-1]), shape)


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
        self.shape: tuple[Any, ...] = tuple(cdiv(extent, size) for extent, size in zip(view.shape, sizes))

    def __iter__(self) -> Any:
        raise error("Python cannot iterate over tiles; index them in a tn.tiles or tn.loop")

    def __getitem__(self, key: Index | tuple[Index, ...]) -> View:
        items = key if isinstance(key, tuple) else (key,)
        if len(items) != len(self._sizes):
            raise error(f"tiles of size {self._sizes} take {len(self._sizes)} indices, not {len(items)}")
        view = self._view
        for n, (item, size) in enumerate(zip(items, self._sizes)):
            view = view._moved(n, _position(item) * size, size)
        return view


def _position(item: object) -> Index:
    position = index_of(scalar(item, i32, "an index of a view"))
    if isinstance(position, int) and position < 0:
        raise error(f"index {position} does not count from the end, as indices never wrap; subtract from the extent")
    return position


def _checked(view: object, verb: str, refused: str) -> View:
    if not isinstance(view, View):
        hint = "; index it to take one tile" * isinstance(view, Tiling)
        raise error(f"tn.{verb} takes a view of a tensor argument, not {type(view).__name__}{hint}")
    if view._role == refused:
        raise error(f"tn.{verb} cannot use {view._tensor.name}, which is declared tn.{refused}; declare it tn.InOut")
    return view


def given(view: View) -> Any:
    """Whether the tensor behind a view has any element. One that the caller left out has none."""
    if not isinstance(view, View):
        raise error(f"tn.given takes a tensor argument, or a view of one, not {view!r}")
    return reduce(operator.and_, (index_of(extent) > 0 for extent in view._tensor.extents), True)


def load(view: View, name: str | None = None, *, fill: Tile | float | None = None) -> Tile:
    """Reads a view into a tile, with zeros past any edge, or the scalar `fill`.

    Schedules know the load by `name`, or by its argument's.
    """
    access = _checked(view, "load", "Out")._access("load")
    if not isinstance(name, str | None):
        raise error(f"tn.load's second argument is a name for schedules, not {name!r}; a fill goes in as fill=...")
    outside = None if fill is None else fitted(fill, view.dtype, (), f"the fill for {access.tensor.name}")
    result = Value("", view.dtype, access.shape)
    builder().emit(Load(result, access, name or access.tensor.name, outside))
    return Tile(result)


def store(view: View, tile: Tile | float) -> None:
    """Writes a tile, broadcast to the view's shape. What lies past an edge is dropped."""
    access = _checked(view, "store", "In")._access("store")
    value: Expr = fitted(tile, view.dtype, access.shape, f"the view of {access.tensor.name}")
    builder().emit(Store(access, tile_of(value, access.shape).value))
