"""The adders of FP8 tensor cores, on sums that can be worked out by hand."""

import numpy as np
import pytest

from turnout.sim.numerics.dtypes import DTYPES
from turnout.sim.numerics.fp8_sums import ADA, HOPPER, RTX_BLACKWELL


def summed(terms, accumulator, kind="e4m3", adder=HOPPER):
    """`terms` has the two factors of each product. The rest of the 32 are zero."""
    a, b = np.zeros((2, 1, 32), np.float32)
    a[0, : len(terms)], b[0, : len(terms)] = zip(*terms)
    return adder.multiply_add(a, DTYPES[kind], b, DTYPES[kind], np.float32([[accumulator]])).item()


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


@pytest.mark.parametrize(
    ("adder", "terms", "accumulator", "want"),
    [
        (ADA, [(1, 1)] * 32, 2**14, 2**14),
        # Ada adds the second sixteen products to the sum of the first, by which time the large ones have cancelled.
        (ADA, [(128, 128), (-128, 128), *[(0, 0)] * 14, (1, 1)], 0, 1),
        (HOPPER, [(128, 128), (-128, 128), *[(0, 0)] * 14, (1, 1)], 0, 0),
        (RTX_BLACKWELL, [(1, 1)] * 32, 2**25, 2**25 + 32),  # Terms keep two more bits than an f32 has.
        (RTX_BLACKWELL, [(1, 1)] * 32, 2**26, 2**26),
        (RTX_BLACKWELL, [(1, 1)] * 3, 2**25, 2**25),  # The sum is cut, where rounding would add 4.
    ],
)
def test_the_adders_of_mma(adder, terms, accumulator, want):
    assert summed(terms, accumulator, adder=adder) == want


@pytest.mark.parametrize("adder", [ADA, HOPPER, RTX_BLACKWELL])
def test_nan_and_infinity_pass_through(adder):
    with np.errstate(all="ignore"):
        assert np.isnan(summed([(np.nan, 0)], 1, adder=adder)) and np.isnan(summed([(1, 1)], np.nan, adder=adder))
        assert summed([(448, 448)], -np.inf, adder=adder) == -np.inf
