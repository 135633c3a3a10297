"""Views of tensor arguments.

A view is a box in some space of coordinates. That space is a tensor, or a layout composed with another view, which is
then called its parent:

    tensor <- box (index, slice, tiled, permute) <- layout (compose) <- box <- ...

The space has *dimensions*, and the view has *axes*, each of which walks along one dimension from the box's origin.
Making a view only does arithmetic on coordinates. `boxes.py` turns one into what a load or a store of the IR takes.
"""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

from turnout.dsl.core import AnyLayout
from turnout.dsl.dtypes import DType, boolean, i32, i64
from turnout.dsl.ir.expressions import Expr, Shape
from turnout.dsl.ir.statements import Tensor
from turnout.dsl.tracing.builder import builder, error
from turnout.dsl.tracing.composed import Composed
from turnout.dsl.tracing.extents import CutSize, count_of_tiles, index_of, narrowed, static_shape, widened
from turnout.dsl.tracing.functions import clamp, maximum, minimum
from turnout.dsl.tracing.operands import as_index, common_shape, operand, scalar, with_rank
from turnout.dsl.tracing.tiles import Index, Tile, tile_of

FAR = 2**32
"""An index this far from zero is past every edge, and a tile's size times it still fits an i64."""


class Axis(NamedTuple):
    """One axis of a view."""

    dimension: int | None
    """The dimension that it walks along, or None if it is an axis of the tiles of indices in a gather."""
    extent: Index
    whole: bool = True
    """Whether it spans its dimension. The space's own edge is then the axis's edge, and it needs no `Bound`."""
    index_axis: int | None = None
    """In a gather, which axis of the tiles of indices it is."""
    span: int | None = None
    """For a slice whose ends are a static distance apart: that distance, before it is cut to the axis."""


class Bound(NamedTuple):
    """The edges that a slice left behind. After `v[2:5][i]`, nothing outside 2 to 5 is read, whatever `i` is."""

    dimension: int
    start: Index
    stop: Index


@dataclass(frozen=True, eq=False, repr=False)
class View:
    """Some elements of a tensor argument, which `tn.load` reads and `tn.store` writes. Making one moves no data.

        x[b, first:last]          an index and a slice, by static or run-time integers
        x[k * 64 : k * 64 + 64]   a slice of a static size, which can be loaded and stored as it is
        x[rows]                   a gather or a scatter, by a tile of indices
        x.tiled(64, 32)[i, j]     one tile

    Indices never wrap, and a negative one does not count from the end. What is out of range is *past the edge*: a
    load gives zero there, and a store is dropped.
    """

    _tensor: Tensor
    _role: str
    _origin: tuple[Index, ...]
    _axes: tuple[Axis, ...]
    _bounds: tuple[Bound, ...] = ()
    _composed: Composed | None = None
    _parent: View | None = None

    @staticmethod
    def _of(tensor: Tensor, role: str) -> View:
        """The whole of a tensor. `role` is "In", "Out" or "InOut"."""
        axes = tuple(Axis(n, index_of(extent)) for n, extent in enumerate(tensor.extents))
        return View(tensor, role, (0,) * len(axes), axes)

    @property
    def shape(self) -> tuple[Index, ...]:
        """The size of each axis: a Python integer where it is static, and otherwise a scalar of i32."""
        sizes = [(narrowed(axis.extent), axis.span) for axis in self._axes]
        return tuple(CutSize(size, span) if span and isinstance(size, Tile) else size for size, span in sizes)

    @property
    def dtype(self) -> DType:
        return boolean if self._tensor.holds_booleans else self._tensor.dtype

    def __getitem__(self, key: object) -> View:
        """Indexes and slices by scalars. Tiles of indices broadcast together, and their axes replace the first's.

        A tuple indexes a nested mode of a layout, with None for a part that stays an axis.
        """
        items = key if isinstance(key, tuple) else (key,)
        if any(item is Ellipsis for item in items):
            raise error("a view takes no `...`; write `:` for each whole axis, or leave out those at the end")
        if any(item is None for item in items):
            raise error("a view takes no None; load it, and add the axis to the tile, as in tn.load(view)[:, None]")
        if len(items) > len(self._axes):
            raise error(f"{self!r} has {len(self._axes)} axes, but got {len(items)} indices")
        for n, item in enumerate(items):
            if isinstance(item, tuple):
                parts = [slice(None) if part is None else part for part in item]
                return self._unnested(n, len(parts))[*items[:n], *parts, *items[n + 1 :]]

        tiles = {n: item for n, item in enumerate(items) if isinstance(item, Tile) and item.shape}
        index_tiles = {n: as_index(tile.read()) for n, tile in tiles.items()}
        index_shape = self._gathered_shape(list(index_tiles.values()))
        view = self
        for n, item in reversed(list(enumerate(items))):  # From the last, so that dropping an axis renumbers none.
            if n in index_tiles:
                view = view._offset(n, tile_of(with_rank(index_tiles[n], len(index_shape))), None)
                if n == min(index_tiles):
                    new_axes = (Axis(None, size, whole=False, index_axis=axis) for axis, size in enumerate(index_shape))
                    view = replace(view, _axes=(*view._axes[:n], *new_axes, *view._axes[n:]))
            elif isinstance(item, slice):
                view = view._sliced(n, item)
            else:
                view = view._offset(n, _position(item), None)
        return view

    def tiled(self, *sizes: Index) -> Tiling:
        """Divides the leading axes into tiles of static sizes. The last tile of each may hang over the edge.

        For `x` of shape (100, 64), `x.tiled(32, 64).shape` is (4, 1), and `x.tiled(32, 64)[3, 0]` is rows 96 to 127.
        """
        if not 0 < len(sizes) <= len(self._axes):
            raise error(f"{self!r} has {len(self._axes)} axes, but got {len(sizes)} tile sizes")
        return Tiling(self, static_shape(sizes, "tile sizes"))

    def permute(self, *axes: int) -> View:
        """The same elements with the axes in another order, as `torch.permute` gives."""
        if sorted(axes) != list(range(len(self._axes))):
            raise error(f"{axes} is not an order of the {len(self._axes)} axes of {self!r}")
        return replace(self, _axes=tuple(self._axes[axis] for axis in axes))

    def compose(self, layout: AnyLayout) -> View:
        """Looks through a layout: element `c` is this view's element number `layout(c)`, counted column-major."""
        if not isinstance(layout, AnyLayout):
            raise error(f"compose takes a tn.Layout, not {layout!r}")
        self._check_composable()
        return self._through(Composed.linear(self._extents, layout))

    def __repr__(self) -> str:
        extents = self._with_static_spans()._extents  # So `x[0:4]` has the size that its author gave it.
        sizes = ", ".join(str(n) if isinstance(n, int) else n.value.name or "?" for n in extents)
        return f"a ({sizes}) view of {self._tensor.name}"

    def __bool__(self) -> bool:
        raise error(f"{self!r} is neither true nor false; tn.given says at run time whether a tensor was left out")

    def __eq__(self, other: object) -> bool:
        """Python would call a view unequal to every number, whatever it holds."""
        if isinstance(other, numbers.Number | Tile):
            raise error(f"{self!r} cannot be compared with {other!r}; read it with tn.load")
        return self is other

    __hash__ = object.__hash__

    def __add__(self, other: object) -> NoReturn:
        raise error(f"{self!r} is no pointer; index it, as in x[offsets] or x.tiled(64)[i], and read it with tn.load")

    def __iter__(self) -> NoReturn:
        raise error(f"Python cannot iterate over {self!r}; index it in a tn.loop")

    # The rest is for the tracer's own modules. The underscores keep it out of what users see.

    @property
    def _extents(self) -> tuple[Index, ...]:
        """The shape, with its run-time sizes as wide as a view's coordinates."""
        return tuple(axis.extent for axis in self._axes)

    @property
    def _is_whole_tensor(self) -> bool:
        walks = [axis.dimension for axis in self._axes if axis.whole]
        return self._parent is None and walks == list(range(len(self._origin)))

    @property
    def _is_gathered(self) -> bool:
        return any(axis.dimension is None for axis in self._axes)

    def _gathered_shape(self, index_tiles: Sequence[Expr]) -> Shape:
        """The shape that the tiles of indices in one subscript broadcast to."""
        if index_tiles and self._is_gathered:
            raise error(f"{self!r} is already indexed by tiles; give them all in one index")
        shape = common_shape(*index_tiles)
        if shape is None:
            shapes = " and ".join(str(tile.shape) for tile in index_tiles)
            raise error(f"indices of shapes {shapes} do not broadcast together")
        return shape

    def _sliced(self, n: int, item: slice) -> View:
        """With a slice of axis `n`. As in Python, its end is cut to the axis, and it is empty if it runs backward."""
        if item.step is not None:
            raise error("a slice takes no step; use view.compose(layout) for a strided view")
        if item.start is None and item.stop is None:
            return self
        extent = self._axes[n].extent
        start = 0 if item.start is None else _near(_position(item.start))
        stop = extent if item.stop is None else minimum(_position(item.stop), extent)
        view = self._offset(n, start, widened(maximum(stop, start)) - widened(start))
        if item.stop is None or isinstance(view._axes[n].extent, int):
            return view
        span = builder().arithmetic.distance(operand(0 if item.start is None else item.start), operand(item.stop))
        return replace(view, _axes=(*view._axes[:n], view._axes[n]._replace(span=span), *view._axes[n + 1 :]))

    def _with_static_spans(self) -> View:
        """For an access: what such a slice has past the end of its axis is past the edge, as a last tile's is."""
        axes = (axis._replace(extent=axis.span) if axis.span and axis.span > 0 else axis for axis in self._axes)
        return replace(self, _axes=tuple(axes))

    def _offset(self, n: int, offset: Index, extent: Index | None) -> View:
        """Starts axis `n` at `offset`, with a new extent, or drops the axis for None. The old edges still hold."""
        axis = self._axes[n]
        if axis.dimension is None:
            if isinstance(offset, int) and isinstance(extent, int) and (offset, extent) == (0, axis.extent):
                return self
            raise error(f"axis {n} of {self!r} comes from tiles of indices, so it cannot be cut; change those tiles")
        origin, bounds = list(self._origin), self._bounds
        if axis.whole:
            origin[axis.dimension] = offset
        else:
            start = origin[axis.dimension]
            origin[axis.dimension] = widened(start) + widened(offset)
            bounds += (Bound(axis.dimension, start, widened(start) + widened(axis.extent)),)
        kept = () if extent is None else (Axis(axis.dimension, extent, whole=False),)
        axes = (*self._axes[:n], *kept, *self._axes[n + 1 :])
        return replace(self, _origin=tuple(origin), _axes=axes, _bounds=bounds)

    def _check_composable(self) -> None:
        if not self._axes:
            raise error(f"{self!r} has no axis to compose with")
        if self._is_gathered:
            raise error(f"{self!r} is indexed by tiles; compose first, and index the result")

    def _through(self, composed: Composed) -> View:
        """A view whose parent is this one, with an axis for each top-level mode of the layout."""
        axes = tuple(Axis(mode, size) for mode, size in enumerate(composed.sizes))
        return View(self._tensor, self._role, (0,) * len(axes), axes, _composed=composed, _parent=self)

    def _unnested(self, n: int, parts: int) -> View:
        """The same elements, with an axis for each part of the nested mode that is axis `n`."""
        mode, composed = self._axes[n].dimension, self._composed
        if not (composed and self._axes[n].whole and mode is not None and composed.rank_of(mode) == parts):
            raise error(
                f"axis {n} of {self!r} is not a whole mode of a layout with {parts} parts, so it takes no tuple"
            )
        unnested = composed.unnested(mode)

        def renumbered(dimension: int) -> int:
            return dimension + parts - 1 if dimension > mode else dimension

        axes = [
            axis if axis.dimension is None else axis._replace(dimension=renumbered(axis.dimension))
            for axis in self._axes
        ]
        axes[n : n + 1] = (Axis(part, unnested.sizes[part]) for part in range(mode, mode + parts))
        origin = self._origin[:mode] + (0,) * parts + self._origin[mode + 1 :]
        bounds = tuple(bound._replace(dimension=renumbered(bound.dimension)) for bound in self._bounds)
        return replace(self, _origin=origin, _axes=tuple(axes), _bounds=bounds, _composed=unnested)


class In(View):
    """In a signature, a tensor that the kernel only reads: `x: Annotated[tn.In, tn.f16, "rows", 64]`."""


class Out(View):
    """In a signature, a tensor that the kernel only writes: `y: Annotated[tn.Out, tn.f16, "rows", 64]`."""


class InOut(View):
    """In a signature, a tensor that the kernel reads and writes: `state: Annotated[tn.InOut, tn.f32, "rows", 64]`."""


class Tiling:
    """A view divided into tiles, as `View.tiled` gives. `shape` counts them along each axis, and `[i, j]` is one."""

    def __init__(self, view: View, sizes: Shape) -> None:
        self._view, self._sizes = view, sizes
        self.shape: tuple[Index, ...] = tuple(
            count_of_tiles(extent, size) for extent, size in zip(view._extents, sizes)
        )

    def __iter__(self) -> NoReturn:
        raise error("Python cannot iterate over tiles; index them in a tn.tiles or tn.loop")

    def __getitem__(self, key: Index | tuple[Index, ...]) -> View:
        items = key if isinstance(key, tuple) else (key,)
        if len(items) != len(self._sizes):
            raise error(f"tiles of size {self._sizes} take {len(self._sizes)} indices, not {len(items)}")
        view = self._view
        for n, (item, size) in enumerate(zip(items, self._sizes)):
            view = view._offset(n, widened(_near(_position(item))) * size, size)
        return view


def _position(item: object) -> Index:
    """One scalar index of a view."""
    if isinstance(item, Tile) and item.dtype.kind == "int" and not item.shape:
        return Tile(as_index(item.read()))
    position = index_of(scalar(item, i32, "an index of a view"))
    if isinstance(position, int) and position < 0:
        raise error(f"index {position} does not count from the end, as indices never wrap; subtract from the extent")
    return position


def _near(index: Index) -> Index:
    """An index that is as far past the edge, but on which a view's arithmetic cannot wrap."""
    return clamp(index, -FAR, FAR) if isinstance(index, Tile) and index.dtype is i64 else index
