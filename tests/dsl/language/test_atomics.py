"""Atomics that give the old value, and flags between work items."""

from typing import Annotated

import numpy as np
import pytest

import turnout as tn


@pytest.mark.parametrize("size", [8, pytest.param(512, marks=pytest.mark.long)])
def test_each_addition_sees_another_old_value(backend, size):
    @tn.kernel
    def slots(
        keys: Annotated[tn.In, tn.i64, "n"],
        counts: Annotated[tn.InOut, tn.i32, 4],
        slot: Annotated[tn.Out, tn.i32, "n"],
    ):
        for (i,) in tn.tiles(tn.cdiv(keys.shape[0], size)):
            old = tn.atomic_add(counts[tn.load(keys.tiled(size)[i], fill=-1)], 1)
            # Every thread along the new axis needs the old value, whichever of them did the addition.
            tn.store(slot.tiled(size)[i], (old[:, None] + tn.zeros((size, 32), tn.i32)).min(axis=1)[:, 0])

    keys = np.random.default_rng(0).integers(-1, 5, 3 * size - 2)
    counts, slot = np.zeros(4, np.int32), np.empty(len(keys), np.int32)
    slots(keys, counts, slot)
    for key in range(4):
        assert sorted(slot[keys == key]) == list(range(counts[key])) == list(range((keys == key).sum()))
    assert not slot[(keys < 0) | (keys > 3)].any()


@pytest.mark.parametrize(
    "dtype", [tn.f32, tn.i64, *(pytest.param(each, marks=pytest.mark.long) for each in (tn.i32, tn.u32))], ids=str
)
def test_each_operation_changes_memory_and_gives_what_was_there(backend, dtype):
    @tn.kernel(schedule=tn.Schedule(warps=(1, 1)))
    def update(
        x: Annotated[tn.In, dtype, 2, 64],
        state: Annotated[tn.InOut, dtype, 5, 64],
        old: Annotated[tn.Out, dtype, 5, 64],
    ):
        for _ in tn.tiles(1):
            new = tn.load(x[0])
            for n, function in enumerate((tn.atomic_add, tn.atomic_max, tn.atomic_min, tn.atomic_exchange)):
                tn.store(old[n], function(state[n], new))
            tn.store(old[4], tn.atomic_cas(state[4], tn.load(x[1]), new))

    rng = np.random.default_rng(0)
    x, before = (rng.integers(-2, 3, (rows, 64)).astype(dtype.numpy) for rows in (2, 5))
    if dtype is tn.f32:
        x[0, :4] = np.nan, -np.nan, np.inf, -np.inf
    state, old = before.copy(), np.empty_like(before)
    update(x, state, old)
    np.testing.assert_array_equal(old, before)
    swapped = np.where(before[4] == x[1], x[0], before[4])
    wanted = before[0] + x[0], np.maximum(before[1], x[0]), np.minimum(before[2], x[0]), x[0], swapped
    np.testing.assert_array_equal(state, wanted)


@pytest.mark.parametrize("dtype", [tn.bf16, pytest.param(tn.f16, marks=pytest.mark.long)], ids=str)
def test_halves_are_added_one_at_a_time(backend, dtype):
    @tn.kernel(schedule=tn.Schedule(warps=(1, 1)))
    def count(total: Annotated[tn.InOut, dtype, 8], old: Annotated[tn.Out, dtype, 32]):
        for _ in tn.tiles(1):
            tn.store(old, tn.atomic_add(total[tn.indices(32)[0] % 2], 1.0))

    total, old = np.full(8, 3, dtype.numpy), np.empty(32, dtype.numpy)
    count(total, old)
    assert total.tolist() == [19, 19] + [3] * 6
    assert sorted(old[::2].tolist()) == sorted(old[1::2].tolist()) == list(range(3, 19))


def test_the_last_item_to_finish_sees_what_all_have_stored(backend):
    @tn.kernel
    def total(
        x: Annotated[tn.In, tn.f32, 6, 128],
        parts: Annotated[tn.InOut, tn.f32, 6, 128],
        done: Annotated[tn.InOut, tn.i32, 1],
        y: Annotated[tn.Out, tn.f32, 1, 128],
    ):
        for (i,) in tn.tiles(6):
            tn.store(parts[i], tn.load(x[i]) * 2)
            tn.return_if(tn.atomic_add(done[0], 1) < 5)
            tn.store(y, tn.load(parts).sum(axis=0))

    x, y = np.arange(768, dtype=np.float32).reshape(6, 128), np.empty((1, 128), np.float32)
    total(x, np.full_like(x, np.nan), np.zeros(1, np.int32), y)
    np.testing.assert_array_equal(y[0], 2 * x.sum(0))


def test_a_lock_guards_a_plain_update(backend):
    @tn.kernel
    def locked(lock: Annotated[tn.InOut, tn.i32, 1], total: Annotated[tn.InOut, tn.f32, 128]):
        for (i,) in tn.tiles(5):
            for _ in tn.while_loop(lambda: tn.atomic_cas(lock[0], 0, 1) != 0):
                pass
            tn.store(total, tn.load(total) + i)
            tn.atomic_exchange(lock[0], 0)

    lock, total = np.zeros(1, np.int32), np.ones(128, np.float32)
    locked(lock, total)
    assert (total == 11).all() and not lock.any()


def chained(plan, step=1):
    """Each item adds its product to the sum of the one `step` before it."""

    @tn.kernel(schedule=plan)
    def prefixes(
        a: Annotated[tn.In, tn.f16, "n", 64, 16],
        sums: Annotated[tn.InOut, tn.f32, "n", 64, 64],
        flags: Annotated[tn.InOut, tn.i32, "n"],
    ):
        for inner, outer in tn.tiles(2, a.shape[0] // 2):
            i = 2 * outer + inner
            own = tn.load(a[i]) @ tn.load(a[i]).T
            tn.wait(flags[i - step], 3)
            tn.store(sums[i], own + tn.load(sums[i - step]))
            tn.signal(flags[i], 3)

    return prefixes


@pytest.mark.parametrize("persistent", [False, True])
def test_an_item_waits_for_the_one_before(backend, persistent):
    a = np.random.default_rng(0).integers(-2, 3, (6, 64, 16)).astype(np.float16)
    kernel = chained(tn.Schedule(persistent=persistent))
    for _ in range(2):  # The first call must leave the scheduler's counter as it found it.
        sums, flags = np.full((6, 64, 64), np.nan, np.float32), np.zeros(6, np.int32)
        kernel(a, sums, flags)
        np.testing.assert_array_equal(sums, (a @ a.swapaxes(1, 2)).astype(np.float32).cumsum(0))
        assert (flags == 3).all()


def arguments():
    return np.zeros((4, 64, 16), np.float16), np.zeros((4, 64, 64), np.float32), np.zeros(4, np.int32)


def test_waiting_for_a_later_item_is_a_deadlock_at_its_line(reference):
    with pytest.raises(tn.DeviceError, match=r"test_atomics.py:\d+: deadlock: .* flags\[1\] to reach 3, .* at 0"):
        chained(tn.Schedule(), step=-1)(*arguments())


def test_a_schedule_cannot_reorder_items_that_wait():
    with pytest.raises(tn.KernelError, match=r"wait for each other, .* no group and no last_first"):
        chained(tn.Schedule(group=2, last_first=True))(*arguments())


def test_a_lock_that_nobody_frees_is_a_deadlock(backend):
    @tn.kernel
    def stuck(lock: Annotated[tn.InOut, tn.i32, 1]):
        for _ in tn.tiles(2):
            for _ in tn.while_loop(lambda: tn.atomic_cas(lock[0], 0, 1) != 0):
                pass

    with pytest.raises(tn.DeviceError, match="deadlock"):
        stuck(np.zeros(1, np.int32))
