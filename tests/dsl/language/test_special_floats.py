"""NaN, the sign of zero and literals behave as in NumPy and torch."""

import math
from typing import Annotated

import ml_dtypes
import numpy as np
import pytest

import turnout as tn

EXTREMES = [
    (tn.minimum, np.minimum),
    (tn.maximum, np.maximum),
    (tn.fmin, np.fmin),
    (tn.fmax, np.fmax),
    (lambda x, y: tn.clamp(x, -1.0, 1.0), lambda x, y: np.clip(x, -1, 1)),
    (lambda x, y: tn.clamp(0.5, x, y), lambda x, y: np.clip(0.5, x, y)),
]


def test_a_nan_is_kept(backend):
    cases = [
        *EXTREMES,
        (lambda x, y: x.max(axis=1), lambda x, y: x.max(axis=1, keepdims=True)),
        (lambda x, y: x.min(axis=0), lambda x, y: x.min(axis=0)),
        (lambda x, y: tn.scan(tn.maximum, x, axis=1), lambda x, y: np.maximum.accumulate(x, axis=1)),
    ]

    @tn.kernel
    def extremes(
        x: Annotated[tn.In, tn.f32, 8, 64],
        y: Annotated[tn.In, tn.f32, 8, 64],
        out: Annotated[tn.Out, tn.f32, "n", 8, 64],
    ):
        for _ in tn.tiles(1):
            for number, (case, _) in enumerate(cases):
                tn.store(out[number], case(tn.load(x), tn.load(y)))

    x, y = np.random.default_rng(0).standard_normal((2, 8, 64), np.float32)
    x[1, 0] = x[2, 37] = x[7, 63] = y[2, 37] = y[4, 5] = np.nan
    out = np.zeros((len(cases), 8, 64), np.float32)
    extremes(x, y, out)
    np.testing.assert_array_equal(out, [np.broadcast_to(want(x, y), x.shape) for _, want in cases])


@pytest.mark.parametrize("pair", [(math.nan, 2.0), (2.0, math.nan), (math.nan, math.nan), (1.0, 2.0), (2, 1)])
def test_python_numbers_treat_nan_as_tiles_do(pair):
    np.testing.assert_array_equal([ours(*pair) for ours, _ in EXTREMES], [want(*pair) for _, want in EXTREMES])


def test_a_literal_is_compared_in_its_tile_s_dtype(backend):
    cases = [lambda x: x == 0.1, lambda x: x != 0.1, lambda x: x <= 0.1, lambda x: 0.3 < x, lambda x: x >= 2049]  # noqa: SIM300

    @tn.kernel
    def compare(
        halves: Annotated[tn.In, tn.f16, 8],
        brains: Annotated[tn.In, tn.bf16, 8],
        out: Annotated[tn.Out, tn.i32, 2, "n", 8],
    ):
        for _ in tn.tiles(1):
            for row, x in enumerate((halves, brains)):
                for number, case in enumerate(cases):
                    tn.store(out[row, number], case(tn.load(x)).to(tn.i32))

    values = np.array([0.1, 0.3, 2049, 0.0999, 0.31, 0, np.inf, np.nan])
    out = np.zeros((2, len(cases), 8), np.int32)
    compare(values.astype(np.float16), values.astype(ml_dtypes.bfloat16), out)
    np.testing.assert_array_equal(out[0], [case(values.astype(np.float16)) for case in cases])
    np.testing.assert_array_equal(out[:, 0, 0], 1)
    np.testing.assert_array_equal(out[:, 3, 1], 0)


def test_a_literal_beyond_e4m3_is_not_saturated_in_a_comparison(reference, monkeypatch):
    monkeypatch.setenv("TURNOUT_ARCH", "90")

    @tn.kernel
    def compare(x: Annotated[tn.In, tn.e4m3, 16], out: Annotated[tn.Out, tn.i32, 2, 16]):
        for _ in tn.tiles(1):
            tn.store(out[0], (tn.load(x) < 1000).to(tn.i32))
            tn.store(out[1], (tn.load(x) == 0.1).to(tn.i32))

    out = np.zeros((2, 16), np.int32)
    compare(np.array([448, 0.1] * 8).astype(ml_dtypes.float8_e4m3fn), out)
    np.testing.assert_array_equal(out, [[1] * 16, [0, 1] * 8])


def test_folding_keeps_the_sign_of_zero(backend):
    cases = [
        lambda v: v * 0.0,
        lambda v: v * -0.0,
        lambda v: v * 0.0 + 0.0,
        lambda v: v * 0.0 + -0.0,
        lambda v: v * 0.0 - 0.0,
        lambda v: 0.0 - v * 0.0,
        lambda v: -(v * 0.0),
        lambda v: -(v - v),
    ]

    @tn.kernel
    def zeros(
        x: Annotated[tn.In, tn.f32, 4],
        tiles: Annotated[tn.Out, tn.f32, "n", 4],
        scalars: Annotated[tn.Out, tn.f32, "n", 4],
        given: tn.f32,
    ):
        on_host = [case(given) for case in cases]
        for _ in tn.tiles(1):
            for number, case in enumerate(cases):
                tn.store(tiles[number], 1 / case(tn.load(x)))
                for column, zero in enumerate((case(tn.load(x[0])), case(given), case(tn.full((), 1.0)))):
                    tn.store(scalars[number, column], 1 / zero)
                tn.store(scalars[number, 3], 1 / on_host[number])

    x = np.float32([1, -1, 2, -3])
    tiles, scalars = np.zeros((2, len(cases), 4), np.float32)
    zeros(x, tiles, scalars, -1.0)
    with np.errstate(divide="ignore"):
        np.testing.assert_array_equal(tiles, [1 / case(x) for case in cases])
        np.testing.assert_array_equal(scalars, [1 / case(np.float32([1, -1, 1, -1])) for case in cases])
