"""Whether a product is fused into a sum follows from how values flow, and never from their names."""

from typing import Annotated

import numpy as np
import pytest

import turnout as tn

X = np.float32(1 + 2**-12)  # Its square is 1 + 2^-11 + 2^-24, and rounding takes the last term away.
LAST_TERM = 2**-24


def unnamed(x, y):
    return x * x - y


def named(x, y):
    square = x * x
    return square - y


def on_the_right(x, y):
    square = x * x
    return -(y - square)


def after_a_long_expression(x, y):
    return abs(abs(abs(abs(abs(abs(abs(abs(x)))))))) * abs(abs(abs(abs(abs(abs(abs(abs(x)))))))) - y


def as_the_argument_of_vjp(x, y):
    return tn.vjp(lambda square: square - y, x * x)[0]


def used_twice(x, y):
    square = x * x
    return tn.minimum(square - y, square)


def rounded(x, y):
    return tn.rounded_mul(x, x) - y


FUSED = unnamed, named, on_the_right, after_a_long_expression, as_the_argument_of_vjp
ROUNDED = used_twice, rounded


@pytest.mark.parametrize("shape", [(), (32,)], ids=["scalars", "tiles"])
def test_which_products_are_rounded(shape):
    @tn.kernel
    def differences(given: Annotated[tn.In, tn.f32, 2, 32], out: Annotated[tn.Out, tn.f32, 7, 32]):
        for _ in tn.tiles(1):
            for row, spelling in enumerate(FUSED + ROUNDED):
                x, y = (tn.load(given[n] if shape else given[n, 0]) for n in (0, 1))
                tn.store(out[row], spelling(x, y))

    out = np.full((7, 32), np.nan, np.float32)
    differences(np.float32([[X] * 32, [X * X] * 32]), out)
    assert out[:, 0].tolist() == [LAST_TERM] * len(FUSED) + [0] * len(ROUNDED)
