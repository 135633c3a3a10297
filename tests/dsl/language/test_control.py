"""Loops, branches, variables and launches."""

from typing import Annotated

import numpy as np
import pytest

import turnout as tn


@pytest.mark.parametrize("reverse", [False, True])
def test_a_split_loop_keeps_its_order_for_any_bounds(backend, reverse):
    @tn.kernel
    def history(out: Annotated[tn.Out, tn.i32, 1], start: tn.i32, stop: tn.i32, low: tn.i32, high: tn.i32):
        for _ in tn.tiles(1):
            state = tn.var(1)
            for j in tn.loop(start, stop, reverse=reverse):
                with tn.when(j + 1 > high, split=True):
                    state += 100
                with tn.when(low - j >= 1, split=True):
                    state ^= 5
                state.set((state * 31 + j) % 10007)
            tn.store(out[0], state)

    out = np.zeros(1, np.int32)
    for start, stop, low, high in [
        (0, 9, 3, 6),
        (-4, 3, 9, -9),
        (2, 8, 6, 4),
        (5, 5, 0, 0),
        (7, 2, 3, 4),
        (0, 4, -2, 9),
    ]:
        history(out, start, stop, low, high)
        state = 1
        for j in range(start, stop)[:: -1 if reverse else 1]:
            state = ((state + 100 * (j >= high) ^ 5 * (j < low)) * 31 + j) % 10007
        assert out[0] == state


def test_a_read_of_a_variable_is_a_snapshot(backend):
    @tn.kernel
    def fibonacci(out: Annotated[tn.Out, tn.i32, 2, 32], n: tn.i32):
        for _ in tn.tiles(1):
            a, b = tn.var(tn.indices(32)[0]), tn.var(tn.full(32, 1, tn.i32))
            bound = tn.var(n)
            for _ in tn.loop(bound):
                total = a + b
                a.set(b)
                b.set(total)
                bound += 1
            tn.store(out[0], a)
            tn.store(out[1], b)

    out = np.zeros((2, 32), np.int32)
    fibonacci(out, 5)
    np.testing.assert_array_equal(out, [3 * np.arange(32) + 5, 5 * np.arange(32) + 8])


def test_nested_loops_and_a_branch_on_loaded_data(backend):
    @tn.kernel
    def positive_rows(x: Annotated[tn.In, tn.f32, "n", 64], out: Annotated[tn.Out, tn.f32, "n", 64]):
        for (i,) in tn.tiles(x.shape[0]):
            total = tn.var(tn.zeros(64))
            for j in tn.loop(i + 1):
                for k in tn.loop(j, i + 1):
                    row = tn.load(x[k])
                    with tn.when(row.sum(axis=0)[0] > 0):
                        total += row
            tn.store(out[i], total)

    x = np.random.default_rng(1).integers(-9, 10, (5, 64)).astype(np.float32)
    out = np.zeros_like(x)
    positive_rows(x, out)
    np.testing.assert_array_equal(out, np.cumsum(x * (x.sum(1) > 0)[:, None] * np.arange(1, 6)[:, None], 0))


def test_a_work_item_sees_its_own_stores_and_a_launch_sees_the_last_one_s(backend):
    @tn.kernel
    def shuffle(x: Annotated[tn.InOut, tn.f32, "m", 64, 64], sums: Annotated[tn.Out, tn.f32, 64, 64]):
        for (i,) in tn.tiles(x.shape[0]):
            for _ in tn.loop(3):
                tn.store(x[i], tn.shared(tn.load(x[i])).T + 1)
                tn.store(x[i, 0], tn.load(x[i, 63]) * 2)
        for _ in tn.tiles(1):
            tn.store(sums, tn.load(x[0]) + tn.load(x[1]))

    x = np.arange(2 * 64 * 64, dtype=np.float32).reshape(2, 64, 64)
    want, sums = x.copy(), np.zeros((64, 64), np.float32)
    for _ in range(3):
        want = want.transpose(0, 2, 1) + 1
        want[:, 0] = want[:, 63] * 2
    shuffle(x, sums)
    np.testing.assert_array_equal(x, want)
    np.testing.assert_array_equal(sums, want.sum(0))


@pytest.mark.parametrize(
    ("plan", "interleave"),
    [(tn.Schedule(group=3), False), (tn.Schedule(persistent=True, last_first=True), True), (tn.Schedule(), False)],
)
def test_every_order_of_work_takes_each_item_once(backend, plan, interleave):
    @tn.kernel(schedule=plan)
    def count(out: Annotated[tn.InOut, tn.i32, "a", "b", "c", tn.Strides(unit=None)], together: tn.i32):
        for i, j, k in tn.tiles(*out.shape, interleave=together if interleave else 1):
            tn.store(out[i, j, k], tn.load(out[i, j, k]) + 1)

    for shape, together in [((7, 3, 2), 4), ((1, 1, 1), 0), ((2, 5, 1), 99), ((4, 0, 2), 1), ((0, 2, 2), 2)]:
        out = np.zeros(shape, np.int32)
        count(out, together)
        assert (out == 1).all()


def test_a_kernel_may_use_any_names(backend):
    @tn.kernel
    def größe(cute: Annotated[tn.Out, tn.i32, '1 size"\n'], thread: tn.i32, fold: tn.i32):
        for (block,) in tn.tiles(1):
            offset_1, offset_2, stop_1, stop_2, step_1, start_2 = (thread + block + n for n in range(6))
            pred, r, self, Int32, λ = tn.var(0), offset_1 * 2, fold + block, thread - block, fold * thread + block
            for c in tn.loop(3, reverse=True):
                with tn.when(c > 0):
                    pred += offset_1 + offset_2 + stop_1 + stop_2 + step_1 + start_2 + r + self + Int32 + λ
            tn.store(cute.tiled(4)[0], pred + tn.indices(4)[0])

    out = np.zeros(4, np.int32)
    größe(out, 10, 7)
    np.testing.assert_array_equal(out, 2 * (75 + 20 + 7 + 10 + 70) + np.arange(4))


def test_long_unrolled_chains_of_scalars(backend):
    def scramble(value, times):
        for _ in range(times):
            value = (value * 3 + 1) % 101
        return value

    @tn.kernel
    def chains(out: Annotated[tn.Out, tn.i32, 101], seed: tn.i32):
        on_host = scramble(seed, 400)
        for (i,) in tn.tiles(1):
            at = scramble(on_host + i, 400)
            for j in tn.loop(4):
                same = j
                for _ in range(40):
                    same = same + same - same
                with tn.when(same < 3, split=True):
                    tn.store(out[at], j)

    out = np.zeros(101, np.int32)
    chains(out, 7)
    np.testing.assert_array_equal(out, 2 * (np.arange(101) == scramble(7, 800)))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_loop_split_at_two_bounds(backend, reverse):
    @tn.kernel
    def marks(y: Annotated[tn.Out, tn.i32, 2, "n", tn.Strides(unit=None)], low: tn.i32, high: tn.i32, most: tn.i32):
        for _ in tn.tiles(1):
            trip = tn.var(0)
            for j in tn.loop(y.shape[1], reverse=reverse):
                trip += 1
                outside = (j >= high) | (j < low)
                with tn.when(outside, split=True):
                    tn.store(y[0, j], trip)
                with tn.when(~outside & (j + 1 > 3) & (j <= most) & ~(j > most), split=True):
                    tn.store(y[1, j], trip)

    j = np.arange(9)
    trip = 9 - j if reverse else j + 1
    for low, high in [(2, 6), (6, 2), (-3, 4), (5, 99), (4, 4), (99, 100), (-(2**31), 2**31 - 1)]:
        marks(y := np.zeros((2, 9), np.int32), low, high, 2**31 - 1)
        outside = (j >= high) | (j < low)
        np.testing.assert_array_equal(y, [trip * outside, trip * (~outside & (j > 2))])
