"""Hopper's FP8 accumulator, on sums that can be worked out by hand."""

import numpy as np
import pytest

from turnout.sim.dtypes import DTYPES
from turnout.sim.short_sums import multiply_add


def summed(terms, accumulator, kind="e4m3"):
    """`terms` has the two factors of each product. The rest of the 32 are zero."""
    a, b = np.zeros((2, 1, 32), np.float32)
    a[0, : len(terms)], b[0, : len(terms)] = zip(*terms)
    return multiply_add(a, DTYPES[kind], b, DTYPES[kind], np.float32([[accumulator]])).item()


@pytest.mark.parametrize(
    ("terms", "accumulator", "want"),
    [
        ([(1, 1)] * 32, 2**13, 2**13 + 32),  # The last bit that is kept is worth 1.
        ([(1, 1)] * 32, 2**14, 2**14),  # Now it is worth 2, and each term is cut on its own.
        ([(-1.5, 1)] * 32, 2**13, 2**13 - 32),  # toward zero, and not downward
        ([(0, 448)], 1 + 2**-13 + 2**-14, 1 + 2**-13),  # The accumulator is cut too, and a zero has no exponent.
        ([(1, 1), (1, 1)], 2**14 - 1, 2**14),  # A sum that carries loses its last bit.
        ([(1.5, 1.5), (-1.5, 1.5), (2**-6, 2**-7)], 0, 2**-13),  # 2.25 counts as 1.5 x 1.5, with exponent 0.
        ([(2**-9, 256), (-(2**-9), 256), (2**-6, 2**-6)], 0, 0),  # A subnormal counts as 2^-6.
    ],
)
def test_terms_are_cut_to_thirteen_bits_below_the_largest(terms, accumulator, want):
    assert summed(terms, accumulator) == want


def test_e5m2_has_its_own_least_exponent():
    assert summed([(2**-9, 256), (-(2**-9), 256), (2**-6, 2**-6)], 0, "e5m2") == 2**-12


def test_nan_and_infinity_pass_through():
    with np.errstate(all="ignore"):
        assert np.isnan(summed([(np.nan, 0)], 1)) and np.isnan(summed([(1, 1)], np.nan))
        assert summed([(448, 448)], -np.inf) == -np.inf
