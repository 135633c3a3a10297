"""Loops that run while a condition holds, and leaving a trip, a loop or a work item early."""

from typing import Annotated

import numpy as np
import pytest

import turnout as tn
from turnout.tools.check.variant import MAX_TRIPS


def test_a_while_loop_counts_collatz_steps(backend):
    @tn.kernel(schedule=tn.Schedule(persistent=True))
    def collatz(x: Annotated[tn.In, tn.i64, "n"], steps: Annotated[tn.Out, tn.i32, "n"]):
        for (i,) in tn.tiles(x.shape[0]):
            n, taken = tn.var(tn.load(x[i])), tn.var(0)
            for trip in tn.while_loop(lambda: n > 1):
                taken.set(trip + 1)
                is_even = n % 2 == 0
                n.set(tn.where(is_even, n // 2, 3 * n + 1))
                tn.continue_if(is_even)
                tn.break_if(n > 2**40)
            tn.store(steps[i], taken)

    steps = np.empty(5, np.int32)
    collatz(np.array([1, 2, 27, 0, 2**39 + 1]), steps)
    assert steps.tolist() == [0, 1, 111, 0, 1]


def walk(x, i, reverse):
    """What the kernel below leaves for one row."""
    total = 0
    for j in range(4)[:: -1 if reverse else 1]:
        for k in range(4):
            value = x[i, j, k]
            if value == 0:
                continue
            if value > 4:
                if value == 9:
                    return -1
                if value == 8:
                    break
                total += 100
            total += value
        if total % 7 == 0:
            break
        total += 1000
    return total


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.long)])
def test_exits_from_inner_blocks_do_what_pythons_do(backend, reverse):
    @tn.kernel
    def exits(x: Annotated[tn.In, tn.i32, "n", 4, 4], y: Annotated[tn.Out, tn.i32, "n"]):
        for (i,) in tn.tiles(x.shape[0]):
            total = tn.var(0)
            for j in tn.loop(4, reverse=reverse):
                for k in tn.loop(4):
                    value = tn.load(x[i, j, k])
                    tn.continue_if(value == 0)
                    with tn.when(value > 4):
                        tn.return_if(value == 9)
                        tn.break_if(value == 8)
                        total += 100
                    total += value
                tn.break_if(total % 7 == 0)
                total += 1000
            tn.store(y[i], total)

    x, y = np.random.default_rng(0).integers(0, 10, (24, 4, 4), np.int32), np.full(24, -1, np.int32)
    exits(x, y)
    assert y.tolist() == [walk(x, i, reverse) for i in range(24)]
    assert 3 < (y == -1).sum() < 21


def test_a_pipelined_product_stops_early_and_whole_items_are_skipped(backend):
    @tn.kernel(schedule=tn.Schedule(depth=3, persistent=True))
    def until_large(
        a: Annotated[tn.In, tn.f16, 64, "k"],
        limits: Annotated[tn.In, tn.f32, "n"],
        c: Annotated[tn.Out, tn.f32, "n", 64, 64],
    ):
        for (i,) in tn.tiles(c.shape[0]):
            limit = tn.load(limits[i])
            tn.return_if(limit < 0)
            acc = tn.var(tn.load(a[:, 0:16]) @ tn.load(a[:, 0:16]).T)
            for k in tn.loop(1, tn.cdiv(a.shape[1], 16)):
                part = tn.load(a[:, k * 16 : (k + 1) * 16])
                acc += part @ part.T
                tn.break_if(acc.max() > limit)
            tn.store(c[i], acc)

    a = np.random.default_rng(0).integers(-1, 2, (64, 120)).astype(np.float16)
    limits, c = np.float32([0, -1, 50, 1000, 40]), np.zeros((5, 64, 64), np.float32)
    until_large(a, limits, c)
    sums = [a[:, :end].astype(np.float32) @ a[:, :end].T for end in range(32, 129, 16)]
    for limit, result in zip(limits, c):
        np.testing.assert_array_equal(result, next((s for s in sums if s.max() > limit), sums[-1]) * (limit >= 0))


@pytest.mark.parametrize("backend", ["reference"], indirect=True)
def test_a_call_may_make_more_trips_than_a_check_allows(backend):
    @tn.kernel
    def count(y: Annotated[tn.Out, tn.i32, 1]):
        for _ in tn.tiles(1):
            n = tn.var(0)
            for _ in tn.while_loop(lambda: n <= MAX_TRIPS):
                n += 1
            tn.store(y[0], n)

    y = np.zeros(1, np.int32)
    count(y)
    assert y[0] == MAX_TRIPS + 1
