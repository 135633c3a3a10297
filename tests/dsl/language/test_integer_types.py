"""Tensors, tiles and scalars of every integer type, and of booleans, held to NumPy."""

import operator
from typing import Annotated

import ml_dtypes
import numpy as np
import pytest
import torch

import turnout as tn

INTEGERS = (tn.i8, tn.u8, tn.i16, tn.i32, tn.u32, tn.i64)
SMALL = tn.Schedule(warps=(2, 1))
BINARY = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod),
    *(operator.and_, operator.xor, operator.lshift, operator.rshift),
    lambda a, b: -a | ~b,
    lambda a, b: abs(a) // 3 + b % 7 + a // 4 + b % 8,
    lambda a, b: (a < b) * a + (a >= 5) * (b >> 3),
)


def extremes(dtype, count=64, seed=0):
    """Random bits, led by the values at which arithmetic wraps."""
    limits = np.iinfo(dtype.numpy)
    special = np.array([0, 1, 2, 7, 31, 33, 63, limits.max, limits.min, -1 if limits.min else limits.max], dtype.numpy)
    rng = np.random.default_rng(seed)
    drawn = rng.integers(limits.min, limits.max, count, dtype.numpy, endpoint=True)
    return np.where(rng.random(count) < 0.6, rng.choice(special, count), drawn)


def quick(*dtypes):
    """Each integer type, with all but these left to the long run."""
    return [dtype if dtype in dtypes else pytest.param(dtype, marks=pytest.mark.long) for dtype in INTEGERS]


@pytest.mark.parametrize("dtype", quick(tn.i8, tn.u32, tn.i64), ids=str)
def test_arithmetic_is_numpys(backend, dtype):
    @tn.kernel(schedule=SMALL)
    def apply(x: Annotated[tn.In, dtype, 2, 256], y: Annotated[tn.Out, dtype, "operations", 256]):
        for _ in tn.tiles(1):
            a, b = tn.load(x[0]), tn.load(x[1])
            for n, operation in enumerate((*BINARY, tn.minimum)):
                tn.store(y[n], operation(a, b))

    x, y = extremes(dtype, 512).reshape(2, 256), np.empty((len(BINARY) + 1, 256), dtype.numpy)
    apply(x, y)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(y, [operation(*x) for operation in (*BINARY, np.minimum)])


def test_conversions_wrap_between_integers_and_saturate_from_floats(backend):
    @tn.kernel(schedule=SMALL)
    def convert(
        whole: Annotated[tn.In, tn.i64, 64],
        real: Annotated[tn.In, tn.f32, 64],
        wrapped: Annotated[tn.Out, tn.i64, 6, 6, 64],
        saturated: Annotated[tn.Out, tn.i64, 6, 64],
        floats: Annotated[tn.Out, tn.f32, 6, 64],
    ):
        for _ in tn.tiles(1):
            for n, first in enumerate(INTEGERS):
                tn.store(saturated[n], tn.load(real).to(first).to(tn.i64))
                tn.store(floats[n], tn.load(whole).to(first).to(tn.f32))
                for m, second in enumerate(INTEGERS):
                    tn.store(wrapped[n, m], tn.load(whole).to(first).to(second).to(tn.i64))

    whole = extremes(tn.i64)
    real = np.resize(np.float32([0.9, -0.9, -1.5, 127.9, 300, -300, 7e4, 3e9, -3e9, 1e19, -1e19, np.inf, np.nan]), 64)
    wrapped, saturated = np.empty((6, 6, 64), np.int64), np.empty((6, 64), np.int64)
    floats = np.empty((6, 64), np.float32)
    convert(whole, real, wrapped, saturated, floats)
    for n, first in enumerate(INTEGERS):
        limits = np.iinfo(first.numpy)
        assert saturated[n].tolist() == [min(max(int(x), limits.min), limits.max) for x in np.nan_to_num(real)]
        np.testing.assert_array_equal(floats[n], whole.astype(first.numpy).astype(np.float32))
        np.testing.assert_array_equal(wrapped[n], [whole.astype(first.numpy).astype(each.numpy) for each in INTEGERS])


def test_mixed_types_promote_as_in_numpy(reference):
    @tn.kernel
    def promote(x: Annotated[tn.Out, tn.i32, 4]):
        for _ in tn.tiles(1):
            for a in INTEGERS:
                assert (tn.zeros(4, a) + 1).dtype is a
                for b in INTEGERS:
                    assert (tn.zeros(4, a) + tn.zeros(4, b)).dtype.numpy == np.result_type(a.numpy, b.numpy)
            tn.store(x, ((tn.zeros(4, tn.u32) > -1) & (tn.full(4, -1, tn.i8) < 300)).to(tn.i32))

    x = np.zeros(4, np.int32)
    promote(x)
    assert x.all()


@pytest.mark.parametrize("dtype", quick(tn.u8, tn.i64), ids=str)
def test_reductions_scans_variables_and_additions(backend, dtype):
    wide = tn.i32 if dtype.bits < 32 else dtype

    @tn.kernel(schedule=SMALL)
    def fold(x: Annotated[tn.In, dtype, "rows", 128], y: Annotated[tn.InOut, wide, 4, 128]):
        for _ in tn.tiles(1):
            total = tn.var(tn.zeros(128, dtype))
            for i in tn.loop(x.shape[0]):
                total += tn.load(x[i])
            for n, result in enumerate((total.sum(0), total.max(0), total.min(0), tn.cumsum(total, 0))):
                tn.store(y[n], result, add=True)

    x, y = extremes(dtype, 384).reshape(3, 128), np.zeros((4, 128), wide.numpy)
    fold(x, y)
    total = x.sum(0, dtype.numpy).astype(wide.numpy)
    wanted = (total.sum(dtype=wide.numpy), total.max(), total.min(), total.cumsum(dtype=wide.numpy))
    np.testing.assert_array_equal(y, np.broadcast_arrays(*wanted))


def test_torchs_labels_and_masks_go_in_as_they_are(backend):
    @tn.kernel(schedule=SMALL)
    def pick(
        table: Annotated[tn.In, tn.f32, "rows", 8],
        labels: Annotated[tn.In, tn.i64, "n"],
        mask: Annotated[tn.In, tn.boolean, "n"],
        picked: Annotated[tn.Out, tn.f32, "n", 8],
        tiles: Annotated[tn.Out, tn.f32, "n", 4, 8],
        positive: Annotated[tn.Out, tn.boolean, "n"],
    ):
        for _ in tn.tiles(1):
            rows, keep = tn.load(labels.tiled(16)[0]), tn.load(mask.tiled(16)[0], fill=True)
            tn.store(picked.tiled(16)[0], tn.where(keep[:, None], tn.load(table[rows]), -1.0))
            tn.store(positive.tiled(16)[0], (rows > 0) & keep)
            for n in tn.loop(labels.shape[0]):
                tn.store(tiles[n], tn.load(table.tiled(4)[tn.load(labels[n])]))

    table = torch.arange(1.0, 65).reshape(8, 8)
    # The large ones would land on row 0 or 1 if they wrapped, in 32 bits or after a product in 64.
    labels = torch.tensor([1, 0, 7, -100, 2**32 + 1, 2**62, -(2**63), 3, 2])
    mask = torch.tensor([True] * 7 + [False, True])
    picked, tiles, positive = torch.empty(9, 8), torch.empty(9, 4, 8), torch.empty(9, dtype=torch.bool)
    pick(table, labels, mask, picked, tiles, positive)
    inside = (labels >= 0) & (labels < 8)
    assert picked.equal(torch.where(mask[:, None], table[labels * inside] * inside[:, None], -1))
    assert tiles[:2].equal(table.view(2, 4, 8).flip(0)) and not tiles[2:].any()
    assert positive.equal((labels > 0) & mask)


def test_wide_scalars_and_what_the_compiler_may_not_assume_of_them(backend, capfd):
    @tn.kernel
    def hashed(y: Annotated[tn.Out, tn.i64, 4], seed: tn.i64 = 2**62 + 1, key: tn.u32 = 2**32 - 1):
        bumped = key + 2
        for (i,) in tn.tiles(4):
            mixed = (i + 1).to(tn.i64) * 0x4000_0000_0000_0001
            tn.store(y[i], seed + bumped)
            with tn.when(mixed < 0):
                tn.store(y[i], mixed)
            with tn.when(i == 0):
                tn.print(seed, key)

    y = np.empty(4, np.int64)
    hashed(y)
    assert y.tolist() == [2**62 + 2, 2 - 2**63, 3 - 2**62, 2**62 + 2]
    assert capfd.readouterr().out == f"{2**62 + 1} {2**32 - 1}\n"
    with pytest.raises(tn.ArgumentError, match="key is -1, which does not fit u32"):
        hashed(y, key=-1)


@pytest.mark.parametrize("backend", ["reference", "90"], indirect=True)
def test_e5m2_rounds_to_nearest_and_saturates(backend):
    @tn.kernel(schedule=SMALL)
    def narrow(x: Annotated[tn.In, tn.f32, 64], y: Annotated[tn.Out, tn.e5m2, 64], z: Annotated[tn.Out, tn.f32, 64]):
        for _ in tn.tiles(1):
            tn.store(y, tn.load(x).to(tn.e5m2))
            tn.store(z, tn.round(tn.load(x)) + tn.load(x).to(tn.e5m2))

    x = np.resize(np.float32([0.5, 1.125, 2.5, -3.5, 1e-5, 6e4, -1e9, 1000]), 64)
    y, z = np.empty(64, ml_dtypes.float8_e5m2), np.empty(64, np.float32)
    narrow(x, y, z)
    wanted = x.clip(-57344, 57344).astype(y.dtype).astype(np.float32)
    np.testing.assert_array_equal(y.astype(np.float32), wanted)
    np.testing.assert_array_equal(z, np.rint(x) + wanted)


def test_wide_tiles_are_transposed_whether_or_not_they_fit_32_bits(backend):
    @tn.kernel(schedule=SMALL)
    def turn(x: Annotated[tn.In, tn.i64, 16, 16], y: Annotated[tn.Out, tn.i64, 16, 16]):
        for _ in tn.tiles(1):
            large = tn.load(x).T
            small = tn.load(x).to(tn.i8).to(tn.i64).T
            tn.store(y, large + large.to(tn.u32) + small * 2**40)

    x, y = extremes(tn.i64, 256).reshape(16, 16), np.empty((16, 16), np.int64)
    turn(x, y)
    np.testing.assert_array_equal(y, (x + x.astype(np.uint32) + x.astype(np.int8).astype(np.int64) * 2**40).T)


def test_small_integers_are_scanned_in_64_bits(backend):
    @tn.kernel(schedule=SMALL)
    def widened(x: Annotated[tn.In, tn.i32, 64], y: Annotated[tn.Out, tn.i64, 2, 64]):
        for _ in tn.tiles(1):
            wide = tn.load(x).to(tn.i64)
            tn.store(y[0], tn.cumsum(wide, 0))
            tn.store(y[1], tn.reduce(lambda a, b: (a.to(tn.i32) ^ b.to(tn.i32)).to(tn.i64), wide, 0))

    x, y = extremes(tn.i32), np.empty((2, 64), np.int64)
    widened(x, y)
    np.testing.assert_array_equal(y, np.broadcast_arrays(x.cumsum(dtype=np.int64), np.bitwise_xor.reduce(x)))
