"""argmax, sorting, top-k, and reductions by the user's own function."""

from typing import Annotated

import numpy as np
import pytest
import torch

import turnout as tn

long = pytest.mark.long


def with_ties(shape, dtype):
    rng = np.random.default_rng(0)
    if dtype.kind == "float":
        special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-7, -1e-7]
        values = np.where(rng.random(shape) < 0.05, rng.choice(special, shape), rng.integers(-40, 40, shape) / 4)
        values[0] = np.where(np.isnan(values[0]), 1, values[0])
        return values.astype(dtype.numpy)
    limits = np.iinfo(dtype.numpy)
    return rng.choice(np.array([limits.min, limits.min + 1, 0, 1, 5, 100, limits.max], dtype.numpy), shape)


@pytest.mark.parametrize("dtype", [tn.f16, pytest.param(tn.i64, marks=long)], ids=str)
def test_argmax_and_argmin_give_the_first_as_numpy_does(backend, dtype):
    @tn.kernel(schedule=tn.Schedule(warps=(2, 2)))
    def choose(x: Annotated[tn.In, dtype, 8, 96], y: Annotated[tn.Out, tn.i32, 6, 8, 96]):
        for _ in tn.tiles(1):
            t = tn.load(x)
            for n, axis in enumerate((0, 1, None)):
                tn.store(y[n], t.argmax(axis))
                tn.store(y[3 + n], t.argmin(axis))

    x, y = with_ties((8, 96), dtype), np.empty((6, 8, 96), np.int32)
    choose(x, y)
    wanted = [function(x, axis, keepdims=True) for function in (np.argmax, np.argmin) for axis in (0, 1, None)]
    np.testing.assert_array_equal(y, np.broadcast_arrays(*wanted))


@pytest.mark.parametrize("shape", [(8, 96), (5, 37)], ids=str)
def test_any_and_all_are_numpys(backend, shape):
    strides = tn.Strides(align=1)

    @tn.kernel
    def ask(x: Annotated[tn.In, tn.f32, *shape, strides], y: Annotated[tn.Out, tn.boolean, 7, *shape, strides]):
        for _ in tn.tiles(1):
            t = tn.load(x)
            for n, axis in enumerate((0, 1, None)):
                tn.store(y[n], t.any(axis))
                tn.store(y[3 + n], t.all(axis))
            tn.store(y[6], (t != 7).all().any())

    x, y = np.zeros(shape, np.float32), np.empty((7, *shape), bool)
    x[1], x[2, 3], x[3, -1] = -0.25, np.nan, 0.5
    ask(x, y)
    wanted = [function(x, axis, keepdims=True) for function in (np.any, np.all) for axis in (0, 1, None)]
    np.testing.assert_array_equal(y, np.broadcast_arrays(*wanted, True, x)[:7])


@pytest.mark.parametrize(
    ("backend", "dtype", "shape", "axis"),
    [
        *(("reference", dtype, (5, 37), 1) for dtype in (tn.f32, tn.bf16, tn.f16, tn.i8, tn.i16, tn.u32, tn.i64)),
        ("reference", tn.f32, (32, 4), 0),
        ("80", tn.bf16, (2, 128), 1),
        ("90", tn.f32, (4, 24), 1),
        pytest.param("80", tn.i64, (32, 4), 0, marks=long),
        pytest.param("90", tn.f32, (1, 1024), 1, marks=long),
    ],
    indirect=["backend"],
    ids=str,
)
def test_sorting_is_stable_and_puts_nan_last_as_torch_does(backend, dtype, shape, axis):
    strides = tn.Strides(align=1)

    @tn.kernel
    def order(
        x: Annotated[tn.In, dtype, *shape, strides],
        values: Annotated[tn.Out, dtype, 3, *shape, strides],
        places: Annotated[tn.Out, tn.i32, 3, *shape, strides],
    ):
        for _ in tn.tiles(1):
            tn.store(values[0], tn.sort(tn.load(x), axis))
            tn.store(places[0], tn.argsort(tn.load(x), axis))
            for n, k in ((1, 3), (2, 20)):
                best, at = tn.topk(tn.load(x), k, axis)
                tn.store(values[n].tiled(*best.shape)[0, 0], best)
                tn.store(places[n].tiled(*best.shape)[0, 0], at)

    x = with_ties(shape, dtype)
    values, places = np.zeros((3, *shape), dtype.numpy), np.zeros((3, *shape), np.int32)
    order(x, values, places)
    exact = np.float64 if dtype.kind == "float" else np.int64
    for n, (k, descending) in enumerate(((shape[axis], False), (3, True), (20, True))):
        wanted = torch.from_numpy(x.astype(exact)).sort(dim=axis, descending=descending, stable=True)
        np.testing.assert_array_equal(values[n].take(range(k), axis).astype(exact), wanted.values.narrow(axis, 0, k))
        np.testing.assert_array_equal(places[n].take(range(k), axis), wanted.indices.narrow(axis, 0, k))


def test_a_reduction_keeps_its_order_unless_it_is_told_that_it_need_not(backend):
    def then(f, g):
        return f[0] * g[0] % 101, (f[1] * g[0] + g[1]) % 101

    @tn.kernel(schedule=tn.Schedule(warps=(1, 2)))
    def fold(x: Annotated[tn.In, tn.i32, 2, 2, 512], y: Annotated[tn.Out, tn.i32, 3, 2, 512]):
        for _ in tn.tiles(1):
            pair = tn.load(x[0]), tn.load(x[1])
            tn.store(y[0], tn.reduce(then, pair, axis=1)[1])
            tn.store(y[1], tn.reduce(then, pair, axis=0)[1])
            tn.store(y[2], tn.reduce(lambda a, b: a ^ b, pair[0], axis=-1, commutative=True))

    x, y = np.random.default_rng(0).integers(1, 101, (2, 2, 512), np.int32), np.empty((3, 2, 512), np.int32)
    fold(x, y)
    state = 0
    for t in range(512):
        state = (state * x[0, :, t] + x[1, :, t]) % 101
    wanted = state[:, None], then(x[:, 0], x[:, 1])[1], np.bitwise_xor.reduce(x[0], 1, keepdims=True)
    np.testing.assert_array_equal(y, np.broadcast_arrays(*wanted))


def test_an_axis_of_one_element_is_sorted_already(reference):
    @tn.kernel
    def single(x: Annotated[tn.In, tn.i64, 1, 4], places: Annotated[tn.Out, tn.i32, 2, 1, 4]):
        for _ in tn.tiles(1):
            tn.store(places[0], tn.argsort(tn.load(x), 0))
            tn.store(places[1], tn.topk(tn.load(x), 1, 0)[1])

    places = np.ones((2, 1, 4), np.int32)
    single(np.array([[5, -5, 2**40, 0]]), places)
    assert not places.any()
