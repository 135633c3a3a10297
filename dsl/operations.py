"""What each pointwise operation means.

The reference interpreter, the constant folder and the runtime's formulas all evaluate through this table. Each
function takes Python numbers, NumPy scalars or arrays.

A function that can be written with these needs no row: add it to `tracing/maths.py`, as `sigmoid` is, and export it
from `turnout`. One that is an instruction of its own also needs a row here, and its spelling in
`lowering/emit/expressions.py`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from turnout.dsl.dtypes import DType

NUMBERS = ("float", "int")
BITS = ("int", "bool")
ANY = ("float", "int", "bool")


class Operation(NamedTuple):
    evaluate: Callable[..., Any]
    arity: int
    kinds: tuple[str, ...]  # the kinds of dtype that it accepts
    symbol: str = ""  # Python's operator, if it has one


def _fused_multiply_add(a: Any, b: Any, c: Any) -> Any:
    return np.float32(np.float64(a) * b + c)


def _divide_by_reciprocal(value: Any, reciprocal: Any, shift: Any) -> Any:
    """A division as a multiplication and a shift. The reciprocal is unsigned, and comes as the i32 of its bits."""
    if isinstance(reciprocal, np.ndarray):
        reciprocal = reciprocal.astype(np.int64)
    return (value * (reciprocal + 2**32)) >> (31 + shift)


def _high_half(a: Any, b: Any) -> Any:
    """Of the product of two integers of 32 bits."""
    if isinstance(a, int):
        return a * b >> 32
    wide = np.int64 if a.dtype.kind == "i" else np.uint64
    return a.astype(wide) * b.astype(wide) >> 32


def _pick_bytes(low: Any, high: Any, selector: Any) -> Any:
    """Each of the selector's four hexadecimal digits, from 0 to 7, picks one of the two words' eight bytes."""
    both = np.int64(high) << 32 | np.int64(low) & 0xFFFF_FFFF
    picked = sum((both >> 8 * (selector >> 4 * n & 7) & 0xFF) << 8 * n for n in range(4))
    return np.asarray(picked).astype(np.int32)


COMPARISONS = {
    "lt": Operation(operator.lt, 2, NUMBERS, "<"),
    "le": Operation(operator.le, 2, NUMBERS, "<="),
    "gt": Operation(operator.gt, 2, NUMBERS, ">"),
    "ge": Operation(operator.ge, 2, NUMBERS, ">="),
    "eq": Operation(operator.eq, 2, ANY, "=="),
    "ne": Operation(operator.ne, 2, ANY, "!="),
}
OPERATIONS = COMPARISONS | {
    "add": Operation(operator.add, 2, NUMBERS, "+"),
    "sub": Operation(operator.sub, 2, NUMBERS, "-"),
    "mul": Operation(operator.mul, 2, NUMBERS, "*"),
    "div": Operation(np.divide, 2, ("float",), "/"),
    "floordiv": Operation(operator.floordiv, 2, ("int",), "//"),
    "mod": Operation(operator.mod, 2, ("int",), "%"),
    "rounded_mul": Operation(operator.mul, 2, ("float",)),  # never fused into a sum
    "shl": Operation(operator.lshift, 2, ("int",), "<<"),
    "shr": Operation(operator.rshift, 2, ("int",), ">>"),
    "and": Operation(operator.and_, 2, BITS, "&"),
    "or": Operation(operator.or_, 2, BITS, "|"),
    "xor": Operation(operator.xor, 2, BITS, "^"),
    "not": Operation(np.invert, 1, BITS, "~"),
    "neg": Operation(operator.neg, 1, NUMBERS, "-"),
    "abs": Operation(abs, 1, NUMBERS),
    # As in PTX, a NaN loses to a number in `min` and `max`, and wins in the two that name it.
    "min": Operation(np.fmin, 2, NUMBERS),
    "max": Operation(np.fmax, 2, NUMBERS),
    "min_nan": Operation(np.minimum, 2, ("float",)),
    "max_nan": Operation(np.maximum, 2, ("float",)),
    "where": Operation(np.where, 3, ANY),
    "cast": Operation(lambda value: value, 1, ANY),
    "bitcast": Operation(lambda value: value, 1, NUMBERS),  # The result's dtype says what the bits then mean.
    "mulhi": Operation(_high_half, 2, ("int",)),
    "pick_bytes": Operation(_pick_bytes, 3, ("int",)),
    "fma": Operation(_fused_multiply_add, 3, ("float",)),
    "floor": Operation(np.floor, 1, ("float",)),
    "round": Operation(np.rint, 1, ("float",)),
    "exp2": Operation(np.exp2, 1, ("float",)),
    "log2": Operation(np.log2, 1, ("float",)),
    "sqrt": Operation(np.sqrt, 1, ("float",)),
    "rsqrt": Operation(lambda value: 1 / np.sqrt(value), 1, ("float",)),
    "tanh": Operation(np.tanh, 1, ("float",)),
    "reciprocal": Operation(np.reciprocal, 1, ("float",)),
    "sin": Operation(np.sin, 1, ("float",)),
    "cos": Operation(np.cos, 1, ("float",)),
    # Only lowering makes the rest.
    # "floordiv" and "mod", where it has proved that neither operand is negative.
    "udiv": Operation(operator.floordiv, 2, ("int",)),
    "umod": Operation(operator.mod, 2, ("int",)),
    "by_reciprocal": Operation(_divide_by_reciprocal, 3, ("int",)),
    # Its operand, as a run-time value even where Python knows it while CuTe traces.
    "at_run_time": Operation(lambda value: value, 1, ("int",)),
    # The sign bit, in a form that the backend cannot see through, and so cannot hoist out of a loop.
    "hidden_sign": Operation(lambda value: value < 0, 1, ("int",)),
    # Zero for every value, by a sum that the backend cannot see through.
    "hidden_zero": Operation(lambda value: value & 0, 1, ("int",)),
    # The lesser if both are read as unsigned. The second is not negative.
    "unsigned_min": Operation(lambda a, b: np.where((a < 0) | (a > b), b, a), 2, ("int",)),
    # A word whose bits are set from this one up, and so none from 32 on. The operand is not negative.
    "ones_from": Operation(lambda first: -1 << np.minimum(first, 32).astype(np.int64), 1, ("int",)),
    # Arithmetic on 16-bit floats as they are, two to an instruction.
    **{f"{op}_halves": Operation(getattr(operator, op), 2, ("float",)) for op in ("add", "sub", "mul")},
    # These two run only on the host.
    "bit_length": Operation(int.bit_length, 1, ("int",)),
    "gcd": Operation(math.gcd, 2, ("int",)),
}


IN_PAIRS = ("add_halves", "sub_halves", "mul_halves")


def integer_range(dtype: DType) -> range:
    """The values that an integer dtype holds."""
    count = 1 << dtype.bits
    return range(-count // 2, count // 2) if dtype.signed else range(count)


def wrapped(value: int, dtype: DType) -> int:
    """The integer of this dtype that has the same low bits."""
    held = integer_range(dtype)
    return (value - held.start) % (held.stop - held.start) + held.start


def exact_integer(op: str, dtype: DType, operands: Sequence[Any]) -> int:
    """An operation on Python's integers, before any wrapping. Where Python has no result, this is NumPy's."""
    last = operands[-1]
    if op in ("floordiv", "mod", "udiv", "umod") and last == 0:
        return 0
    if op in ("shl", "shr") and not 0 <= last < dtype.bits:
        return -1 if op == "shr" and operands[0] < 0 else 0  # Every bit is shifted out.
    if op == "cast" and isinstance(last, np.floating):  # As on the card, it saturates, and NaN gives 0.
        held = integer_range(dtype)
        return max(held[0], min(int(np.nan_to_num(np.float64(last))), held[-1]))
    return int(OPERATIONS[op].evaluate(*operands))


def reinterpreted(value: Any, dtype: DType) -> Any:
    """The scalar of this dtype that has the same bits. A float comes as NumPy's, and an integer as Python's."""
    if dtype.kind == "int":
        return int(value.view(dtype.numpy))
    return np.array(value % (1 << dtype.bits), f"u{dtype.bytes}").view(dtype.numpy)[()]


def saturated(value: Any, dtype: DType) -> Any:
    """A value cut to the dtype's largest number, if conversions to that dtype saturate. It is not yet rounded."""
    limit = dtype.saturates_at
    return np.clip(np.float32(value), -limit, limit) if limit else value


def as_scalar(value: Any, dtype: DType) -> Any:
    """Rounds a result to its type. Integers stay exact, so that the host can see one that does not fit."""
    if dtype.kind == "float":
        return dtype.numpy.type(saturated(value, dtype))
    return int(value) if dtype.kind == "int" else bool(value)
