"""Checks of softmax and the norms against float64, on any device."""

import torch
from torch.nn import functional

from turnout import ops
from turnout.kernels.rows.axes import MOST_IN_A_BLOCK, SHAPES

# Of each element, on top of half a unit in its last place.
SLACK = {"atol": 2e-5, "rtol": 2e-5}
HALF_A_UNIT = {torch.float16: 2**-11, torch.bfloat16: 2**-8, torch.float32: 0}
DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32, "f16": torch.float16}

POWERS_OF_TWO = [width for width in SHAPES if width.bit_count() == 1]

# (branch, width, whether the length is odd, dtype). Within one block the branches are alike, and take turns.
ON_CARDS = [
    (arch, width, number % 2 == 1, list(DTYPES)[number // 2 % 3])
    for number, width in enumerate(POWERS_OF_TWO)
    for arch in (("sm90", "sm80", "sm86") if width > MOST_IN_A_BLOCK else [("sm80", "sm86", "sm90")[number % 3]])
]
# A width between powers of two, the longest row that a cluster holds, and one that it streams.
ON_CARDS += [("sm90", 5120, False, "bf16"), ("sm90", 294912, False, "bf16"), ("sm90", 400_000, False, "f16")]
ON_CARDS += [(later, *case) for arch, *case in ON_CARDS if arch == "sm86" for later in ("sm89", "sm120")]


def assert_rounded(got, want, dtype, atol=SLACK["atol"]):
    assert got.dtype == dtype and got.is_contiguous()
    rtol = SLACK["rtol"] + HALF_A_UNIT[dtype]
    torch.testing.assert_close(got.double(), want, atol=atol, rtol=rtol, equal_nan=True)


def check_softmax(x, dim=-1):
    assert_rounded(ops.softmax(x, dim), x.double().softmax(dim), x.dtype, 4e-8 if x.dtype == torch.float16 else 1e-30)


def check_norms(x, weight=None, bias=None, residual=None, atol=SLACK["atol"]):
    summed = x.double() if residual is None else x.double() + residual
    exact = [None if vector is None else vector.double() for vector in (weight, bias)]
    for norm, vectors, want in [
        (ops.rms_norm, [weight], functional.rms_norm(summed, x.shape[-1:], exact[0], 1e-5)),
        (ops.layer_norm, [weight, bias], functional.layer_norm(summed, x.shape[-1:], *exact, 1e-5)),
    ]:
        out, kept = norm(x, *vectors, 1e-5, residual=residual, prenorm=True)
        assert_rounded(out, want, x.dtype, atol)
        if residual is not None:
            assert_rounded(kept, summed, residual.dtype)


def check_all(rows, n, dtype, device="cpu", residual=False):
    x, other, vectors = (torch.randn(shape, dtype=dtype, device=device) for shape in ((rows, n), (rows, n), (2, n)))
    check_softmax(x * 3)
    check_norms(x + 1, *vectors, other if residual else None, atol=2e-5 if n > 4 else 2e-4)
