"""Reshapes, slices, concatenations and lookups of tiles, and layouts that meet."""

from typing import Annotated

import numpy as np
import pytest

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.ir.statements import each
from turnout.lowering.ir.tiles import Pick
from turnout.lowering.pipeline import lower
from turnout.lowering.reports.explanation import notes

# Each takes `tn` or NumPy, and a tile of 16 x 64.
IN_THREADS = {
    "even columns": lambda xp, x: x[:, ::2] - x[:, 1::2],
    "swapped pairs": lambda xp, x: xp.stack([x[:, 1::2], -x[:, ::2]], -1).reshape(16, 64),
    "swapped halves": lambda xp, x: xp.concatenate([-x[:, 32:], x[:, :32]], axis=1),
    "pairs by reshape": lambda xp, x: x.reshape(16, -1, 2)[..., 0] + x.reshape((16, 32, 2))[:, :, -1],
    "flattened": lambda xp, x: x.reshape(-1)[None],
    "uneven parts": lambda xp, x: xp.concatenate((x[:, 48:], x[:, :48]), 1),
    "rows": lambda xp, x: x[::2] * x[1::2],
    "stacked": lambda xp, x: xp.stack([x, x + 1, x * 2]).reshape(48, 64),
}
ACROSS_THREADS = {
    "shifted": lambda xp, x: xp.concatenate([x[:, 1:], x[:, :1]], axis=-1) + x,
    "backward": lambda xp, x: x[::-1, ::-1] + x,
    "thirds": lambda xp, x: x[2:11:3, 5:60:7],
    "a column and a row": lambda xp, x: x[:, 3, None] + x[-1] + x[5, 7],
    "with its own transpose": lambda xp, x: x.T.reshape(16, 64) + x,
    "square with its transpose": lambda xp, x: x[:, :16] + x[:, :16].T,
    "masks": lambda xp, x: xp.where((x > 0)[:, ::-1] & (x < 2).T.reshape(16, 64), x, -x),
    "sixteen columns": lambda xp, x: xp.stack([x[:, n] for n in range(0, 64, 4)], 1),
}


def kernel_of(functions, dtype, warps=(4, 1)):
    """Stores each function's result in a corner of its own part of y."""

    @tn.kernel(schedule=tn.Schedule(warps=warps))
    def regroup(x: Annotated[tn.In, dtype, 16, 64], y: Annotated[tn.Out, dtype, len(functions), 48, 1024]):
        for _ in tn.tiles(1):
            for n, function in enumerate(functions):
                result = function(tn, tn.load(x))
                tn.store(y[n].tiled(*result.shape)[0, 0], result)

    return regroup


def lowered(kernel, branch=Branch.sm80):
    (launch,) = lower(definition_of(kernel).trace(branch, {}))
    return launch


@pytest.mark.parametrize(
    ("backend", "dtype", "warps"),
    [
        ("reference", tn.f32, (4, 1)),
        ("80", tn.f16, (4, 1)),
        pytest.param("90", tn.i64, (2, 2), marks=pytest.mark.long),
        pytest.param("90", tn.i8, (1, 3), marks=pytest.mark.long),
        pytest.param("80", tn.f32, (1, 1), marks=pytest.mark.long),
    ],
    indirect=["backend"],
    ids=str,
)
def test_tiles_regroup_as_numpys_arrays_do(backend, dtype, warps):
    functions = [*IN_THREADS.values(), *ACROSS_THREADS.values()]
    x = np.random.default_rng(0).integers(-11, 12, (16, 64)).astype(dtype.numpy)
    y = np.zeros((len(functions), 48, 1024), dtype.numpy)
    kernel_of(functions, dtype, warps)(x, y)
    for function, result in zip(functions, y):
        wanted = function(np, x)
        np.testing.assert_array_equal(result[: len(wanted), : wanted.shape[1]], wanted)


@pytest.mark.parametrize("name", IN_THREADS)
def test_what_can_stay_in_its_thread_costs_nothing(name):
    launch = lowered(kernel_of([IN_THREADS[name]], tn.f16, warps=(1, 1)))
    assert not launch.buffers
    assert not any(pick.partners for pick in each(Pick, launch.body))


def test_halves_and_pairs_of_an_accumulator_stay_in_their_threads(backend):
    @tn.kernel
    def gated(a: Annotated[tn.In, tn.f16, 64, 32], y: Annotated[tn.Out, tn.f32, 64, 32]):
        for _ in tn.tiles(1):
            product = tn.load(a) @ tn.load(a).T
            swapped = tn.concatenate([product[:, 32:], product[:, :32]], axis=1)
            again = swapped.to(tn.f16) @ tn.load(a)
            tn.store(y.tiled(64, 16)[0, 0], again[:, :16] + again[:, 16:])
            tn.store(y.tiled(64, 16)[0, 1], again[:, ::2] - again[:, 1::2])

    a, y = np.random.default_rng(0).integers(-2, 3, (64, 32)).astype(np.float16), np.empty((64, 32), np.float32)
    gated(a, y)
    again = np.roll(a @ a.T, 32, axis=1).astype(np.float32) @ a
    np.testing.assert_array_equal(y, np.hstack([again[:, :16] + again[:, 16:], again[:, ::2] - again[:, 1::2]]))
    assert not lowered(gated).exchanges


def test_a_shared_tile_is_indexed_by_tiles_and_scalars(backend):
    @tn.kernel
    def look_up(
        x: Annotated[tn.In, tn.f16, 24, 32],
        at: Annotated[tn.In, tn.i64, 16],
        y: Annotated[tn.Out, tn.f16, 5, 16, 32],
        row: tn.i32,
    ):
        for _ in tn.tiles(1):
            table, rows = tn.shared(tn.load(x)), tn.load(at)
            (columns,) = tn.indices(32)
            tn.store(y[0], table[rows])
            tn.store(y[1], table[rows[:, None], (columns * 5 + 1) % 33])
            tn.store(y[2], table[row] + table[3, 4] + table[row + 30, None, ::-1])
            tn.store(y[3], table.T[columns % 7, 4:20].T)
            tn.store(y[4], (tn.load(x) > 0)[rows.to(tn.u8)].to(tn.f16))

    x = np.random.default_rng(0).integers(-50, 50, (24, 32)).astype(np.float16)
    at = np.array([3, 0, 23, 24, -1, 2**32 + 1, 7, 7, 1, 2, 3, 4, 5, 6, 22, 9])
    y = np.empty((5, 16, 32), np.float16)
    look_up(x, at, y, 5)
    padded, rows = np.pad(x, ((0, 256), (0, 1))), np.where((at >= 0) & (at < 24), at, 24)
    np.testing.assert_array_equal(y[0], padded[rows, :32])
    np.testing.assert_array_equal(y[1], padded[rows[:, None], (np.arange(32) * 5 + 1) % 33])
    np.testing.assert_array_equal(y[2], np.broadcast_to(x[5] + x[3, 4], (16, 32)))
    np.testing.assert_array_equal(y[3], x[4:20, np.arange(32) % 7])
    np.testing.assert_array_equal(y[4], padded[at.astype(np.uint8), :32] > 0)


def decayed(warps):
    @tn.kernel(schedule=tn.Schedule(warps=warps))
    def decay(
        q: Annotated[tn.In, tn.f16, 64, 32],
        gates: Annotated[tn.In, tn.f32, 64],
        y: Annotated[tn.Out, tn.f32, 64, 32],
    ):
        for _ in tn.tiles(1):
            g = tn.cumsum(tn.load(gates), axis=0)
            scores = tn.load(q) @ tn.load(q).T
            weights = scores * (g[:, None] - g[None, :])
            tn.store(y, weights.to(tn.f16) @ tn.load(q))

    return decay


@pytest.mark.parametrize("warps", [(4, 1), (2, 2)])
def test_two_layouts_meet_between_two_products(backend, warps):
    rng = np.random.default_rng(0)
    q, gates = rng.integers(-1, 2, (64, 32)).astype(np.float16), rng.integers(-1, 2, 64).astype(np.float32)
    y = np.empty((64, 32), np.float32)
    decayed(warps)(q, gates, y)
    g = gates.cumsum()
    np.testing.assert_array_equal(y, (q @ q.T * (g[:, None] - g[None, :])) @ q)


def test_the_smallest_tile_is_exchanged_and_explain_says_what_that_costs():
    def exchanges(warps):
        return [note for line in notes(lowered(decayed(warps))).values() for note in line if "exchange:" in note]

    (vector,) = exchanges((4, 1))
    assert "g, f32 (1, 64), goes through shared memory" in vector
    assert "A thread writes 8 bytes, waits at a barrier and reads 64" in vector
    assert "f16 (64, 64), goes through shared memory, since the matmul at test_shapes.py:" in exchanges((2, 2))[1]
