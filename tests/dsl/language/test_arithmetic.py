"""Pointwise operations, reductions and dtypes give NumPy's results, in the interpreter and in compiled code."""

from typing import Annotated

import ml_dtypes
import numpy as np
import pytest

import turnout as tn

ANY = tn.Strides(unit=None)
RANDOM = np.random.default_rng(0)

INTEGER_CASES = [
    lambda a, b, n: a + b * 3 - n,
    lambda a, b, n: a // b,
    lambda a, b, n: a % b,
    lambda a, b, n: a // 8 + a % 8 * 1000,
    lambda a, b, n: a // 7 + a % 7 * 1000,
    lambda a, b, n: a // -4 + a % -4 * 1000,
    lambda a, b, n: a // n + a % n * 1000,
    lambda a, b, n: abs(a) // n + abs(a) % n * 1000,
    lambda a, b, n: abs(a) // abs(b) + abs(a) % 7 * 1000,
    lambda a, b, n: (a >> 2) ^ (b << 3) | (a & 5),
    lambda a, b, n: -a + ~b,
    lambda a, b, n: (a < b) + ((a == n) | ~(b >= 0)) * 2 + ((a > 0) ^ (b > 0)) * 4,
    lambda a, b, n: a**3,
]


def test_integers_follow_python(backend):
    @tn.kernel
    def integers(
        a: Annotated[tn.In, tn.i32, 128],
        b: Annotated[tn.In, tn.i32, 128],
        out: Annotated[tn.Out, tn.i32, "cases", 128],
        n: tn.i32,
    ):
        tn.require(n > 0, "n must be positive")
        for _ in tn.tiles(1):
            for number, case in enumerate(INTEGER_CASES):
                tn.store(out[number], case(tn.load(a), tn.load(b), n))

    a = np.arange(-64, 64, dtype=np.int32) * 9 + 5
    b = RANDOM.choice([-9, -2, -1, 1, 3, 16], 128).astype(np.int32)
    for n in (1, 5, 64, 641):
        out = np.zeros((len(INTEGER_CASES), 128), np.int32)
        integers(a, b, out, n)
        np.testing.assert_array_equal(out, [case(a, b, n) for case in INTEGER_CASES])


def test_division_by_a_host_value_is_exact_for_large_numbers(backend):
    @tn.kernel
    def divide(a: Annotated[tn.In, tn.i32, 128], out: Annotated[tn.Out, tn.i32, 128], n: tn.i32):
        tn.require(n > 0, "n must be positive")
        for _ in tn.tiles(1):
            tn.store(out, tn.maximum(tn.load(a), 0) // n)

    for n in (1, 2, 3, 7, 1000, 2**16 + 1, 2**30, 2**30 + 1, 2**31 - 1):
        top = (2**31 - 1) // n * n
        a = np.array([0, n - 1, n, top - 1, top, 2**31 - 1, *RANDOM.integers(0, 2**31, 122)], np.int32)
        out = np.zeros_like(a)
        divide(a, out, n)
        np.testing.assert_array_equal(out, a // n)


FLOAT_CASES = [
    (lambda x, y: x * y + 2 - x / y, lambda x, y: x * y + 2 - x / y),
    (lambda x, y: 1 - x * y, lambda x, y: 1 - x * y),
    (lambda x, y: tn.exp(x) + tn.exp2(-x), lambda x, y: np.exp(x) + np.exp2(-x)),
    (lambda x, y: tn.log(y) + tn.log2(y), lambda x, y: np.log(y) + np.log2(y)),
    (lambda x, y: tn.sqrt(y) + tn.rsqrt(y), lambda x, y: np.sqrt(y) + y**-0.5),
    (lambda x, y: tn.tanh(x) + tn.floor(x), lambda x, y: np.tanh(x) + np.floor(x)),
    (lambda x, y: tn.clamp(x, -0.5, y), lambda x, y: np.clip(x, -0.5, y)),
    (lambda x, y: tn.where(x > 0, abs(y - 3), -np.inf), lambda x, y: np.where(x > 0, abs(y - 3), -np.inf)),
    (lambda x, y: (x * 3).to(tn.i32) / 2, lambda x, y: np.trunc(x * 3) / 2),
    (lambda x, y: tn.fmax(tn.sqrt(x), 0.25), lambda x, y: np.sqrt(np.maximum(x, 0.0625))),
    (lambda x, y: (x * 1e30).to(tn.i32).to(tn.f32), lambda x, y: np.sign(x) * 2**31),
]


def test_floats(backend):
    @tn.kernel
    def floats(
        x: Annotated[tn.In, tn.f32, 128], y: Annotated[tn.In, tn.f32, 128], out: Annotated[tn.Out, tn.f32, "n", 128]
    ):
        for _ in tn.tiles(1):
            for number, (case, _) in enumerate(FLOAT_CASES):
                tn.store(out[number], case(tn.load(x), tn.load(y)))

    x, y = RANDOM.standard_normal(128, np.float32), RANDOM.uniform(0.5, 4, 128).astype(np.float32)
    out = np.zeros((len(FLOAT_CASES), 128), np.float32)
    floats(x, y, out)
    np.testing.assert_allclose(out, [want(x, y) for _, want in FLOAT_CASES], rtol=1e-5, atol=1e-6)


def test_halves_round_after_each_operation(backend):
    @tn.kernel
    def halves(
        x: Annotated[tn.In, tn.f16, 64],
        y: Annotated[tn.In, tn.bf16, 64],
        narrow: Annotated[tn.Out, tn.f16, 64],
        mixed: Annotated[tn.Out, tn.f32, 64],
        crossed: Annotated[tn.Out, tn.bf16, 64],
    ):
        for _ in tn.tiles(1):
            a, b = tn.load(x), tn.load(y)
            tn.store(narrow, tn.where(a > 0, a * a + 3, 0.5))
            tn.store(mixed, a + b)
            tn.store(crossed, a.to(tn.bf16))

    x, y = RANDOM.standard_normal(64).astype(np.float16), RANDOM.standard_normal(64).astype(ml_dtypes.bfloat16)
    narrow, mixed, crossed = np.zeros_like(x), np.zeros(64, np.float32), np.zeros_like(y)
    halves(x, y, narrow, mixed, crossed)
    np.testing.assert_array_equal(narrow, np.where(x > 0, x * x + 3, np.float16(0.5)))
    np.testing.assert_array_equal(mixed, x.astype(np.float32) + y.astype(np.float32))
    np.testing.assert_array_equal(crossed, x.astype(np.float32).astype(y.dtype))


@pytest.mark.parametrize(("shape", "warps"), [((32, 64), (4, 1)), ((6, 1536), (1, 3)), ((5, 7), (2, 2))])
def test_reductions_and_broadcasts(backend, shape, warps):
    @tn.kernel(schedule=tn.Schedule(warps=warps))
    def reductions(
        x: Annotated[tn.In, tn.f32, shape[0], shape[1], tn.Strides(align=4)],
        centred: Annotated[tn.Out, tn.f32, shape[0], shape[1], ANY],
        sums: Annotated[tn.Out, tn.f32, shape[1], ANY],
        scalars: Annotated[tn.Out, tn.f32, 3, ANY],
    ):
        for _ in tn.tiles(1):
            tile = tn.load(x)
            tn.store(centred, tile - tile.max(axis=1) + tile.min(axis=0))
            tn.store(sums, tile.sum(axis=0)[0])
            tn.store(scalars[0], tile.sum(axis=1).sum(axis=0)[0, 0])
            tn.store(scalars[1], (tile > 0).sum(axis=0).max(axis=-1)[0, 0].to(tn.f32))
            tn.store(scalars[2], (tile.partial_sum(axis=1) * 2).total().min(axis=0)[0, 0])

    x = RANDOM.integers(-50, 50, shape).astype(np.float32)
    centred, sums, scalars = np.zeros_like(x), np.zeros(shape[1], np.float32), np.zeros(3, np.float32)
    reductions(x, centred, sums, scalars)
    np.testing.assert_array_equal(centred, x - x.max(1, keepdims=True) + x.min(0))
    np.testing.assert_array_equal(sums, x.sum(0))
    np.testing.assert_array_equal(scalars, [x.sum(), (x > 0).sum(0).max(), 2 * x.sum(1).min()])


def test_index_tiles_of_three_axes_and_an_outer_product(backend):
    @tn.kernel
    def patterns(
        v: Annotated[tn.In, tn.f32, 32],
        cube: Annotated[tn.Out, tn.i32, 3, 8, 16],
        outer: Annotated[tn.Out, tn.f32, 32, 32],
        flip: tn.boolean,
    ):
        for _ in tn.tiles(1):
            i, j, k = tn.indices(cube.shape)
            tn.store(cube, tn.where((k - 2 <= j + i) ^ flip, i * 100 + j * 10, 7 - k))
            row = tn.shared(tn.load(v))
            tn.store(outer, row[:, None] * row + tn.indices((32, 32))[0].T)

    v = np.arange(32, dtype=np.float32)
    i, j, k = np.indices((3, 8, 16))
    for flip in (False, True):
        cube, outer = np.zeros((3, 8, 16), np.int32), np.zeros((32, 32), np.float32)
        patterns(v, cube, outer, flip)
        np.testing.assert_array_equal(cube, np.where((k - 2 <= j + i) ^ flip, i * 100 + j * 10, 7 - k))
        np.testing.assert_array_equal(outer, np.outer(v, v) + v)


def test_host_scalars_of_every_dtype_reach_the_kernel(backend):
    @tn.kernel
    def scalars(out: Annotated[tn.Out, tn.f32, 4], x: tn.f32):
        on_host = [x.to(tn.f16), x.to(tn.bf16), x.to(tn.i32), x > 1]
        for _ in tn.tiles(1):
            for number, value in enumerate(on_host):
                tn.store(out[number], value.to(tn.f32))

    out = np.zeros(4, np.float32)
    scalars(out, 3.14159)
    np.testing.assert_array_equal(out, [3.140625, 3.140625, 3, 1])
    scalars(out, 0.3)
    np.testing.assert_array_equal(out, [0.300048828125, 0.30078125, 0, 0])


def test_divmod_is_pythons(backend):
    @tn.kernel
    def divide(x: Annotated[tn.In, tn.i32, 4], y: Annotated[tn.Out, tn.i32, 4, 4]):
        for _ in tn.tiles(1):
            t = tn.load(x)
            for n, part in enumerate((*divmod(t, 3), *divmod(20, t))):
                tn.store(y[n], part)

    x, y = np.array([-7, -3, 2, 11], np.int32), np.empty((4, 4), np.int32)
    divide(x, y)
    np.testing.assert_array_equal(y, [*divmod(x, 3), *divmod(20, x)])
