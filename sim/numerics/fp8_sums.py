"""How tensor cores add up FP8 products, which differs from card to card.

They add a block of products and the accumulator in one step. Each term is aligned to the largest and cut toward zero,
the terms are added exactly, and the sum is cut toward zero again. Every cut loses in the same direction, so where few
bits are kept, a long sum of terms with one sign falls further and further short.

The model is Khattak and Mikaitis's (arXiv:2512.07004). `docs/simulator.md` says what each row rests on.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from turnout.sim.numerics.dtypes import Array, DType

_OF_ZERO = -1000  # Below any other exponent, so that a zero never decides the alignment.
_LEAST = -100  # No FP8 product is nearly so small, and the scale for it still fits an f32.
_CARRY_BITS = 8  # A product is below 4, and a block has at most 33 terms.


class Adder(NamedTuple):
    """The adder of one kind of tensor core."""

    block: int
    """How many products it adds in one step. An instruction with more chains its steps, in order of k."""
    term_bits: int
    """The bits that each term keeps, below the largest term's leading one."""
    sum_bits: int
    """The bits of fraction that the sum keeps. An f32 has 23."""

    def multiply_add(self, a: Array, a_type: DType, b: Array, b_type: DType, accumulator: Array) -> Array:
        """`a @ b.T + accumulator`. All three hold f32, and may have the same batch axes in front."""
        a, b = (np.ascontiguousarray(np.moveaxis(x, -1, 0)) for x in (a, b))
        a_exponents, b_exponents = _exponents(a, a_type), _exponents(b, b_type)
        for start in range(0, len(a), self.block):
            k = slice(start, start + self.block)
            # These are (k, ..., rows, columns). A product is not normalised, so its exponent is its factors' sum.
            products = a[k, ..., :, None] * b[k, ..., None, :]
            exponents = a_exponents[k, ..., :, None] + b_exponents[k, ..., None, :]
            accumulator = self._add(products, exponents.max(axis=0), accumulator)
        return accumulator

    def _add(self, products: Array, largest_exponent: Array, accumulator: Array) -> Array:
        largest_exponent = np.maximum(largest_exponent, _exponents(accumulator, accumulator.dtype))
        scale = np.ldexp(np.float32(1), self.term_bits - np.maximum(largest_exponent, _LEAST))

        # Scaled and cut, each term is an integer, and `exact` is wide enough to add them all without rounding.
        exact = np.float32 if self.term_bits + _CARRY_BITS <= 24 else np.float64
        products *= scale
        total = np.trunc(products, out=products).sum(axis=0, dtype=exact) + np.trunc(accumulator * scale)
        return _cut(total / scale, self.sum_bits)


ADA = Adder(block=16, term_bits=13, sum_bits=13)
HOPPER = Adder(block=32, term_bits=13, sum_bits=13)
RTX_BLACKWELL = Adder(block=32, term_bits=25, sum_bits=23)

# By compute capability. On a card that is not here, ptxas widens the operands of an FP8 `mma` to f16.
MMA_ADDERS = {89: ADA, 120: RTX_BLACKWELL, 121: RTX_BLACKWELL}


def _exponents(values: Array, stored_as: DType) -> Array:
    """A subnormal value has the least exponent of the type that it is stored as."""
    least = ml_dtypes.finfo(stored_as).minexp  # type: ignore[no-untyped-call]
    exponents = np.maximum(np.frexp(values)[1] - 1, least)
    return np.where(values == 0, _OF_ZERO, exponents).astype(np.int16)


def _cut(values: Array, fraction_bits: int) -> Array:
    """Toward zero, and as f32."""
    dropped = np.finfo(values.dtype).nmant - fraction_bits
    bits = values.view(f"u{values.itemsize}") >> dropped << dropped
    cut: Array = bits.view(values.dtype).astype(np.float32, copy=False)
    return cut
