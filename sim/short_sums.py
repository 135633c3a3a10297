"""How Hopper's tensor cores add up FP8 products: in 13 bits of fraction, cut toward zero.

Khattak and Mikaitis describe this in arXiv:2512.07004, and matched it to an H100 bit for bit. Every cut loses in the
same direction, so a long sum of terms with one sign falls further and further short.
"""

import ml_dtypes
import numpy as np

from turnout.sim.dtypes import Array, DType

FRACTION_BITS = 13
_KEPT_BITS = np.uint32(0xFFFF_FFFF << (23 - FRACTION_BITS) & 0xFFFF_FFFF)  # of an f32
_OF_ZERO = -1000  # Below any other exponent, so that a zero never decides the alignment.
_LEAST = -100  # No FP8 product is nearly so small, and the scale for it still fits an f32.


def multiply_add(a: Array, a_type: DType, b: Array, b_type: DType, accumulator: Array) -> Array:
    """`a @ b.T + accumulator` as one instruction computes it. All three hold f32, and a row of `a` has 32 values."""
    # These are (k, rows, columns). A product is not normalised, so its exponent is the sum of its factors'.
    products = a.T[:, :, None] * b.T[:, None, :]
    exponents = _exponents(a, a_type).T[:, :, None] + _exponents(b, b_type).T[:, None, :]

    largest = np.maximum(exponents.max(axis=0), _exponents(accumulator, accumulator.dtype))
    scale = np.ldexp(np.float32(1), FRACTION_BITS - np.maximum(largest, _LEAST))

    # Scaled and cut, each term is an integer below 2^15, so f32 adds all 33 exactly.
    products *= scale
    aligned = np.trunc(products, out=products).sum(axis=0) + np.trunc(accumulator * scale)
    total = aligned / scale
    cut: Array = (total.view(np.uint32) & _KEPT_BITS).view(np.float32)
    return cut


def _exponents(values: Array, stored_as: DType) -> Array:
    """A subnormal value has the least exponent of the type that it is stored as."""
    least = ml_dtypes.finfo(stored_as).minexp  # type: ignore[no-untyped-call]
    exponents = np.maximum(np.frexp(values)[1] - 1, least)
    return np.where(values == 0, _OF_ZERO, exponents).astype(np.int16)
