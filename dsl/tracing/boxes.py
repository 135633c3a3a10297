"""Turns a view into the `Box` of a load or a store: coordinates in the tensor itself.

A dense box is what TMA and 16-byte accesses can move, so as many axes as possible stay dense. A view straight on a
tensor is a box already. A view through a layout becomes a view of its parent, in which each mode that is a plain slice
of the parent stays one, and the others are gathered. If none is, every element's coordinates are worked out.
"""

from collections.abc import Iterable, Sequence
from typing import cast

from turnout.dsl.dtypes import boolean, i64
from turnout.dsl.ir.expressions import Shape, rearrange
from turnout.dsl.ir.statements import Box, Window
from turnout.dsl.tracing.builder import error
from turnout.dsl.tracing.composed import Composed
from turnout.dsl.tracing.extents import widened
from turnout.dsl.tracing.functions import full, indices, where
from turnout.dsl.tracing.operands import fitted, operand
from turnout.dsl.tracing.tiles import Index, Tile, tile_of
from turnout.dsl.tracing.views import Bound, View


def box_of(view: View, verb: str) -> Box:
    """The elements of a view. `verb` is "load" or "store", for the error."""
    if not all(isinstance(size, int) and size > 0 for size in view._extents):
        raise error(
            f"tn.{verb} needs a view whose sizes are static and positive, not {view!r}; "
            "take one tile of it with .tiled(...)[...]"
        )
    shape = cast(Shape, view._extents)
    if view._composed and view._parent is not None:
        box = _partly_dense(view, view._composed, view._parent, verb)
        return box or _gathered(view, indices(shape), True, shape)
    windows = tuple(Window(bound.dimension, operand(bound.start), operand(bound.stop)) for bound in view._bounds)
    dimensions = tuple(axis.dimension for axis in view._axes)
    return Box(view._tensor, tuple(map(operand, _origin(view))), dimensions, shape, windows)


def _partly_dense(view: View, composed: Composed, parent: View, verb: str) -> Box | None:
    """A view through a layout as a box of its parent, or None if none of its axes stays dense there."""
    modes = [axis.dimension for axis in view._axes if axis.dimension is not None]
    dense = composed.contiguous_modes(modes)  # mode -> the parent's axis
    gathered_axes = [n for n, mode in enumerate(modes) if mode not in dense]
    gathered_shape = [view.shape[n] for n in gathered_axes]
    indexed_axes = [axis for axis in range(len(parent._axes)) if axis not in dense.values()]  # of the parent
    if view._is_gathered or not dense or (gathered_axes and not indexed_axes):
        return None
    # Where the contiguous dimension is gathered, the compiler looks for pairs in its plain coordinates.
    is_unit = [parent._axes[axis].dimension == view._tensor.unit for axis in indexed_axes]
    if gathered_axes and any(is_unit) and not parent._composed and view._tensor.unit is not None:
        return None

    # The layout's coordinates for where each dense mode starts. They are tiles along the gathered axes.
    point = [0 if mode in dense else widened(start) for mode, start in enumerate(view._origin)]
    for n, coordinate in zip(gathered_axes, indices(gathered_shape)):
        point[modes[n]] += widened(coordinate)
    inside = composed.contains(point) & _within(point, [each for each in view._bounds if each.dimension not in dense])
    parent_point = composed.evaluate(point)

    # Slice the parent's axis to the whole mode, then to each of the view's slices of it, then to the view itself.
    for mode, axis in dense.items():
        parent = parent._offset(axis, parent_point[axis], composed.sizes[mode])
        offset: Index = 0
        for bound in view._bounds:
            if bound.dimension == mode:
                start = widened(bound.start)
                parent = parent._offset(axis, start - offset, widened(bound.stop) - start)
                offset = start
        parent = parent._offset(axis, widened(view._origin[mode]) - offset, view.shape[modes.index(mode)])

    if gathered_axes:  # One tile of indices carries the mask too, since an index of -1 is past the edge.
        first = indexed_axes[0]
        parent_point[first] = where(inside, full(gathered_shape, widened(parent_point[first]), i64), -1)
        inside = True
    parent = parent[tuple(at if axis in indexed_axes else slice(None) for axis, at in enumerate(parent_point))]

    # The axes now lie in the parent's order, with the gathered ones together in place of its first indexed axis.
    places = [(dense[mode] if mode in dense else indexed_axes[0], n) for n, mode in enumerate(modes)]
    box = box_of(parent.permute(*map(sorted(places).index, places)), verb)
    return box.but(inside=box.inside & operand(inside))


def _gathered(view: View, point: Sequence[Index], inside: Tile | bool, shape: Shape) -> Box:
    """Follows the coordinates of some of a view's elements, through each layout, down to the tensor."""
    coordinates = _origin(view)
    for axis, coordinate in zip(view._axes, point):
        if axis.dimension is not None:
            coordinates[axis.dimension] = widened(coordinates[axis.dimension]) + widened(coordinate)
    inside = inside & _within(coordinates, view._bounds)
    if view._composed and view._parent is not None:
        parent_point, inside = view._composed.in_parent(coordinates, inside)
        return _gathered(view._parent, parent_point, inside, shape)
    mask = fitted(inside, boolean, shape, "the mask")
    return Box(view._tensor, tuple(map(operand, coordinates)), (None,) * len(shape), shape, inside=mask)


def _origin(view: View) -> list[Index]:
    """A view's origin, with its tiles of indices laid along the view's axes."""
    axes = tuple(axis.index_axis for axis in view._axes)
    return [tile_of(rearrange(at.value, axes)) if isinstance(at, Tile) else at for at in view._origin]


def _within(point: Sequence[Index], bounds: Iterable[Bound]) -> Tile | bool:
    inside: Tile | bool = True
    for bound in bounds:
        coordinate = point[bound.dimension]
        inside = inside & ((coordinate >= bound.start) & (coordinate < bound.stop))
    return inside
