"""e4m3: conversions, and `@` in every order and place of its operands."""

from typing import Annotated

import ml_dtypes
import numpy as np
import pytest

import turnout as tn

E4M3 = ml_dtypes.float8_e4m3fn
with_fp8 = pytest.mark.parametrize("backend", ["reference", "89", "90", "120"], indirect=True)


@with_fp8
def test_conversions_round_to_nearest_and_saturate(backend):
    @tn.kernel
    def convert(
        every: Annotated[tn.In, tn.e4m3, 256],
        wide: Annotated[tn.InOut, tn.f32, 256],
        narrow: Annotated[tn.Out, tn.e4m3, 3, 256],
        given: tn.f32,
    ):
        on_host = given.to(tn.e4m3)
        for _ in tn.tiles(1):
            tn.store(narrow[0], tn.load(wide).to(tn.e4m3))
            tn.store(narrow[1], tn.load(every[:100].tiled(256)[0], fill=-2.5) * 2)
            tn.store(narrow[2], tn.where(tn.indices(256)[0] < 7, on_host, 1e9))
            tn.store(wide, tn.load(every).to(tn.f32))

    every, narrow = np.arange(256, dtype=np.uint8).view(E4M3), np.zeros((3, 256), E4M3)
    wide = np.float32([np.inf, -np.inf, np.nan, 449, -1e30, 17, 19, 2.0**-10, *np.geomspace(1e-3, 440, 248)])
    want = np.float32([448, -448, np.nan, 448, -448, 16, 20, 0, *wide[8:].astype(E4M3)])
    convert(every, wide, narrow, -0.3)
    np.testing.assert_array_equal(wide, every.astype(np.float32))
    doubled = [*(2 * every[:100].astype(np.float32)), *[-5] * 156]
    np.testing.assert_array_equal(narrow.astype(np.float32), [want, doubled, [-0.3125] * 7 + [448] * 249])


@with_fp8
@pytest.mark.parametrize("left", ["by rows", "by columns", "registers", "kept", "shared"])
@pytest.mark.parametrize(("right", "n"), [("by k", 40), ("by n", 96), ("by n", 48)])
@pytest.mark.long(but="^(?!.*89)")
def test_products(backend, left, right, n):
    if backend in ("89", "120") and n % 16:  # Only wgmma takes columns in eights.
        n += 8
    orders = tn.Strides(unit=0 if left == "by columns" else 1), tn.Strides(unit=0 if right == "by k" else 1)

    @tn.kernel(schedule=tn.Schedule(warps=(8, 1), depth=2, in_registers=("a",) * (left == "kept")))
    def product(
        a: Annotated[tn.In, tn.e4m3, 128, "k", orders[0]],
        b: Annotated[tn.In, tn.e4m3, "k", n, orders[1]],
        c: Annotated[tn.Out, tn.f32, 128, n],
    ):
        for _ in tn.tiles(1):
            acc = tn.var(tn.zeros((128, n)))
            for j in tn.loop(tn.cdiv(a.shape[1], 64)):
                tile = tn.load(a.tiled(128, 64)[0, j])
                tile = abs(tile) if left == "registers" else tn.shared(abs(tile)) if left == "shared" else tile
                acc += tile @ tn.load(b.tiled(64, n)[j, 0])
            tn.store(c, acc)

    rng, c = np.random.default_rng(0), np.zeros((128, n), np.float32)
    a, b = rng.integers(0, 8, (128, 176)), rng.integers(-8, 8, (176, n))
    product(np.asarray(a, E4M3, order="FC"[orders[0].unit]), np.asarray(b, E4M3, order="FC"[orders[1].unit]), c)
    np.testing.assert_array_equal(c, a @ b)


def test_a_left_operand_in_registers_that_is_multiplied_a_trip_late():
    @tn.kernel(schedule=tn.Schedule(order=("left", tn.lag("product"))))
    def product(
        a: Annotated[tn.In, tn.e4m3, 64, 192],
        b: Annotated[tn.In, tn.e4m3, 32, 192],
        c: Annotated[tn.Out, tn.f32, 64, 32],
    ):
        for _ in tn.tiles(1):
            acc = tn.var(tn.zeros((64, 32)))
            for j in tn.loop(3):
                with tn.stage("left"):
                    tile = abs(tn.load(a.tiled(64, 64)[0, j]))
                with tn.stage("product"):
                    acc += tile @ tn.load(b.tiled(32, 64)[0, j]).T
            tn.store(c, acc)

    rng, c = np.random.default_rng(0), np.zeros((64, 32), np.float32)
    a, b = rng.integers(0, 8, (64, 192)), rng.integers(-8, 8, (32, 192))
    product(a.astype(E4M3), b.astype(E4M3), c)
    np.testing.assert_array_equal(c, a @ b.T)
