"""Tiles and variables: the run-time values that a kernel computes with, and their operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn, Self, TypeAlias, cast

from turnout.dsl.dtypes import DType, boolean
from turnout.dsl.ir import expressions as ir
from turnout.dsl.ir.expressions import Expr, Shape, Value
from turnout.dsl.ir.statements import Assign, Reduce, Total
from turnout.dsl.tracing.bitcasts import reinterpreted
from turnout.dsl.tracing.builder import Traced, builder, error
from turnout.dsl.tracing.operands import assigned, checked_dtype, convert, describe, fitted, operand
from turnout.dsl.tracing.products import record_product
from turnout.dsl.tracing.promotion import record_pointwise
from turnout.dsl.tracing.regrouping import rearranged, reshaped
from turnout.dsl.tracing.second_names import Names, refuse_lost_update
from turnout.dsl.tracing.subscripts import subscripted

EVEN_SIZE = 128  # A tile with a multiple of so many elements gives every lane its share.


class Tile(Traced):
    """A small array with a static shape, whose elements are known only at run time. A scalar is a tile with no axes.

    A tile lies in the registers of a block's threads, and the compiler decides which thread holds which element.
    Operators work on each element, and broadcast as in NumPy. A tile never changes: `x += 1` gives the name `x` to a
    new one, as it would for a Python number. To carry a value through a `tn.loop`, use `tn.var`.
    """

    __array_ufunc__ = None  # NumPy scalars then defer to the reflected operators.

    def __init__(self, value: Value) -> None:
        self.value = value

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def __repr__(self) -> str:
        return describe(self.value)

    def copy(self) -> Tile:
        """The value as it is now. A tn.var may change later, and this does not."""
        return Tile(self.read())

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Tile:
        return self.copy()

    def to(self, dtype: DType) -> Tile:
        """Converts each element. Floats round to nearest, or truncate and saturate to an integer. Integers wrap."""
        return tile_of(convert(self.read(), checked_dtype(dtype)))

    def bitcast(self, dtype: DType) -> Tile:
        """The same bits as another type. For another width the last axis grows or shrinks, as in torch's `view`."""
        return Tile(reinterpreted(self.read(), checked_dtype(dtype)))

    # Axes

    @property
    def T(self) -> Tile:
        """The transpose of a tile with two axes. Each element stays in the thread that holds it."""
        if len(self.shape) != 2:
            raise error(f".T needs a tile with two axes, not {self!r}")
        return tile_of(ir.rearrange(self.read(), (1, 0)))

    def permute(self, *axes: int) -> Tile:
        """The same elements with the axes in another order. Each stays in the thread that holds it."""
        order = [axis_of(self, axis) for axis in axes]
        if sorted(order) != list(range(len(self.shape))):
            raise error(f"{axes} is not an order of the {len(self.shape)} axes of {self!r}")
        return Tile(rearranged(self.read(), order))

    def reshape(self, *shape: Index | Sequence[Index]) -> Tile:
        """The same elements in row-major order, in another shape. One size may be -1."""
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        return Tile(reshaped(self.read(), sizes))

    def __getitem__(self, key: object) -> Tile:
        """NumPy's static indices and slices, as in `x[:, None]`, `x[:, ::2]` and `x[-1]`.

        A run-time index, or a tile of them, reads the tile from shared memory, and gives zero past its edge.
        """
        return Tile(subscripted(self.read(), key))

    def __iter__(self) -> Iterator[Tile]:
        if not self.shape:
            raise error(f"Python cannot iterate over {self!r}")
        return (self[n] for n in range(self.shape[0]))

    # Products and reductions

    def __matmul__(self, other: Tile) -> Tile:
        """The matrix product, on tensor cores. Narrow floats give f32, and 8-bit integers give i32."""
        return Tile(record_product(self.read(), operand(other)))

    def max(self, axis: int | None = None) -> Tile:
        """The greatest element, or NaN if any is. An axis stays, with size 1, and with none this is a scalar."""
        return self._reduce(propagating_nan("max", self), axis)

    def min(self, axis: int | None = None) -> Tile:
        """The least element, as `max` gives the greatest."""
        return self._reduce(propagating_nan("min", self), axis)

    def sum(self, axis: int | None = None) -> Tile:
        """The sum, in 32 bits or more. An axis stays, with size 1, and with none this is a scalar."""
        return self._reduce("add", axis)

    def any(self, axis: int | None = None) -> Tile:
        """Whether some element is true, or not zero. An axis stays, with size 1, and with none this is a scalar."""
        return self.to(boolean).max(axis).to(boolean)

    def all(self, axis: int | None = None) -> Tile:
        """Whether every element is true, or not zero, in the shape of `any`'s result."""
        return self.to(boolean).min(axis).to(boolean)

    def argmax(self, axis: int | None = None) -> Tile:
        """Where the first of the greatest elements is, or the first NaN. It has the shape of `max`'s result."""
        return self._first_of(Tile.max, axis)

    def argmin(self, axis: int | None = None) -> Tile:
        """Where the first of the least elements is, or the first NaN."""
        return self._first_of(Tile.min, axis)

    def _first_of(self, extreme: Callable[[Tile, int], Tile], axis: int | None) -> Tile:
        if axis is None:
            return self.reshape(-1)._first_of(extreme, 0)[0]
        tile, axis = self.copy(), axis_of(self, axis)
        is_extreme = tile == extreme(tile, axis)
        if tile.dtype.kind == "float":
            is_extreme = is_extreme | (tile != tile)
        return pointwise("where", is_extreme, positions(tile, axis), tile.shape[axis]).min(axis)

    def partial_sum(self, axis: int) -> Tile:
        """Like `sum`, but each thread adds only its own elements, and `.total()` later adds across the threads.

        Meanwhile the result can be scaled, and added to other partial sums. So a loop that keeps a running sum pays
        for the exchange between threads once, after its last trip.
        """
        return self._reduce("add", axis, partial=True)

    def total(self) -> Tile:
        """Finishes a `partial_sum`, by adding the threads' parts."""
        result = Value("", self.dtype, self.shape)
        builder().emit(Total(result, self.read()))
        return Tile(result)

    def _reduce(self, op: str, axis: int | None, partial: bool = False) -> Tile:
        if axis is None:
            return self._reduce_whole(op)
        axis = axis_of(self, axis)
        value = self.to(self.dtype.carrier).read()
        result = Value("", value.dtype, (*self.shape[:axis], 1, *self.shape[axis + 1 :]))
        builder().emit(Reduce(result, op, value, axis, partial))
        return Tile(result)

    def _reduce_whole(self, op: str) -> Tile:
        """As one row, the warps meet only once. But the compiler can round up no size of a tile that is reshaped."""
        if len(self.shape) < 2 or math.prod(self.shape) % EVEN_SIZE == 0:
            return self.reshape(-1)._reduce(op, 0)[0]
        return self._reduce(op, -1)[..., 0]._reduce_whole(op)

    # Arithmetic

    def __add__(self, other: Number) -> Tile:
        return pointwise("add", self, other)

    def __radd__(self, other: Number) -> Tile:
        return pointwise("add", other, self)

    def __sub__(self, other: Number) -> Tile:
        return pointwise("sub", self, other)

    def __rsub__(self, other: Number) -> Tile:
        return pointwise("sub", other, self)

    def __mul__(self, other: Number) -> Tile:
        return pointwise("mul", self, other)

    def __rmul__(self, other: Number) -> Tile:
        return pointwise("mul", other, self)

    def __truediv__(self, other: Number) -> Tile:
        return pointwise("div", self, other)

    def __rtruediv__(self, other: Number) -> Tile:
        return pointwise("div", other, self)

    def __floordiv__(self, other: Index) -> Tile:
        return pointwise("floordiv", self, other)

    def __rfloordiv__(self, other: Index) -> Tile:
        return pointwise("floordiv", other, self)

    def __mod__(self, other: Index) -> Tile:
        return pointwise("mod", self, other)

    def __rmod__(self, other: Index) -> Tile:
        return pointwise("mod", other, self)

    def __divmod__(self, other: Index) -> tuple[Tile, Tile]:
        return self // other, self % other

    def __rdivmod__(self, other: Index) -> tuple[Tile, Tile]:
        return other // self, other % self

    def __neg__(self) -> Tile:
        return pointwise("neg", self)

    def __abs__(self) -> Tile:
        return pointwise("abs", self)

    def __pow__(self, exponent: int) -> Tile:
        if type(exponent) is not int or exponent < 1:
            raise error(f"** takes a static positive integer, not {exponent!r}; use tn.sqrt, tn.rsqrt or tn.exp")
        if exponent == 1:
            return Tile(self.read())
        half = self ** (exponent // 2)
        return half * half * self if exponent % 2 else half * half

    def __rpow__(self, base: object) -> NoReturn:
        raise error(
            f"the exponent of ** must be static, not {self!r}. For `2**n` write `1 << n`, or tn.exp2 for floats; "
            "for another base, `tn.exp(n * math.log(base))`"
        )

    @staticmethod
    def apply(op: str, *operands: object) -> Tile:
        """How the layout algebra takes a minimum, a maximum or an absolute value of a run-time integer."""
        return pointwise(op, *operands)

    # Bits, and logic on booleans

    def __lshift__(self, other: Index) -> Tile:
        return pointwise("shl", self, other)

    def __rlshift__(self, other: Index) -> Tile:
        return pointwise("shl", other, self)

    def __rshift__(self, other: Index) -> Tile:
        return pointwise("shr", self, other)

    def __rrshift__(self, other: Index) -> Tile:
        return pointwise("shr", other, self)

    def __and__(self, other: Index) -> Tile:
        return pointwise("and", self, other)

    def __rand__(self, other: Index) -> Tile:
        return pointwise("and", other, self)

    def __or__(self, other: Index) -> Tile:
        return pointwise("or", self, other)

    def __ror__(self, other: Index) -> Tile:
        return pointwise("or", other, self)

    def __xor__(self, other: Index) -> Tile:
        return pointwise("xor", self, other)

    def __rxor__(self, other: Index) -> Tile:
        return pointwise("xor", other, self)

    def __invert__(self) -> Tile:
        return pointwise("not", self)

    # Comparisons, which give tiles of booleans

    def __lt__(self, other: Number) -> Tile:
        return pointwise("lt", self, other)

    def __le__(self, other: Number) -> Tile:
        return pointwise("le", self, other)

    def __gt__(self, other: Number) -> Tile:
        return pointwise("gt", self, other)

    def __ge__(self, other: Number) -> Tile:
        return pointwise("ge", self, other)

    def __eq__(self, other: object) -> Tile:  # type: ignore[override]
        return pointwise("eq", self, other)

    def __ne__(self, other: object) -> Tile:  # type: ignore[override]
        return pointwise("ne", self, other)

    # Augmented assignment

    def __iadd__(self, other: Number) -> Self:
        return self._update(self + other, "+")

    def __isub__(self, other: Number) -> Self:
        return self._update(self - other, "-")

    def __imul__(self, other: Number) -> Self:
        return self._update(self * other, "*")

    def __itruediv__(self, other: Number) -> Self:
        return self._update(self / other, "/")

    def __ifloordiv__(self, other: Index) -> Self:
        return self._update(self // other, "//")

    def __imod__(self, other: Index) -> Self:
        return self._update(self % other, "%")

    def __ipow__(self, other: int) -> Self:
        return self._update(self**other, "**")

    def __imatmul__(self, other: Tile) -> Self:
        return self._update(self @ other, "@")

    def __ilshift__(self, other: Index) -> Self:
        return self._update(self << other, "<<")

    def __irshift__(self, other: Index) -> Self:
        return self._update(self >> other, ">>")

    def __iand__(self, other: Index) -> Self:
        return self._update(self & other, "&")

    def __ior__(self, other: Index) -> Self:
        return self._update(self | other, "|")

    def __ixor__(self, other: Index) -> Self:
        return self._update(self ^ other, "^")

    def _update(self, result: Tile, symbol: str) -> Self:
        """What `+=` and its like give. For a tile that is the new value, and `Var` overrides it to change in place."""
        refuse_lost_update(symbol)
        return cast(Self, result)

    # What Python cannot do with a value that it does not know

    def __bool__(self) -> NoReturn:
        raise error(
            f"Python cannot branch on {self!r}, which is known only at run time. Use `with tn.when(...)` or tn.where "
            "for `if`, & | ~ for `and`, `or` and `not`, and tn.minimum or tn.maximum for `min` and `max`"
        )

    def __index__(self) -> NoReturn:
        raise error(
            f"Python needs a number here, but {self!r} is known only at run time. Use tn.loop for `range`, "
            "tn's functions for `math`'s, and a tn.Switch to make a value static"
        )

    def __hash__(self) -> int:
        if math.prod(self.shape) > 1:  # It could equal no number, so only it will be found.
            return id(self)
        raise error(
            f"Python cannot look up {self!r} in a set or a dict, as it is known only at run time. Write "
            "`(n == 4) | (n == 8)` for `n in {4, 8}`, or use a tn.Switch to make a value static"
        )


Index: TypeAlias = int | Tile
"""A size or a coordinate: a Python integer if it is static, and otherwise a tile of i32."""

Number: TypeAlias = int | float | Tile


class Var(Tile):
    """A tile that can change, made by `tn.var`. It carries state between trips of a `tn.loop`, and out of a `tn.when`.

    Change it with `.set(...)`, or with `+=` and its like. Its shape and its dtype stay as they were first made.
    """

    def __init__(self, value: Value) -> None:
        super().__init__(value)
        self._names = Names()

    def read(self) -> Value:
        snapshot = Value("", self.dtype, self.shape)
        builder().emit(Assign(snapshot, self.value))
        return snapshot

    def set(self, value: Number) -> Self:
        """Gives the variable a new value, which is broadcast to its shape."""
        self._names.check_change(self)
        builder().emit(Assign(self.value, fitted(value, self.dtype, self.shape, "the variable")))
        return self

    def _update(self, result: Tile, symbol: str) -> Self:
        return self.set(result)


def tile_of(expr: Expr, shape: Shape | None = None) -> Tile:
    """An expression as a tile, broadcast to `shape`."""
    return Tile(assigned(expr, shape))


def pointwise(op: str, *items: object) -> Tile:
    """Applies a row of `turnout.dsl.operations.OPERATIONS` to tiles and numbers."""
    return Tile(record_pointwise(op, *items))


def positions(tile: Tile, axis: int) -> Tile:
    """Each element's coordinate along one axis."""
    return tile_of(ir.iota(tile.shape, axis), tile.shape)


def propagating_nan(op: str, *items: object) -> str:
    """The form of "min" or "max" in which a NaN wins. Integers have none, and keep the plain one."""
    kinds = [item.dtype.kind if isinstance(item, Tile) else operand(item).dtype.kind for item in items]
    return f"{op}_nan" if "float" in kinds else op


def axis_of(tile: Tile, axis: object) -> int:
    """The number of one of a tile's axes. A negative one counts from the end."""
    rank = len(tile.shape)
    if type(axis) is not int or not -rank <= axis < rank:
        raise error(f"{tile!r} has no axis {axis!r}")
    return axis % rank
