"""Static and dynamic integers, and the rules for when a result stays static.

A Python `int` is static. Any other value with Python's arithmetic operators is dynamic: either a `Dynamic`, whose
value is known, or a *foreign* value such as a traced scalar or a NumPy array. The core never asks a foreign value
for its truth, its value or its equality. It applies Python's operators to it, and for an operation that has no
operator it calls the hook

    value.apply(op, *operands)

where `op` is a key of `OPERATIONS` and `operands` are all the operands in order, `value` among them. Layouts and
their algebra send only "min", "max" and "abs" to the hook.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeGuard

from turnout.dsl.errors import LayoutError

Integer: TypeAlias = Any
"""An `int`, a `Dynamic` or a foreign value."""

BITS = 64
"""The width of an offset, sign included. It bounds sizes, strides and shifts."""


def _method(op: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Integer) -> Integer:
        return apply(op, *(reversed(operands) if reflected else operands))

    return method


@dataclass(frozen=True, slots=True, eq=False)
class Dynamic:
    """A dynamic integer whose value is known: `4` in CuTe's notation, where the `int` is `_4`."""

    value: int

    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("sub"), _method("sub", True)
    __mul__, __rmul__ = _method("mul"), _method("mul", True)
    __floordiv__, __rfloordiv__ = _method("floordiv"), _method("floordiv", True)
    __mod__, __rmod__ = _method("mod"), _method("mod", True)
    __and__, __rand__ = _method("and"), _method("and", True)
    __or__, __ror__ = _method("or"), _method("or", True)
    __xor__, __rxor__ = _method("xor"), _method("xor", True)
    __lshift__, __rlshift__ = _method("shl"), _method("shl", True)
    __rshift__, __rrshift__ = _method("shr"), _method("shr", True)
    __pos__, __neg__, __invert__, __abs__ = _method("pos"), _method("neg"), _method("invert"), _method("abs")
    __eq__, __ne__ = _method("eq"), _method("ne")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")

    def __bool__(self) -> bool:
        return bool(self.value)

    def __repr__(self) -> str:
        return f"{self.value:d}"


def is_static(value: Integer) -> TypeGuard[int]:
    return isinstance(value, int)


def is_constant(value: Integer, constant: int) -> bool:
    """Whether `value` is static and equals `constant`."""
    return isinstance(value, int) and value == constant


def known(value: Integer) -> int | None:
    """The value of a static integer or a `Dynamic`; None for a foreign one.

    A known dynamic value may decide that an operation is refused, but never what form its result takes.
    """
    if isinstance(value, Dynamic):
        return value.value
    return value if isinstance(value, int) else None


def _signum(a: int) -> int:
    return (a > 0) - (a < 0)


def _trunc_div(a: int, b: int) -> int:
    return abs(a) // abs(b) * _signum(a * b)


def _trunc_rem(a: int, b: int) -> int:
    return a - _trunc_div(a, b) * b


def _div_up(a: int, b: int) -> int:
    """Rounds away from zero."""
    return -(-abs(a) // abs(b)) * _signum(a * b)


def _safe_div(a: int, b: int) -> int:
    if a % b:
        raise LayoutError(f"safe_div({a}, {b}) leaves a remainder")
    return a // b


def _gcd(a: int, b: int) -> int:
    """Euclid's algorithm on C's remainder, so the result can be negative, as CuTe's is."""
    while a:
        a, b = _trunc_rem(b, a), a
    return b


def _lshift(a: int, count: int) -> int:
    if not 0 <= count < BITS:
        raise LayoutError(f"cannot shift left by {count}: the count must be from 0 to {BITS - 1}")
    return a << count


def _rshift(a: int, count: int) -> int:
    if count < 0:
        raise LayoutError(f"cannot shift right by {count}: the count is negative")
    return a >> count


_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "pos": operator.pos,
    "neg": operator.neg,
    "invert": operator.invert,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}

OPERATIONS: dict[str, Callable[..., int]] = {
    **_OPERATORS,
    "shl": _lshift,
    "shr": _rshift,
    "logical_and": lambda a, b: bool(a and b),
    "logical_or": lambda a, b: bool(a or b),
    "logical_not": operator.not_,
    "where": lambda condition, a, b: a if condition else b,
    "min": min,
    "max": max,
    "abs": abs,
    "signum": _signum,
    "has_single_bit": lambda a: a > 0 and a.bit_count() == 1,
    "trunc_div": _trunc_div,
    "trunc_rem": _trunc_rem,
    "safe_div": _safe_div,
    "div_up": _div_up,
    "round_up": lambda a, b: _div_up(a, b) * b,
    "gcd": _gcd,
    "lcm": lambda a, b: _trunc_div(a, _gcd(a, b)) * b,
    "shiftl": lambda a, count: _lshift(a, count) if count >= 0 else _rshift(a, -count),
    "shiftr": lambda a, count: _rshift(a, count) if count >= 0 else _lshift(a, -count),
}
"""What each operation gives on known values. "floordiv" and "mod" are Python's; the "trunc" pair is C's."""

_DIVISIONS = frozenset({"floordiv", "mod", "trunc_div", "trunc_rem", "safe_div", "div_up", "round_up"})
_ZERO_IF_EITHER_IS = frozenset({"mul", "and"})
_ZERO_IF_FIRST_IS = _DIVISIONS - {"safe_div"} | {"shl", "shr"}
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "xor": 0, "mul": 1, "floordiv": 1}
_LEFT_IDENTITY = {"add": 0, "mul": 1}


def _fold(op: str, *values: int) -> int:
    try:
        return OPERATIONS[op](*values)
    except ZeroDivisionError:
        raise LayoutError(f"division by zero in {op}({', '.join(map(str, values))})") from None


def static_result(op: str, *args: Integer) -> int | bool | None:
    """The result of an operation on integers if it is static, and otherwise None.

    It is static when all operands are, or when the static ones settle it, as in `0 * n` or `n % 1`. The rules hold
    for integers and truth values only: `0 * x` is not zero for every float. Division by a static zero raises,
    and an operation that is not in `OPERATIONS` has no static result.
    """
    if op not in OPERATIONS:
        return None
    if all(isinstance(arg, int) for arg in args):
        return _fold(op, *args)
    first, last = args[0], args[-1]
    if op in _DIVISIONS and is_constant(last, 0):
        raise LayoutError(f"division by zero in {op}({first}, 0)")
    if op in _ZERO_IF_FIRST_IS and is_constant(first, 0):
        return 0
    if op in ("mod", "trunc_rem") and (is_constant(last, 1) or is_constant(last, -1)):
        return 0
    if op == "where":
        outcomes = [args[1] if first else last] if is_static(first) else args[1:]
        outcome = outcomes[0]
        return outcome if is_static(outcome) and is_constant(outcomes[-1], outcome) else None
    for arg in filter(is_static, args):
        if op in _ZERO_IF_EITHER_IS and not arg:
            return arg
        if op == ("logical_or" if arg else "logical_and"):
            return bool(arg)
    return None


def apply(op: str, *args: Integer) -> Integer:
    """One of `OPERATIONS` on any mix of static, known and foreign integers."""
    result = static_result(op, *args)
    if result is not None:
        return result
    if op == "where" and is_static(args[0]):
        return args[1] if args[0] else args[2]
    operands: list[Integer] = [arg.value if isinstance(arg, Dynamic) else arg for arg in args]
    foreign = [operand for operand in operands if not is_static(operand)]
    if not foreign:
        return Dynamic(_fold(op, *operands))
    # Layouts compare foreign leaves by identity, so `n * 1` has to be `n` itself.
    if op in _RIGHT_IDENTITY and is_constant(args[1], _RIGHT_IDENTITY[op]):
        return args[0]
    if op in _LEFT_IDENTITY and is_constant(args[0], _LEFT_IDENTITY[op]):
        return args[1]
    return _OPERATORS[op](*operands) if op in _OPERATORS else foreign[0].apply(op, *operands)


def add(a: Integer, b: Integer) -> Integer:
    return apply("add", a, b)


def mul(a: Integer, b: Integer) -> Integer:
    return apply("mul", a, b)


def floordiv(a: Integer, b: Integer) -> Integer:
    return apply("floordiv", a, b)


def ceil_div(a: Integer, b: Integer) -> Integer:
    """`a / b` rounded up, for a positive `b`."""
    if known(b) == 0:
        raise LayoutError(f"division by zero in ceil_div({a}, 0)")
    return floordiv(add(a, apply("sub", b, 1)), b)
