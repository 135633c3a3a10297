"""Tiles and variables as a kernel sees them: operators, broadcasting and dtype promotion."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np

from turnout.dsl.dtypes import I32_RANGE, TENSOR_DTYPES, DType, boolean, f32, i32, i64
from turnout.dsl.ir import expressions as ir
from turnout.dsl.ir.expressions import Const, Expr, Shape, Value
from turnout.dsl.ir.statements import Assign, Matmul, Reduce, Total
from turnout.dsl.operations import COMPARISONS, OPERATIONS
from turnout.dsl.switches import one_of
from turnout.dsl.tracing.builder import Traced, builder, error
from turnout.dsl.tracing.second_names import Names, refuse_lost_update


def _operator(op: str, swap: bool = False) -> Callable[[Tile, Any], Tile]:
    return lambda self, other: pointwise(op, other, self) if swap else pointwise(op, self, other)


def _in_place(operation: Callable[[Any, Any], Tile], symbol: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._take(operation(self, other), symbol)


class Tile(Traced):
    """A run-time value with a static shape. A scalar is a tile with no axes."""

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

    def read(self) -> Value:
        return self.value

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", swap=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", swap=True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", swap=True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", swap=True)
    __and__, __rand__ = _operator("and"), _operator("and", swap=True)
    __or__, __ror__ = _operator("or"), _operator("or", swap=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", swap=True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]

    __iadd__, __isub__, __imul__ = _in_place(__add__, "+"), _in_place(__sub__, "-"), _in_place(__mul__, "*")
    __itruediv__, __ifloordiv__ = _in_place(__truediv__, "/"), _in_place(__floordiv__, "//")
    __imod__, __ipow__ = _in_place(__mod__, "%"), _in_place(operator.pow, "**")
    __ilshift__, __irshift__ = _in_place(__lshift__, "<<"), _in_place(__rshift__, ">>")
    __iand__, __ior__, __ixor__ = _in_place(__and__, "&"), _in_place(__or__, "|"), _in_place(__xor__, "^")
    __imatmul__ = _in_place(operator.matmul, "@")

    def _take(self, result: Tile, symbol: str) -> Tile:
        """What `+=` and its like do with their result. A tile is a value, as a Python number is."""
        refuse_lost_update(symbol)
        return result

    def __hash__(self) -> int:
        if math.prod(self.shape) > 1:  # It could equal no number, so only it will be found.
            return id(self)
        raise error(
            f"Python cannot look up {self!r} in a set or a dict, as it is known only at run time. Write "
            "`(n == 4) | (n == 8)` for `n in {4, 8}`, or use a tn.Switch to make a value static"
        )

    def copy(self) -> Tile:
        """The value as it is now. A tn.var may change later, and this does not."""
        return Tile(self.read())

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Tile:
        return self.copy()

    def __neg__(self) -> Tile:
        return pointwise("neg", self)

    def __invert__(self) -> Tile:
        return pointwise("not", self)

    def __abs__(self) -> Tile:
        return pointwise("abs", self)

    def __pow__(self, exponent: object) -> Tile:
        if type(exponent) is not int or exponent < 1:
            raise error(f"** takes a static positive integer, not {exponent!r}; use tn.sqrt, tn.rsqrt or tn.exp")
        if exponent == 1:
            return Tile(self.read())
        half = self ** (exponent // 2)
        return half * half * self if exponent % 2 else half * half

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

    @staticmethod
    def apply(op: str, *operands: object) -> Tile:
        """How the layout algebra takes a minimum, a maximum or an absolute value of a run-time integer."""
        return pointwise(op, *operands)

    def to(self, dtype: DType) -> Tile:
        """Converts each element. Floats round to nearest, and truncate on their way to an integer."""
        return tile_of(convert(self.read(), checked_dtype(dtype)))

    @property
    def T(self) -> Tile:
        if len(self.shape) != 2:
            raise error(f".T needs a tile with two axes, not {self!r}")
        return tile_of(ir.rearrange(self.read(), (1, 0)))

    def __getitem__(self, key: Any) -> Tile:
        """Adds an axis with None, and drops one of size 1 with 0."""
        axes: list[int | None] = []
        rest = list(range(len(self.shape)))
        for item in key if isinstance(key, tuple) else (key,):
            if item is None:
                axes.append(None)
            elif rest and isinstance(item, slice) and all(x is None for x in (item.start, item.stop, item.step)):
                axes.append(rest.pop(0))
            elif rest and type(item) is int and item == 0 and self.shape[rest[0]] == 1:
                rest.pop(0)
            else:
                raise error(
                    f"{self!r} is spread over threads, so it takes only `:`, None, and 0 on an axis of size 1. "
                    "Index the view before tn.load, or select with tn.where"
                )
        axes += rest
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        return tile_of(ir.rearrange(self.read(), tuple(axes)), shape)

    def __matmul__(self, other: Tile) -> Tile:
        a, b = self.read(), operand(other)
        if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
            raise error(f"@ needs tiles of shapes (m, k) and (k, n), not {describe(a)} and {describe(b)}")
        if a.dtype is not b.dtype or not a.dtype.is_narrow:
            pairs = one_of(f"two {dtype}" for dtype in TENSOR_DTYPES if dtype.is_narrow)
            raise error(f"@ needs {pairs} tiles, not {a.dtype} and {b.dtype}; convert with .to()")
        product = Value("", f32, (a.shape[0], b.shape[1]))
        builder().emit(Matmul(product, a, b))
        return Tile(product)

    def max(self, axis: int) -> Tile:
        return self._reduce(keeping_nan("max", self), axis)

    def min(self, axis: int) -> Tile:
        return self._reduce(keeping_nan("min", self), axis)

    def sum(self, axis: int) -> Tile:
        return self._reduce("add", axis)

    def partial_sum(self, axis: int) -> Tile:
        """A sum that stays within each thread until `.total()`. Meanwhile it can be scaled, and added to its like."""
        return self._reduce("add", axis, partial=True)

    def total(self) -> Tile:
        """Finishes a partial sum."""
        result = Value("", self.dtype, self.shape)
        builder().emit(Total(result, self.read()))
        return Tile(result)

    def _reduce(self, op: str, axis: int, partial: bool = False) -> Tile:
        axis = axis_of(self, axis)
        value = self.to(f32 if self.dtype.kind == "float" else i32).read()
        result = Value("", value.dtype, (*self.shape[:axis], 1, *self.shape[axis + 1 :]))
        builder().emit(Reduce(result, op, value, axis, partial))
        return Tile(result)


Index = int | Tile


class Var(Tile):
    """State that outlives a trip of a run-time loop or a branch."""

    def __init__(self, value: Value) -> None:
        super().__init__(value)
        self._names = Names()

    def read(self) -> Value:
        snapshot = Value("", self.dtype, self.shape)
        builder().emit(Assign(snapshot, self.value))
        return snapshot

    def set(self, value: Tile | float) -> Self:
        self._names.check_change(self)
        builder().emit(Assign(self.value, fitted(value, self.dtype, self.shape, "the variable")))
        return self

    def _take(self, result: Tile, symbol: str) -> Self:
        return self.set(result)


def describe(value: Expr) -> str:
    return f"a {value.shape} tile of {value.dtype}" if value.shape else f"a scalar of {value.dtype}"


def keeping_nan(op: str, *items: object) -> str:
    """The form of "min" or "max" in which a NaN wins. Integers have none, and keep the plain one."""
    kinds = [item.dtype.kind if isinstance(item, Tile) else operand(item).dtype.kind for item in items]
    return f"{op}_nan" if "float" in kinds else op


def axis_of(tile: Tile, axis: object) -> int:
    rank = len(tile.shape)
    if type(axis) is not int or not -rank <= axis < rank:
        raise error(f"{tile!r} has no axis {axis!r}")
    return axis % rank


def checked_dtype(dtype: object) -> DType:
    if not isinstance(dtype, DType):
        known = one_of(f"tn.{each}" for each in (*TENSOR_DTYPES, boolean))
        raise error(f"{dtype!r} is not a dtype; use {known}")
    return dtype


def tile_of(expr: Expr, shape: Shape | None = None) -> Tile:
    """Gives an expression a statement of its own."""
    shape = expr.shape if shape is None else shape
    if isinstance(expr, Value) and expr.shape == shape:
        return Tile(expr)
    result = Value("", expr.dtype, shape)
    builder().emit(Assign(result, expr))
    return Tile(result)


def index_of(expr: Expr) -> Index:
    """A Python integer if the expression is static."""
    return expr.value if isinstance(expr, Const) else tile_of(expr)


def exact(index: Index) -> Index:
    """An index on which arithmetic cannot wrap. Only views compute with these, and lowering narrows them again.

    Outside a launch it stays an i32, since the host refuses a call that overflows.
    """
    return index.to(i64) if isinstance(index, Tile) and index.dtype is i32 and builder().in_launch else index


def narrowed(index: Index) -> Index:
    """An exact size as the i32 that a kernel sees. It saturates."""
    if isinstance(index, Tile) and index.dtype is i64:
        return tile_of(ir.cast(ir.apply("min", index.value, I32_RANGE[-1]), i32))
    return index


def operand(item: object) -> Expr:
    if isinstance(item, Tile):
        return item.read()
    if isinstance(item, bool | np.bool_):
        return ir.const(item, boolean)
    if isinstance(item, numbers.Integral):
        if int(item) not in I32_RANGE:
            raise error(f"{item} does not fit an i32")
        return ir.const(item, i32)
    if isinstance(item, numbers.Real):
        return ir.const(item, f32)
    if hint := captured(item):
        raise error(f"expected a tile or a number, not {type(item).__name__}{hint}")
    raise error(f"expected a tile or a number, not {item!r}" + "; read it with tn.load" * hasattr(item, "tiled"))


def truth(condition: object, what: str) -> bool:
    """A static condition. Python's `~True` is -2 and `~False` is -1, and both of those are true."""
    if type(condition) is int and condition in (-1, -2):
        raise error(f"the condition of {what} is {condition}, which is `~` of a Python bool; write `not` for that")
    return bool(condition)


def captured(item: object) -> str:
    """The way out, if this is a tensor or an array from outside the kernel."""
    return "; a kernel cannot capture one, so make it a parameter, annotated with tn.In" * hasattr(item, "__dlpack__")


def scalar(item: object, dtype: DType, what: str) -> Expr:
    expr = operand(item)
    if expr.shape or expr.dtype is not dtype:
        raise error(f"{what} must be a scalar of {dtype}, not {describe(expr)}")
    return expr


def convert(value: Expr, dtype: DType) -> Expr:
    """A cast in steps that the hardware has: narrow floats go through f32, and a boolean is a comparison."""
    if value.dtype is dtype:
        return value
    if f32 not in (value.dtype, dtype) and (value.dtype.is_narrow or dtype.is_narrow):
        value = convert(value, f32)
    if dtype is boolean:
        return ir.apply("ne", value, 0)
    if value.dtype is boolean:
        return ir.apply("where", value, ir.const(1, dtype), ir.const(0, dtype))
    return ir.cast(value, dtype)


def ranked(value: Expr, rank: int) -> Expr:
    """Adds leading axes, as NumPy does."""
    missing = rank - len(value.shape)
    if not (value.shape and missing):
        return value
    return tile_of(ir.rearrange(value, (*[None] * missing, *range(len(value.shape))))).value


def common_shape(*values: Expr) -> Shape | None:
    try:
        return np.broadcast_shapes(*(value.shape for value in values))
    except ValueError:
        return None


def fitted(item: object, dtype: DType, shape: Shape, what: str) -> Expr:
    """`item` as something that broadcasts to `shape`. Only a Python number changes its dtype."""
    value = operand(item)
    if isinstance(value, Const) and (value.dtype.kind != "float" or dtype.kind == "float"):
        value = ir.const(value.value, dtype)
    if value.dtype is not dtype:
        raise error(f"{what} holds {dtype}, but this is {describe(value)}; convert it with .to(tn.{dtype})")
    if common_shape(value, Value("", dtype, shape)) != shape:
        raise error(f"{what} has shape {shape}, but this is {describe(value)}")
    return ranked(value, len(shape))


def _promoted(values: list[Expr]) -> DType:
    """The dtype of a result. A Python number takes the width of the tiles that it meets."""
    kind = max((value.dtype.kind for value in values), key=["bool", "int", "float"].index)
    if kind != "float":
        is_exact = any(value.dtype is i64 for value in values)
        return i64 if is_exact else i32 if kind == "int" else boolean
    floats = {value.dtype for value in values if value.dtype.kind == "float" and not isinstance(value, Const)}
    return floats.pop() if len(floats) == 1 else f32


def _literal_in(value: Expr, dtype: DType) -> Expr:
    """Rounds a Python number as storing it would, so that an element that holds 0.1 equals 0.1."""
    if not isinstance(value, Const):
        return value
    if dtype.saturates_at and abs(value.value) > dtype.saturates_at:
        return value  # Saturated to e4m3's 448, a number such as 1000 would not be more than every element.
    return ir.const(value.value, dtype)


def pointwise(op: str, *items: object) -> Tile:
    """Applies an operation with NumPy's broadcasting. Narrow floats are computed in f32 and rounded once."""
    args = [operand(item) for item in items]
    shape = common_shape(*args)
    if shape is None:
        raise error(f"shapes {' and '.join(str(arg.shape) for arg in args)} do not broadcast together")
    args = [ranked(arg, len(shape)) for arg in args]
    if op == "where":
        if args[0].dtype is not boolean:
            raise error(f"tn.where needs a boolean condition, not {describe(args[0])}")
        dtype = _promoted(args[1:])
        return tile_of(ir.apply(op, args[0], *(convert(arg, dtype) for arg in args[1:])), shape)
    dtype, (_, _, kinds, symbol) = _promoted(args), OPERATIONS[op]
    if dtype.kind == "float" and "float" not in kinds:
        raise error(f"{symbol} works on integers, not on {dtype}")
    if dtype.kind not in kinds:
        dtype = i32 if "int" in kinds else f32
    last = args[-1]
    if isinstance(last, Const) and op in ("floordiv", "mod") and last.value == 0:
        raise error("division by zero")
    if isinstance(last, Const) and op in ("shl", "shr") and not 0 <= last.value < 32:
        raise error(f"an i32 cannot be shifted by {last.value}")
    if op in COMPARISONS and dtype.is_narrow:
        args = [_literal_in(arg, dtype) for arg in args]
    result = ir.apply(op, *(convert(arg, f32 if dtype.is_narrow else dtype) for arg in args))
    return tile_of(result if op in COMPARISONS else convert(result, dtype), shape)
