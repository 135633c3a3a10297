"""Pure, typed expressions. A scalar is a tile with no axes."""

from __future__ import annotations

import linecache
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from turnout.dsl.core import static_result
from turnout.dsl.dtypes import I32_RANGE, DType, boolean, f32, i32, i64
from turnout.dsl.errors import KernelError
from turnout.dsl.operations import COMPARISONS, OPERATIONS, as_scalar, exact_integer, wrapped

Shape = tuple[int, ...]


class Source(NamedTuple):
    """A line of the user's kernel."""

    file: str
    line: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}"


def mistake(source: Source | None, message: str, kind: type[KernelError] = KernelError) -> KernelError:
    """An error that points at the user's line."""
    if source is None:
        return kind(message)
    return kind(f"{source.file}:{source.line}: {message}" + (f"\n    {source.text}" if source.text else ""))


def _operator(op: str, swap: bool = False) -> Callable[[Expr, Expr | int], Expr]:
    return lambda self, other: apply(op, other, self) if swap else apply(op, self, other)


class Expr:
    """The operators build index arithmetic for passes and layouts. `==` compares trees."""

    dtype: DType
    shape: Shape

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __floordiv__, __mod__ = _operator("floordiv"), _operator("mod")
    __and__, __rand__ = _operator("and"), _operator("and", swap=True)
    __or__, __xor__ = _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")


@dataclass(eq=False)
class Value(Expr):
    """A named value. An immutable one has one defining statement; a mutable one is declared, then written."""

    name: str
    dtype: DType
    shape: Shape = ()
    mutable: bool = False
    shared: bool = False  # It lies in shared memory, and belongs to no thread.

    @property
    def place(self) -> str:
        """What the printed IR says of its layout, once lowering has given it one."""
        return ""


@dataclass(frozen=True)
class Const(Expr):
    value: Any
    dtype: DType
    shape: Shape = ()
    # Python has 0.0 == -0.0. Without this, a pass that reuses equal expressions would take one for the other.
    is_negative_zero: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_negative_zero", self.value == 0 and math.copysign(1, self.value) < 0)


@dataclass(frozen=True)
class Input(Expr):
    """Something that the host knows: a scalar argument, or a tensor's extent, stride or address."""

    kind: str
    argument: str
    dimension: int
    dtype: DType
    shape: Shape = ()


@dataclass(frozen=True)
class Apply(Expr):
    """One of `OPERATIONS`, broadcasting its arguments, or one of these:

    - `iota`: each element's coordinate along axis `detail`;
    - `rearrange`: axis `n` of the result is axis `detail[n]` of the argument, or a new one where that is None;
    - `operand`: in a scan's function, its argument number `detail`;
    - `bit_of`: not zero if the bit that its first argument numbers is set, in the words that follow.
    """

    op: str
    args: tuple[Expr, ...]
    dtype: DType
    shape: Shape
    detail: Hashable = None


TRUE = Const(True, boolean)
ZERO = Const(0, i32)


def const(value: Any, dtype: DType) -> Const:
    if dtype.kind == "float" and (value == 0 or value != value):  # Exact in every type, so ml_dtypes need not load.
        return Const(float(value), dtype)
    if dtype.kind != "float":
        return Const(as_scalar(value, dtype), dtype)
    with np.errstate(over="ignore"):
        return Const(float(as_scalar(value, dtype)), dtype)


def as_expr(value: Expr | int | float, dtype: DType | None = None) -> Expr:
    if isinstance(value, Expr):
        return value
    return const(value, dtype or (boolean if isinstance(value, bool) else i32 if isinstance(value, int) else f32))


def broadcast(*shapes: Shape) -> Shape:
    """The shape that scalars and tiles of one rank broadcast to."""
    tiles = [shape for shape in shapes if shape]
    return tuple(map(max, zip(*tiles, strict=True))) if tiles else ()


def apply(op: str, *operands: Expr | int | float) -> Expr:
    """Builds an operation on operands of one dtype, folding what is static."""
    values = operands[1:] if op == "where" else operands
    like = next((x.dtype for x in values if isinstance(x, Expr)), None)
    args = tuple(as_expr(x, None if op == "where" and n == 0 else like) for n, x in enumerate(operands))
    dtype = boolean if op in COMPARISONS else args[-1].dtype
    return _folded(op, args, dtype) or Apply(op, args, dtype, broadcast(*(x.shape for x in args)))


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype is dtype:
        return value
    if isinstance(value, Const) and value.dtype.kind == dtype.kind == "int":
        return const(wrapped(value.value, dtype), dtype)
    if isinstance(value, Const) and (value.dtype.kind != "float" or dtype.kind == "float"):
        return const(value.value, dtype)
    return Apply("cast", (value,), dtype, value.shape)


def bitcast(value: Expr, dtype: DType) -> Expr:
    """Between two types of one width."""
    if value.dtype is dtype or value.dtype.kind == dtype.kind == "int":
        return cast(value, dtype)
    return Apply("bitcast", (value,), dtype, value.shape)


def wide(value: Expr | int) -> Expr:
    return cast(as_expr(value), i64)


def ceil_div(value: Expr | int, divisor: Expr | int) -> Expr:
    return (as_expr(value) + (as_expr(divisor) - 1)) // divisor


def iota(shape: Shape, axis: int) -> Expr:
    if shape[axis] == 1:
        return ZERO
    return Apply("iota", (), i32, tuple(size if n == axis else 1 for n, size in enumerate(shape)), axis)


def rearrange(value: Expr, axes: tuple[int | None, ...]) -> Expr:
    if not value.shape or axes == tuple(range(len(value.shape))):
        return value
    shape = tuple(1 if axis is None else value.shape[axis] for axis in axes)
    return Apply("rearrange", (value,), value.dtype, shape, axes)


def rearranged(expr: Expr) -> tuple[Expr, tuple[int | None, ...]]:
    """The tile under any rearranging, and which of its axes each axis of `expr` is."""
    if isinstance(expr, Apply) and expr.op == "rearrange":
        assert isinstance(expr.detail, tuple)
        inner, axes = rearranged(expr.args[0])
        return inner, tuple(None if axis is None else axes[axis] for axis in expr.detail)
    return expr, tuple(range(len(expr.shape)))


def is_power_of_two(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr.value > 0 and expr.value.bit_count() == 1


def is_op(expr: object, *ops: str) -> bool:
    return isinstance(expr, Apply) and expr.op in ops


def is_f32_sum(expr: Expr) -> TypeGuard[Apply]:
    """A difference counts too: a product can be fused into either."""
    return is_op(expr, "add", "sub") and expr.dtype is f32


# Operation -> the constant that leaves the other operand unchanged, and whether it may stand on the left.
_NEUTRAL = {
    "add": (0, True),
    "sub": (0, False),
    "mul": (1, True),
    "floordiv": (1, False),
    "shl": (0, False),
    "shr": (0, False),
    "or": (0, True),
    "xor": (0, True),
}


def _folded(op: str, args: tuple[Expr, ...], dtype: DType) -> Expr | None:
    known = [x.value if isinstance(x, Const) else None for x in args]
    if op == "where":
        return None if known[0] is None else args[1 if known[0] else 2]
    if op in ("floordiv", "mod", "udiv", "umod") and known[1] == 0:
        return const(0, dtype)
    if None not in known and dtype.kind == "int":
        return const(wrapped(exact_integer(op, dtype, known), dtype), dtype)
    if None not in known:
        with np.errstate(all="ignore"):
            return const(OPERATIONS[op].evaluate(*(as_scalar(k, x.dtype) for k, x in zip(known, args))), dtype)
    if len(args) != 2 or args[0].dtype.kind == "float" or known == [None, None]:
        return None
    left, right = args
    if dtype is boolean and op in ("and", "or"):
        fixed, other = (left, right) if isinstance(left, Const) else (right, left)
        return other if (fixed == TRUE) == (op == "and") else fixed
    if op in ("mul", "floordiv", "mod", "and", "shl", "shr"):
        static = static_result(op, *(x if k is None else k for k, x in zip(known, args)))
        if static is not None:
            return const(static, dtype)
    neutral, either_side = _NEUTRAL.get(op, (None, False))
    if neutral is not None and known[1] == neutral:
        return left
    if either_side and known[0] == neutral:
        return right
    if op == "sub" and known[0] == 0 and isinstance(right, Apply) and right.op == "sub":
        return right.args[1] - right.args[0]
    if op == "floordiv" and known[1] and isinstance(left, Apply) and left.op == op:
        inner = left.args[1]
        if isinstance(inner, Const) and min(inner.value, known[1]) > 0 and inner.value * known[1] in I32_RANGE:
            return apply(op, left.args[0], inner.value * known[1])
    if op in ("add", "sub") and known[1] is not None and dtype.signed:
        return _offset(left, known[1] if op == "add" else -known[1])
    return None


def _offset(value: Expr, amount: int) -> Expr:
    """`value + amount`, merged with a constant that `value` already adds."""
    if isinstance(value, Apply) and value.op in ("add", "sub") and isinstance(value.args[1], Const):
        amount += value.args[1].value * (1 if value.op == "add" else -1)
        value = value.args[0]
    amount = wrapped(amount, value.dtype)
    if amount == 0:
        return value
    op, written = ("add", amount) if amount > 0 else ("sub", wrapped(-amount, value.dtype))
    return Apply(op, (value, Const(written, value.dtype)), value.dtype, value.shape)


def with_args(expr: Apply, args: tuple[Expr, ...]) -> Expr:
    """The same operation on other arguments, folded again."""
    if all(new is old for new, old in zip(args, expr.args)):
        return expr
    if expr.op == "cast":
        return cast(args[0], expr.dtype)
    if expr.op == "bitcast":
        return bitcast(args[0], expr.dtype)
    if expr.op == "rearrange":
        assert isinstance(expr.detail, tuple)
        return rearrange(args[0], expr.detail)
    return apply(expr.op, *args)


def rewrite(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Applies `rule` to every node, leaves first."""
    if isinstance(expr, Apply):
        expr = with_args(expr, tuple(rewrite(arg, rule) for arg in expr.args))
    return rule(expr)


def substitute(expr: Expr, replacements: Mapping[Value, Expr]) -> Expr:
    """Replaces values once. A `rewrite` would replace `j` again when `(j - 1) + 1` folds back to it."""
    if isinstance(expr, Apply):
        return with_args(expr, tuple(substitute(arg, replacements) for arg in expr.args))
    return replacements.get(expr, expr) if isinstance(expr, Value) else expr


def nodes(expr: Expr) -> Iterator[Expr]:
    yield expr
    if isinstance(expr, Apply):
        for arg in expr.args:
            yield from nodes(arg)


def values_in(expr: Expr) -> list[Value]:
    if isinstance(expr, Apply):
        return [value for arg in expr.args for value in values_in(arg)]
    return [expr] if isinstance(expr, Value) else []
