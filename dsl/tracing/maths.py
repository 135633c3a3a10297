"""The math functions. Those that the hardware lacks are written here in terms of those that it has."""

import functools
import math
from collections.abc import Callable, Sequence

from turnout.dsl.dtypes import f32
from turnout.dsl.tracing.functions import minimum, where
from turnout.dsl.tracing.operands import operand
from turnout.dsl.tracing.tiles import Number, Tile, pointwise, tile_of

# Least-squares fits: erf(x) / x in x * x up to 1, and log2(1 - erf(x)) in x - 1 from there to 4.
_ERF_NEAR = (1.12837917, -0.376126298, 0.112836345, -0.0268560629, 0.00519294254, -0.000805359227, 8.00626665e-05)
_ERF_FAR = (-2.66841673, -3.80722349, -1.21636993, -0.0598489002, 0.0142346248, -0.00261195133, 0.000262447378)
_TURN = 6.2831854820251465  # 2 pi, rounded to f32
_LARGEST_ANGLE = 2.0**24  # Past it, neighbouring floats are a third of a turn apart, and turns are miscounted.


def _in_f32(function: Callable[[Tile], Tile]) -> Callable[[Number], Tile]:
    """A narrower float is widened first, and rounded once at the end."""

    @functools.wraps(function)
    def wrapped(x: Number) -> Tile:
        given = tile_of(operand(x))
        result = function(given.to(f32))
        return result.to(given.dtype) if given.dtype.kind == "float" else result

    return wrapped


def _polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    """By Horner's rule. The constant term comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _within_a_turn(x: Tile) -> Tile:
    """The hardware's sine and cosine are accurate only near zero. Past `_LARGEST_ANGLE` this gives NaN."""
    turns = floor(pointwise("fma", x, 0.5 / math.pi, 0.5))
    rest = pointwise("fma", turns, -_TURN, x)  # Exact: the product is not rounded, and the difference is small.
    rest = pointwise("fma", turns, _TURN - 2 * math.pi, rest)
    return where(abs(x) <= _LARGEST_ANGLE, rest, math.nan)


def floor(x: Number) -> Tile:
    """The greatest whole number that is not above `x`, as a float."""
    return pointwise("floor", x)


def ceil(x: Number) -> Tile:
    """The least whole number that is not below `x`, as a float."""
    return _in_f32(lambda x: -floor(-x))(x)


def round(x: Number) -> Tile:
    """The nearest whole number, as a float. Of two that are as near, the even one."""
    return pointwise("round", x)


def exp2(x: Number) -> Tile:
    """2 to the power `x`. It is one instruction, so fold `log2(e)` into a scale and prefer this to `exp`."""
    return pointwise("exp2", x)


def log2(x: Number) -> Tile:
    """The logarithm to base 2."""
    return pointwise("log2", x)


def sqrt(x: Number) -> Tile:
    """The square root."""
    return pointwise("sqrt", x)


def rsqrt(x: Number) -> Tile:
    """1 / sqrt(x), in one instruction."""
    return pointwise("rsqrt", x)


def tanh(x: Number) -> Tile:
    """The hyperbolic tangent, by the hardware's approximation."""
    return pointwise("tanh", x)


@_in_f32
def exp(x: Tile) -> Tile:
    """e to the power `x`."""
    return exp2(x * math.log2(math.e))


@_in_f32
def log(x: Tile) -> Tile:
    """The natural logarithm."""
    return log2(x) * math.log(2)


@_in_f32
def log1p(x: Tile) -> Tile:
    """log(1 + x). Near 0, where the hardware's logarithm has few good digits, it is the series of 2 atanh."""
    ratio = x / (x + 2)
    series = ratio * _polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
    return where(abs(ratio) < 0.18, series, log(x + 1))


@_in_f32
def sin(x: Tile) -> Tile:
    """The sine of an angle in radians. Past 2 ** 24 in magnitude it is NaN."""
    return pointwise("sin", _within_a_turn(x))


@_in_f32
def cos(x: Tile) -> Tile:
    """The cosine of an angle in radians. Past 2 ** 24 in magnitude it is NaN."""
    return pointwise("cos", _within_a_turn(x))


@_in_f32
def sigmoid(x: Tile) -> Tile:
    """1 / (1 + exp(-x))."""
    return pointwise("reciprocal", exp2(x * -math.log2(math.e)) + 1)


@_in_f32
def erf(x: Tile) -> Tile:
    """The error function, as an exact GELU needs."""
    far = 1 - exp2(_polynomial(minimum(abs(x), 4.0) - 1, _ERF_FAR))
    return where(abs(x) > 1, where(x < 0, -far, far), x * _polynomial(x * x, _ERF_NEAR))
