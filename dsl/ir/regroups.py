"""The statements that put a tile's elements in other places, and compute nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from turnout.dsl.ir.expressions import Expr, Shape, Value
from turnout.dsl.ir.statements import Stmt

Array = np.ndarray[Any, Any]


@dataclass(frozen=True, eq=False)
class Regroup(Stmt):
    """Each element of the target is one of those of the `values`, and which one is known before the kernel runs."""

    target: Value
    values: tuple[Expr, ...]
    unpadded: tuple[Shape, ...] = field(default=(), kw_only=True)
    """The `shapes`, where lowering has made the tiles larger. What it added to the target may then hold anything."""

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """Those of the target and of the values, as they say which element goes where."""
        return self.unpadded or tuple(tile.shape for tile in (self.target, *self.values))

    def of_arrays(self, arrays: Sequence[Array]) -> Array:
        """Its meaning. The interpreter applies this to the elements, and lowering to their numbers."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Reshape(Regroup):
    """The same elements in row-major order."""

    def of_arrays(self, arrays: Sequence[Array]) -> Array:
        return arrays[0].reshape(self.target.shape)


@dataclass(frozen=True, eq=False)
class Slice(Regroup):
    axis: int
    taken: range

    def of_arrays(self, arrays: Sequence[Array]) -> Array:
        return arrays[0].take(self.taken, self.axis)


@dataclass(frozen=True, eq=False)
class Concatenate(Regroup):
    axis: int

    def of_arrays(self, arrays: Sequence[Array]) -> Array:
        return np.concatenate(arrays, self.axis)


@dataclass(frozen=True, eq=False)
class Partner(Regroup):
    """Element `i` along an axis gets element `i ^ mask`, as in one step of a sorting network."""

    axis: int
    mask: int

    def of_arrays(self, arrays: Sequence[Array]) -> Array:
        return arrays[0].take(np.arange(self.target.shape[self.axis]) ^ self.mask, self.axis)


@dataclass(frozen=True, eq=False)
class Lookup(Stmt):
    """Reads a shared tile at run-time indices. Past its edge there are zeros.

    For each axis of the tile, `indices` has either coordinates that broadcast to the target, or the number of the
    target's axis that runs along the whole of it.
    """

    target: Value
    tile: Expr
    indices: tuple[Expr | int, ...]
