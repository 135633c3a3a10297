"""The derivative of each pointwise operation on floats, for `tn.vjp`.

An operation has one function for each operand. That takes `d`, the gradient of the result; `y`, the result; and the
operands. It gives that operand's gradient. Functions such as `tn.exp` are written with these, and so need no row.
"""

import math
from collections.abc import Callable

from turnout.dsl.tracing.functions import where
from turnout.dsl.tracing.tiles import Number, Tile, pointwise

Derivative = Callable[..., Tile]

WITHOUT_SLOPE = ("floor", "round", "bitcast")
"""These have a gradient of zero, as every integer and boolean has."""


def _times(d: Tile, slope: Number) -> Tile:
    """The chain rule. A zero stays zero even where the slope is infinite or NaN, which a product would not.

    That takes two more instructions for each element. A slope that all elements share is spared them: were it not
    finite, it would spoil the others anyway.
    """
    if not isinstance(slope, Tile) or (d.shape and not slope.shape):
        return d * slope
    return where(d == 0, 0.0, d * slope)


def _reciprocal(x: Number) -> Number:
    if isinstance(x, Tile):
        return pointwise("reciprocal", x)
    return 1 / x if x else math.copysign(math.inf, x)


def _if_chosen(d: Tile, y: Tile, x: Number, other: Number) -> Tile:
    """A minimum's or a maximum's gradient goes to the operand that it chose. As in torch, equal ones get half each."""
    return where(x == other, d * 0.5, where(y == x, d, 0.0))


_PRODUCT = (lambda d, y, a, b, *_: _times(d, b), lambda d, y, a, b, *_: _times(d, a))
_CHOICE = (lambda d, y, a, b: _if_chosen(d, y, a, b), lambda d, y, a, b: _if_chosen(d, y, b, a))

DERIVATIVES: dict[str, tuple[Derivative | None, ...]] = {
    "cast": (lambda d, y, x: d,),
    "neg": (lambda d, y, x: -d,),
    "abs": (lambda d, y, x: where(x > 0, d, where(x < 0, -d, 0.0)),),
    "add": (lambda d, y, a, b: d, lambda d, y, a, b: d),
    "sub": (lambda d, y, a, b: d, lambda d, y, a, b: -d),
    "mul": _PRODUCT,
    "rounded_mul": _PRODUCT,
    "fma": (*_PRODUCT, lambda d, y, a, b, c: d),
    "div": (lambda d, y, a, b: _times(d, _reciprocal(b)), lambda d, y, a, b: _times(d, -y / b)),
    "min": _CHOICE,
    "max": _CHOICE,
    "min_nan": _CHOICE,
    "max_nan": _CHOICE,
    "where": (None, lambda d, y, c, a, b: where(c, d, 0.0), lambda d, y, c, a, b: where(c, 0.0, d)),
    "exp2": (lambda d, y, x: _times(d, y * math.log(2)),),
    "log2": (lambda d, y, x: _times(d, _reciprocal(x * math.log(2))),),
    "sqrt": (lambda d, y, x: _times(d, 0.5 * pointwise("rsqrt", x)),),
    "rsqrt": (lambda d, y, x: _times(d, -0.5 * y * y * y),),
    "tanh": (lambda d, y, x: _times(d, 1 - y * y),),
    "reciprocal": (lambda d, y, x: _times(d, -y * y),),
    "sin": (lambda d, y, x: _times(d, pointwise("cos", x)),),
    "cos": (lambda d, y, x: _times(d, -pointwise("sin", x)),),
}
