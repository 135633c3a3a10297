"""Long sums of FP8 products stay accurate, however the kernel spells them. Hopper's own accumulator has 13 bits."""

from typing import Annotated

import ml_dtypes
import numpy as np
import pytest

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.ir.printer import fingerprint
from turnout.dsl.ir.statements import each
from turnout.lowering.driver.build import lower_variant
from turnout.lowering.ir.products import ProductSlice

E4M3 = ml_dtypes.float8_e4m3fn
Left, Right = Annotated[tn.In, tn.e4m3, "m", "k"], Annotated[tn.In, tn.e4m3, "n", "k"]
Result = Annotated[tn.Out, tn.f32, "m", "n"]
SMALL = {"tile": (64, 32, 128), "depth": 2}


def plain(plan: tn.Schedule, a: Left, b: Right, c: Result):
    m, n, k = plan.tile
    for _ in tn.tiles(1):
        acc = tn.var(tn.zeros((m, n)))
        for j in tn.loop(tn.cdiv(a.shape[1], k)):
            acc += tn.load(a.tiled(m, k)[0, j]) @ tn.load(b.tiled(n, k)[0, j]).T
        tn.store(c.tiled(m, n)[0, 0], acc)


def scheduled(function, **fields):
    return tn.kernel(schedule=tn.Schedule(**fields))(function)


def error_of(kernel, m, n, k, exact=lambda a, b: a @ b.T):
    """Against float64, for terms of mean 1."""
    rng, c = np.random.default_rng(0), np.zeros((m, n), np.float32)
    a, b = (rng.uniform(0, 2, (rows, k)).astype(E4M3) for rows in (m, n))
    kernel(a, b, c)
    want = exact(a.astype(np.float64), b.astype(np.float64))
    return np.max(np.abs(c - want) / np.abs(want))


def lowered(kernel):
    return lower_variant(definition_of(kernel).trace(Branch.sm90, {}), {})


def test_the_error_does_not_grow_with_the_length():
    kernel = scheduled(plain, **SMALL)
    short, long = (error_of(kernel, 64, 32, k) for k in (1024, 32768))
    assert long <= short < 0.003


def test_the_period_is_the_schedule_s():
    errors = [error_of(scheduled(plain, **SMALL, promote_every=n), 64, 32, 4096) for n in (32, 256, 1024, 0)]
    assert errors == sorted(errors) and errors[0] < 1e-4 and errors[-1] > 0.05


@pytest.mark.parametrize("k", [0, 16, 128, 256, 272, 640])
def test_a_last_run_of_any_length_is_added(k):
    rng, c = np.random.default_rng(k), np.ones((64, 32), np.float32)
    a, b = (rng.integers(-3, 4, (rows, k)) for rows in (64, 32))
    scheduled(plain, **SMALL)(a.astype(E4M3), b.astype(E4M3), c)
    np.testing.assert_array_equal(c, a @ b.T)


@pytest.mark.parametrize(
    ("tile", "warps", "columns"),
    [
        ((128, 128, 128), (8, 1), None),  # Both accumulators fit, so it goes in runs of trips.
        ((128, 256, 128), (8, 1), 128),
        ((256, 192, 64), (8, 1), 32),
        ((64, 512, 64), (4, 2), 128),
        ((192, 192, 64), (12, 1), 96),
        ((256, 224, 32), (8, 1), 32),  # Nothing fits, so ptxas keeps a part of the f32 sum in memory.
    ],
    ids=str,
)
@pytest.mark.long(but="512")
def test_a_second_accumulator_that_does_not_fit_goes_in_slices(tile, warps, columns):
    kernel = scheduled(plain, tile=tile, warps=warps, depth=2)
    ((launch, _),) = lowered(kernel).launches
    assert {len(piece.columns) for piece in each(ProductSlice, launch.body)} == ({columns} if columns else set())
    assert error_of(kernel, *tile[:2], 1536) < 0.005


@pytest.mark.parametrize(("k", "unit"), [(32, 1), (96, 0), (256, 1)])
@pytest.mark.long(but="^32")
def test_slices_find_their_columns_in_every_swizzle_and_order(k, unit):
    @tn.kernel(schedule=tn.Schedule(warps=(8, 1), promote_every=64))
    def product(a: Left, b: Annotated[tn.In, tn.e4m3, "n", "k", tn.Strides(unit=unit)], c: Result):
        for _ in tn.tiles(1):
            acc = tn.var(tn.zeros((128, 256)))
            for j in tn.loop(2):
                acc += abs(tn.load(a.tiled(128, k)[0, j])) @ tn.load(b.tiled(256, k)[0, j]).T
            tn.store(c.tiled(128, 256)[0, 0], acc)

    rng, c = np.random.default_rng(k), np.zeros((128, 256), np.float32)
    a, b = (rng.integers(-7, 8, (rows, 2 * k)) for rows in (128, 256))
    product(a.astype(E4M3), np.asarray(b, E4M3, order="FC"[unit]), c)
    np.testing.assert_array_equal(c, abs(a) @ b.T)


@pytest.mark.parametrize("tile", [(128, 128, 128), (128, 256, 128)], ids=str)
def test_the_usual_tiles_neither_spill_nor_serialise(tile):
    (launch,) = lowered(scheduled(plain, tile=tile, warps=(8, 1), depth=4)).compile().variant.launches
    assert (launch.spilled_bytes, launch.notices) == (0, [])


def test_one_product_that_is_longer_than_the_period():
    @tn.kernel
    def once(a: Left, b: Right, c: Result):
        for _ in tn.tiles(1):
            tn.store(c.tiled(64, 32)[0, 0], tn.load(a.tiled(64, 1920)[0, 0]) @ tn.load(b.tiled(32, 1920)[0, 0]).T)

    assert error_of(once, 64, 32, 1920) < 0.003


def spelled(plan: tn.Schedule, a: Left, b: Right, c: Result, how):
    def product(j, rows=0):
        return tn.load(a.tiled(64, 128)[0, j]) @ tn.load(b.tiled(32, 128)[rows, j]).T

    for _ in tn.tiles(1):
        acc, trips = tn.var(tn.zeros((64, 32))), tn.cdiv(a.shape[1], 128)
        how(acc, product, trips)
        tn.store(c.tiled(64, 32)[0, 0], acc)


def by_name(acc, product, trips):
    for j in tn.loop(trips):
        part = product(j)
        acc.set(acc + part)


def backward_from_an_offset(acc, product, trips):
    for j in tn.loop(-3, trips - 3, reverse=True):
        acc += product(j + 3)


def unrolled(acc, product, trips):
    for j in range(15):
        acc += product(j)


def nested(acc, product, trips):
    for outer in tn.loop(tn.cdiv(trips, 3)):
        for inner in tn.loop(3):
            acc += product(3 * outer + inner)


def in_branches(acc, product, trips):
    for j in tn.loop(trips):
        for parity in (0, 1):
            with tn.when(j % 2 == parity):
                acc += product(j)


def two_sums(acc, product, trips):
    other = tn.var(tn.zeros(acc.shape))
    for j in tn.loop(trips):
        acc += product(j)
        other += product(j)
    acc.set((acc + other) / 2)


def read_on_the_way(acc, product, trips):
    seen = tn.var(tn.zeros(acc.shape))
    for j in tn.loop(trips):
        acc += product(j)
        seen.set(tn.maximum(seen, acc))
    acc.set(seen)


@pytest.mark.parametrize(
    "how", [by_name, backward_from_an_offset, unrolled, nested, in_branches, two_sums, read_on_the_way]
)
def test_every_spelling_of_a_sum(how):
    def kernel(plan: tn.Schedule, a: Left, b: Right, c: Result):
        spelled(plan, a, b, c, how)

    assert error_of(tn.kernel(kernel), 64, 32, 15 * 128) < 0.003


@pytest.mark.parametrize("axis", [None, 0, 1], ids=["scalar", "by rows", "by columns"])
@pytest.mark.parametrize(("n", "period"), [(32, 256), (256, 64)], ids=["whole", "in slices"])
@pytest.mark.long(but="^(?!in.slices-by)")
def test_a_scaling_before_the_sum_takes_effect_once_with_the_factor_of_its_time(axis, n, period):
    shape = [(128, 1), (1, n)][axis or 0]

    @tn.kernel(schedule=tn.Schedule(warps=(8, 1), promote_every=period))
    def decaying(a: Left, b: Right, c: Result):
        for _ in tn.tiles(1):
            acc = tn.var(tn.zeros((128, n)))
            factor = tn.var(1.0 if axis is None else 1 + tn.indices(shape)[axis].to(tn.f32) / 256)
            for j in tn.loop(4):
                acc *= factor
                factor *= 0.75
                acc += tn.load(a.tiled(128, 128)[0, j]) @ tn.load(b.tiled(n, 128)[0, j]).T
            tn.store(c.tiled(128, n)[0, 0], acc)

    def exact(a, b):
        total, factor = 0, 1 if axis is None else 1 + np.indices(shape)[axis] / 256
        for j, (left, right) in enumerate(zip(np.split(a, 4, 1), np.split(b, 4, 1))):
            total = total * factor * 0.75**j + left @ right.T
        return total

    assert error_of(decaying, 128, n, 512, exact) < 0.002


def test_the_period_is_in_the_fingerprint_of_fp8_kernels_alone():
    """A bundle of any other kernel stays valid, and one that summed without a period does not."""

    def halves(plan: tn.Schedule, a: Annotated[tn.In, tn.f16, 64, 64], c: Annotated[tn.Out, tn.f32, 64, 64]):
        for _ in tn.tiles(1, schedule=plan):
            tn.store(c, tn.load(a) @ tn.load(a))

    for function, count in [(halves, 1), (plain, 3)]:
        kernels = [scheduled(function, **SMALL, promote_every=period) for period in (0, 256, 512)]
        assert len({fingerprint(definition_of(kernel).trace(Branch.sm90, {})) for kernel in kernels}) == count


@pytest.mark.parametrize("period", [-32, 100, 256.0, True])
def test_a_period_must_be_whole_instructions(period):
    with pytest.raises(tn.Error, match="promote_every must be 0 or a positive multiple of 32"):
        tn.Schedule(promote_every=period)
