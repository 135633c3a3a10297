"""A layout: a function from coordinates to offsets, written `shape:stride`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from turnout.dsl.core import pictures, tuples
from turnout.dsl.core.integers import BITS, Integer, add, apply, floordiv, is_constant, is_static, known, mul
from turnout.dsl.core.tuples import IntTuple, leaves, show, wrap
from turnout.dsl.errors import LayoutError

Mode: TypeAlias = tuple[Integer, Integer]
"""One leaf of a layout: its size and its stride."""


@dataclass(frozen=True, slots=True, init=False, eq=False)
class Layout:
    """Maps a coordinate in `shape` to its inner product with `stride`. The default strides are column-major.

    >>> tile = Layout((4, 8), (8, 1))
    >>> tile, tile(1, 2), tile(9)
    ((_4,_8):(_8,_1), 10, 10)

    `==` compares how two layouts are spelled; `equivalent` compares them as functions.
    """

    shape: IntTuple
    stride: IntTuple

    def __init__(self, shape: IntTuple, stride: IntTuple | None = None) -> None:
        shape = tuples.as_shape(shape)
        stride = tuples.normalize(column_major(shape) if stride is None else stride, "a stride")
        if not tuples.congruent(shape, stride):
            raise LayoutError(
                f"the shape {show(shape)} and the stride {show(stride)} are not congruent: they must be nested alike"
            )
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "stride", stride)

    @property
    def size(self) -> Integer:
        """The number of coordinates."""
        return tuples.product(self.shape)

    @property
    def cosize(self) -> Integer:
        """The span of the offsets: one past the largest, if no stride is negative."""
        if any(is_constant(size, 0) for size in leaves(self.shape)):
            return 0
        span: Integer = 1
        for size, stride in self.flat_modes:
            span = add(span, mul(apply("sub", size, 1), apply("abs", stride)))
        return span

    @property
    def rank(self) -> int:
        """The number of top-level modes."""
        return len(wrap(self.shape))

    @property
    def depth(self) -> int:
        """How deeply the shape is nested; 0 for an integer."""
        return tuples.depth(self.shape)

    @property
    def is_static(self) -> bool:
        """Whether every size and stride is static."""
        return not tuples.dynamic_leaves((self.shape, self.stride))

    @property
    def flat_modes(self) -> tuple[Mode, ...]:
        """The size and stride of each leaf, the fastest first."""
        return tuple(zip(leaves(self.shape), leaves(self.stride)))

    def __getitem__(self, index: int | slice) -> Layout:
        """A top-level mode, or a slice of them."""
        if isinstance(index, slice):
            return Layout(wrap(self.shape)[index], wrap(self.stride)[index])
        position = tuples.as_integer(index, "a mode's index")
        if not is_static(position):
            raise LayoutError(f"a mode's index must be static, not {position}")
        return Layout(tuples.get(self.shape, position), tuples.get(self.stride, position))

    def __iter__(self) -> Iterator[Layout]:
        return map(Layout, wrap(self.shape), wrap(self.stride))

    def __call__(self, *coordinate: IntTuple) -> Integer:
        """The offset of an index or a coordinate. NumPy arrays broadcast against each other.

        An integer in place of a tuple counts through it, first entry fastest. The last entry does not wrap, so an
        index past the size continues along the last stride.
        """
        point = tuples.normalize(
            coordinate[0] if len(coordinate) == 1 else coordinate, "a coordinate", _as_coordinate_leaf
        )
        try:
            grids = [leaf.shape for leaf in leaves(point) if isinstance(leaf, np.ndarray)]
            zeros = np.zeros(np.broadcast_shapes(*grids), np.int64) if grids else 0
        except ValueError:
            raise LayoutError(f"coordinate arrays of shapes {grids} do not broadcast") from None
        if grids and max(known(self.size) or 0, known(self.cosize) or 0).bit_length() >= BITS:
            raise LayoutError(f"{self} is too large to evaluate on {BITS}-bit arrays")
        # A stride of zero gives a static zero, which would lose the arrays' shape.
        return add(zeros, _offset(point, self.shape, self.stride))

    def __eq__(self, other: object) -> bool:
        return self._spelling() == other._spelling() if isinstance(other, Layout) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._spelling())

    def __repr__(self) -> str:
        return f"{show(self.shape)}:{show(self.stride)}"

    def _repr_svg_(self) -> str | None:
        return pictures.for_notebook(self)

    def _spelling(self) -> object:
        return tuples.spelling((self.shape, self.stride))


def _as_coordinate_leaf(value: Any, what: str) -> Integer:
    if isinstance(value, np.ndarray) and value.ndim:
        if value.dtype.kind not in "iu":
            raise LayoutError(f"{what} must be an integer, not an array of {value.dtype}")
        value = value.astype(np.int64, copy=False)
        least = value.min(initial=0)
    else:
        value = tuples.as_integer(value, what)
        least = known(value) or 0
    if least < 0:
        raise LayoutError(f"{what} cannot be negative, but is {least}")
    return value


def _offset(point: IntTuple, shape: IntTuple, stride: IntTuple) -> Integer:
    if not isinstance(point, tuple):
        if not isinstance(shape, tuple):
            return mul(point, stride)
        digits = []
        for extent in map(tuples.product, shape[:-1]):
            digits.append(apply("mod", point, extent))
            point = floordiv(point, extent)
        point = (*digits, point)
    elif not isinstance(shape, tuple) or len(point) != len(shape):
        raise LayoutError(f"the coordinate {show(point)} is not nested like the shape {show(shape)}")
    total: Integer = 0
    for term in map(_offset, point, shape, stride):
        total = add(total, term)
    return total


def column_major(shape: IntTuple, first: Integer = 1) -> IntTuple:
    """Compact strides that start from `first`. A static size of 1 gets a stride of 0."""
    step: Integer = first
    previous: Integer = 1

    def stride(size: Integer) -> Integer:
        nonlocal step, previous
        if is_constant(size, 1):
            return 0
        step, previous = mul(step, previous), size
        return step

    return tuples.map_leaves(stride, shape)


def as_layout(value: object, operation: str) -> Layout:
    """`value`, which `operation` needs to be a plain layout."""
    if not isinstance(value, Layout):
        raise LayoutError(f"{operation} needs a plain layout, shape:stride, but got {show(value)}")
    return value


def concatenate(*layouts: Layout) -> Layout:
    """The layout whose modes are `layouts`, as CuTe's `make_layout(a, b)` gives.

    >>> concatenate(Layout(4, 1), Layout(3, 8))
    (_4,_3):(_1,_8)
    """
    modes = [as_layout(layout, "concatenate") for layout in layouts]
    return Layout([mode.shape for mode in modes], [mode.stride for mode in modes])


def from_modes(modes: Iterable[Mode]) -> Layout:
    """The flat layout of these modes. A single mode is not wrapped in a tuple, and none gives `_1:_0`."""
    modes = list(modes) or [(1, 0)]
    return Layout(*modes[0]) if len(modes) == 1 else Layout(*zip(*modes))
