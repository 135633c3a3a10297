"""Reductions and scans, along either axis and across warps, and atomic adds."""

import math
from typing import Annotated, NamedTuple

import ml_dtypes
import numpy as np
import pytest

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.ir.statements import writes
from turnout.lowering.ir.values import counts_of
from turnout.lowering.pipeline import lower


def small(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize(("shape", "warps"), [((16, 256), (2, 4)), ((96, 24), (3, 1))])
def test_sums_along_each_axis_and_in_each_direction(backend, shape, warps):
    @tn.kernel(schedule=tn.Schedule(warps=warps))
    def sums(x: Annotated[tn.In, tn.f16, *shape], y: Annotated[tn.Out, tn.f32, 6, *shape]):
        for _ in tn.tiles(1):
            tile = tn.load(x)
            for axis in (0, 1):
                tn.store(y[axis], tn.cumsum(tile, axis))
                tn.store(y[2 + axis], tn.cumsum(tile, axis, reverse=True))
                tn.store(y[4 + axis], tile.sum(axis))

    x, y = small(*shape, dtype=np.float16), np.empty((6, *shape), np.float32)
    sums(x, y)
    for axis in (0, 1):
        np.testing.assert_array_equal(y[axis], x.cumsum(axis))
        np.testing.assert_array_equal(y[2 + axis], np.flip(np.flip(x, axis).cumsum(axis), axis))
        np.testing.assert_array_equal(y[4 + axis], np.broadcast_to(x.sum(axis, keepdims=True), shape))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_of_pairs_whose_order_matters(backend, reverse):
    @tn.kernel(schedule=tn.Schedule(warps=(1, 4)))
    def recur(x: Annotated[tn.In, tn.i32, 2, 1024], y: Annotated[tn.Out, tn.i32, 1024]):
        def then(f, g):
            return f[0] * g[0] % 101, (f[1] * g[0] + g[1]) % 101

        for _ in tn.tiles(1):
            tn.store(y, tn.scan(then, (tn.load(x[0]), tn.load(x[1])), axis=0, reverse=reverse)[1])

    x, y, state = np.random.default_rng(0).integers(1, 101, (2, 1024), np.int32), np.empty(1024, np.int32), 0
    recur(x, y)
    for t in range(1024)[:: -1 if reverse else 1]:
        state = (state * x[0, t] + x[1, t]) % 101
        assert y[t] == state


def test_compaction_by_counting_booleans(backend):
    @tn.kernel
    def positives(x: Annotated[tn.In, tn.f32, 512], y: Annotated[tn.Out, tn.f32, "n"]):
        for _ in tn.tiles(1):
            values = tn.load(x)
            tn.store(y[tn.where(values > 0, tn.cumsum(values > 0, axis=0) - 1, -1)], values)

    x = small(512)
    y = np.empty((x > 0).sum(), np.float32)
    positives(x, y)
    np.testing.assert_array_equal(y, x[x > 0])


@pytest.mark.parametrize(
    ("dtype", "held"), [(tn.i32, np.int32), (tn.f32, np.float32), (tn.f16, np.float16), (tn.bf16, ml_dtypes.bfloat16)]
)
def test_atomic_adds_of_vectors_scatters_and_scalars(backend, dtype, held):
    @tn.kernel
    def gather_up(
        x: Annotated[tn.In, dtype, "m", "n"],
        bins: Annotated[tn.In, tn.i32, "m"],
        columns: Annotated[tn.InOut, dtype, "n"],
        counts: Annotated[tn.InOut, dtype, "bins"],
        rows: Annotated[tn.InOut, dtype, "bins", "n"],
    ):
        for (i,) in tn.tiles(tn.cdiv(x.shape[0], 16)):
            tile, own = tn.load(x.tiled(16, 64)[i, 0]), tn.load(bins.tiled(16)[i], fill=-1)
            tn.store(columns.tiled(64)[0], tile.sum(axis=0)[0].to(dtype), add=True)
            tn.store(rows[own].tiled(16, 64)[0, 0], tile, add=True)
            tn.store(counts[own], 1, add=True)
            tn.store(counts[0], 10, add=True)

    x, bins = small(40, 56), np.random.default_rng(1).integers(0, 5, 40, np.int32)
    columns, counts, rows = np.ones(56, held), np.zeros(5, held), np.zeros((5, 56), held)
    gather_up(x.astype(held), bins, columns, counts, rows)
    np.testing.assert_array_equal(columns.astype(float), 1 + x.sum(axis=0))
    np.testing.assert_array_equal(counts.astype(float), np.bincount(bins) + np.array([30, 0, 0, 0, 0]))
    np.testing.assert_array_equal(rows.astype(float), [x[bins == n].sum(axis=0) for n in range(5)])


def test_a_scan_of_a_named_tuple_keeps_its_type(reference):
    class Best(NamedTuple):
        value: tn.Tile
        place: tn.Tile

    def better(earlier, later):
        wins = later.value > earlier.value
        return Best(tn.where(wins, later.value, earlier.value), tn.where(wins, later.place, earlier.place))

    @tn.kernel
    def running_argmax(x: Annotated[tn.In, tn.f32, 8], y: Annotated[tn.Out, tn.i32, 8]):
        for _ in tn.tiles(1):
            tn.store(y, tn.scan(better, Best(tn.load(x), tn.indices(8)[0]), axis=0).place)

    y = np.empty(8, np.int32)
    running_argmax(np.float32([3, 1, 4, 1, 5, 9, 2, 9]), y)
    assert y.tolist() == [0, 0, 2, 2, 4, 5, 5, 5]


def test_sizes_that_the_threads_do_not_divide_are_shared_out_all_the_same(backend):
    @tn.kernel(schedule=tn.Schedule(warps=(1, 3)))
    def awkward(x: Annotated[tn.In, tn.i32, "m", "n"], y: Annotated[tn.InOut, tn.i32, 6, 6, 104]):
        for _ in tn.tiles(1):
            tile = tn.load(x.tiled(5, 100)[0, 0]) - 9
            rows, columns = tn.indices((5, 100))
            last_odd = tn.reduce(lambda a, b: tn.where(b % 2 == 1, b, a), tile, axis=1)
            backward = tn.scan(tn.maximum, tile - columns, axis=1, reverse=True)
            results = tn.cumsum(tile, axis=1), backward, tile.max(axis=0), tile.sum(), last_odd
            for n, result in enumerate(results):
                tn.store(y[n, :5, :100], result)
            tn.store(y[5, rows, columns * 7 % 100], tile, add=True)

    x, y = small(8, 128, dtype=np.int32), np.zeros((6, 6, 104), np.int32)
    awkward(x, y)
    tile = x[:5, :100] - 9
    backward = np.maximum.accumulate((tile - np.arange(100))[:, ::-1], axis=1)[:, ::-1]
    last_odd = np.array([[row[row % 2 == 1][-1]] for row in tile])
    scattered = tile[:, np.argsort(np.arange(100) * 7 % 100)]
    wanted = np.broadcast_arrays(tile.cumsum(1), backward, tile.max(0), tile.sum(), last_odd, scattered)
    np.testing.assert_array_equal(y, np.pad(wanted, ((0, 0), (0, 1), (0, 4))))
    (launch,) = lower(definition_of(awkward).trace(Branch.sm80, {}))
    assert max(math.prod(counts_of(value)) for value in writes(launch.body)) <= 12
