"""Mistakes in an axis or a signature show when the kernel is defined."""

from typing import Annotated

import pytest

import turnout as tn
from turnout.dsl.errors import KernelError

NAMES = {
    "tn": tn,
    "Annotated": Annotated,
    "X": Annotated[tn.Out, tn.f32, "n"],
    "D": tn.Switch("dtype", tn.f16, tn.f32),
    "W": tn.Switch("width", 64, 128, pick=lambda x: x.shape[0]),
    "M": tn.Switch("mask", "none", "causal"),
}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tn.Switch("head dim", 64), "a name that is a Python identifier"),
        (lambda: tn.Switch("arch", 80), "other than 'arch'"),
        (lambda: tn.Switch("a"), "needs values"),
        (lambda: tn.Switch("a", [1, 2]), "needs values that are flags, integers, strings or dtypes"),
        (lambda: tn.Switch("a", 1, "1"), "lists a value twice"),
        (lambda: tn.Switch("a", "row major"), "must be one word"),
        (lambda: tn.Switch("a", ""), "must be one word"),
        (lambda: tn.Switch("a", 1, 2, opt_in=True), "needs an off value"),
        (lambda: tn.Flag("a", pick=True), "must be a function"),
        (lambda: tn.Strides(align=32), "aligns to 1, 2, 4, 8 or 16 bytes"),
        (lambda: tn.Strides(align=16.0), "aligns to 1, 2, 4, 8 or 16 bytes"),
        (lambda: tn.kernel(tn.Schedule()), "a schedule goes in as schedule="),
    ],
)
def test_axes(make, message):
    with pytest.raises(KernelError, match=message):
        make()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("x", "x needs an annotation"),
        ("x: [tn.In, tn.f32]", "x needs an annotation"),
        ("x: 'Missing'", "name 'Missing' is not defined"),
        ("n: int", "at least one tensor"),
        ("*x: X", "an ordinary or a keyword-only parameter"),
        ("x: Annotated[tn.In, 'n']", "x needs a dtype after tn.In"),
        ("x: Annotated[tn.In, tn.f32, 0]", "a dimension of x must be"),
        ("x: Annotated[tn.In, tn.f32, 'n', tn.Strides(unit='m')]", "x has no dimension 'm'"),
        ("x: X, n: int = 2.5", "the default of n must be a number that fits i32, not 2.5"),
        ("x: X, n: int = 2**31", "the default of n must be a number that fits i32"),
        ("x: X, s: float = 'one'", "the default of s must be a number that fits f32"),
        ("x: X, *, m: Annotated[str, M]", "the parameter for axis mask must have that name, not m"),
        ("x: X, *, mask: Annotated[str, M] = 'local'", "axis mask has no value 'local'"),
        ("x: X, *, width: Annotated[int, W] = 64", "select axis width, so its default would never be used"),
        ("x: Annotated[tn.In, D], *, dtype: Annotated[object, D] = 'f16'", "its default would never be used"),
        ("x: Annotated[tn.In, D], dtype: int", "dtype names both an argument and an axis"),
        ("x: Annotated[tn.In, D], y: Annotated[tn.In, tn.Switch('dtype', tn.f16)]", "two different axes are named"),
        ("a: tn.Schedule, b: tn.Schedule, x: X", "a and b both take the schedule"),
    ],
)
def test_signatures(parameters, message):
    with pytest.raises(KernelError, match=f"^user.py:1: in the signature of f: .*{message}"):
        exec(compile(f"@tn.kernel\ndef f({parameters}): pass", "user.py", "exec"), dict(NAMES))
