"""What a script finds in a kernel's outputs under the profiler."""

from typing import Annotated

import numpy as np
import pytest

import turnout as tn
from turnout.tools.profile import outputs, profiling

Rows = Annotated[tn.In, tn.f32, "n", 128]


@pytest.fixture(autouse=True)
def nothing_is_quick(monkeypatch):
    """Small launches stand for large ones."""
    monkeypatch.setattr(outputs, "QUICK", 0)


@tn.kernel
def double(x: Rows, y: Annotated[tn.Out, tn.f32, "n", 128], total: Annotated[tn.InOut, tn.f32, 128]):
    for (i,) in tn.tiles(x.shape[0]):
        tn.store(y[i], 2 * tn.load(x[i]))
        tn.store(total, tn.load(x[i]), add=True)


@tn.kernel
def count(x: Rows, counts: Annotated[tn.Out, tn.i32, "n"]):
    for (i,) in tn.tiles(x.shape[0]):
        tn.store(counts[i], tn.load(x[i, 0]).to(tn.i32))


@tn.kernel
def steered(x: Rows, trips: Rows, y: Annotated[tn.Out, tn.f32, "n", 128]):
    for (i,) in tn.tiles(x.shape[0]):
        for trip in tn.loop(tn.load(trips[i, 0]).to(tn.i32)):
            tn.store(y[trip], tn.load(x[trip]))


@tn.kernel
def both(
    x: Rows,
    halves: Annotated[tn.InOut, tn.f32, "n"],
    trips: Annotated[tn.InOut, tn.f32, "n"],
    y: Annotated[tn.Out, tn.f32, "n", 128],
):
    for (i,) in tn.tiles(x.shape[0]):
        tn.store(halves[i], tn.load(x[i, 0]))
    for (i,) in tn.tiles(x.shape[0]):
        tn.store(trips[i], 2 * tn.load(halves[i]))
    for (i,) in tn.tiles(x.shape[0]):
        for _ in tn.loop(tn.load(trips[i]).to(tn.i32)):
            tn.store(y[i], tn.load(x[i]))


@tn.kernel
def draw(x: Rows, counter: Annotated[tn.InOut, tn.i32, 1], y: Annotated[tn.Out, tn.f32, "n", 128]):
    for (i,) in tn.tiles(x.shape[0]):
        tn.store(y[tn.atomic_add(counter[0], 1)], tn.load(x[i]))


@pytest.fixture
def x():
    return np.full((20, 128), 3, np.float32)


def rows_copied(launch):
    return launch.l2_bytes // (20 * 2 * 512)  # by each item


def test_a_large_launch_leaves_random_numbers_in_its_outputs_and_its_other_tensors_alone(x):
    y, total = np.full_like(x, np.nan), np.full(128, 7, np.float32)
    with profiling(lines=False) as launches:
        double(x, y, total)
    assert not launches[0].ran_in_full
    assert 0 <= y.min() < 0.1 < 0.9 < y.max() <= 1
    assert (total == 7).all()


@pytest.mark.parametrize("why", ["it is quick", "it is named"])
def test_a_launch_runs_in_full(x, why, monkeypatch):
    monkeypatch.setattr(outputs, "QUICK", 1e8 if why == "it is quick" else 0)
    y, total = np.empty_like(x), np.zeros(128, np.float32)
    with profiling(in_full=["double"] if why == "it is named" else [], lines=False) as launches:
        double(x, y, total)
        double(x, y, total)
    assert [launch.ran_in_full for launch in launches] == [True, True]
    assert (y == 6).all() and (total == 2 * 20 * 3).all()


def test_integers_are_computed_since_they_may_steer(x):
    counts = np.empty(20, np.int32)
    with profiling(lines=False):
        count(x, counts)
    assert (counts == 3).all()


def test_a_long_wait_for_integers_is_announced_and_can_be_skipped(x, monkeypatch):
    monkeypatch.setattr(outputs, "SLOW", 0)
    counts = np.full(20, -1, np.int32)
    with profiling(lines=False), pytest.warns(UserWarning, match="computed in full.*pass --skip count"):
        count(x, counts)
    with profiling(skipped=["count"], lines=False) as launches:
        count(x, counts)
    assert not launches[0].ran_in_full and (counts == 0).all()


def test_a_launch_that_steers_a_later_one_of_its_call_runs_in_full_and_so_does_one_that_feeds_it(x):
    with profiling(lines=False) as launches:
        both(x, np.zeros(20, np.float32), np.zeros(20, np.float32), np.empty_like(x))
    assert [launch.ran_in_full for launch in launches] == [True, True, False]
    assert rows_copied(launches[2]) == 6


@pytest.mark.parametrize("overwritten", [False, True])
def test_floats_are_computed_once_a_later_call_is_steered_by_them(x, overwritten):
    trips = np.empty_like(x)
    with profiling(lines=False) as launches:
        double(x, trips, np.zeros(128, np.float32))
        if overwritten:
            trips[:] = 4
        steered(x, trips, np.empty_like(x))
    assert launches[0].ran_in_full != overwritten
    assert rows_copied(launches[1]) == (4 if overwritten else 6)


def test_a_repeated_call_is_profiled_again_if_other_values_steer_it(x):
    with profiling(lines=False) as launches:
        for trips in (2, 5, 2):
            steered(x, np.full_like(x, trips), np.empty_like(x))
    assert list(map(rows_copied, launches)) == [2, 5, 2]


def test_a_launch_that_its_own_atomics_steer_runs_once(x):
    counter, y = np.zeros(1, np.int32), np.empty_like(x)
    with profiling(lines=False) as launches:
        draw(x, counter, y)
    assert counter[0] == 20 and (y == 3).all()
    assert launches[0].bytes_by_tensor == {"x": x.nbytes, "y": y.nbytes, "counter": 64}


def test_calls_after_the_profile_compute_their_results_again(x):
    y, total = np.empty_like(x), np.zeros(128, np.float32)
    with profiling(lines=False) as launches:
        double(x, y, total)
    double(x, y, total)
    assert len(launches) == 1 and (y == 6).all()
