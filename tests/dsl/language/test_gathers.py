"""Views that are indexed by tiles, and slices that end at run time, on their way to registers and to `@`."""

from typing import Annotated

import numpy as np
import pytest
from watching_races import races_are_faults  # noqa: F401

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.lowering.driver.build import lower_variant

ANY = tn.Strides(unit=None)


def small(*shape, dtype=np.float16):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(dtype)


def taken(x, index, fill=0):
    """NumPy's indexing of the first axis, but with no wrapping."""
    inside = (index >= 0) & (index < len(x))
    return np.where(inside.reshape(inside.shape + (1,) * (x.ndim - 1)), x[np.where(inside, index, 0)], fill)


def emitted(kernel, arch):
    return lower_variant(definition_of(kernel).trace(arch, {}), {}).launches[0][1].source


def test_rows_are_gathered_and_scattered(backend):
    @tn.kernel
    def shuffle(
        x: Annotated[tn.In, tn.f32, "m", "n"],
        sources: Annotated[tn.In, tn.i32, "count"],
        targets: Annotated[tn.In, tn.i32, "count"],
        y: Annotated[tn.Out, tn.f32, "m", "n"],
    ):
        for (i,) in tn.tiles(tn.cdiv(sources.shape[0], 16)):
            source, target = (tn.load(index.tiled(16)[i], fill=-1) for index in (sources, targets))
            tn.store(y[2:][target].tiled(16, 32)[0, 0], tn.load(x[source].tiled(16, 32)[0, 0], fill=9))

    x, y = small(40, 24, dtype=np.float32), np.zeros((40, 24), np.float32)
    sources, targets = np.int32([*range(38, 20, -1), -1, 40, 2**31 - 1]), np.int32([-2, *range(3, 40, 2), 0])
    shuffle(x, sources, targets, y)
    want, kept = np.zeros_like(y), (targets >= 0) & (targets < 38)
    want[2 + targets[kept]] = taken(x, sources, 9)[kept]
    np.testing.assert_array_equal(y, want)


def test_tiles_of_indices_broadcast_and_take_the_first_one_s_place(backend):
    @tn.kernel
    def pick(x: Annotated[tn.In, tn.i32, 3, "a", 5, "b", ANY], y: Annotated[tn.Out, tn.i32, 5, 8, 3, 4, ANY]):
        for _ in tn.tiles(1):
            across, down = tn.indices(8)[0], tn.indices((4, 1))[0]
            tn.store(y, tn.load(x[:, 7 - across, :, 2 * down].permute(3, 2, 0, 1)))

    x, y = np.arange(3 * 8 * 5 * 7, dtype=np.int32).reshape(3, 8, 5, 7), np.zeros((5, 8, 3, 4), np.int32)
    pick(x, y)
    np.testing.assert_array_equal(y, x[:, ::-1, :, ::2].transpose(2, 1, 0, 3))


def test_an_index_that_the_launch_works_out(backend):
    @tn.kernel
    def product(a: Annotated[tn.In, tn.f16, 64, 32], c: Annotated[tn.Out, tn.f32, 64, 64]):
        for _ in tn.tiles(1):
            index = abs(tn.load(a, name="whole").sum(axis=1)[:, 0]).to(tn.i32)
            tn.store(c, tn.load(a[index]) @ tn.load(a).T)

    a, c = small(64, 32), np.zeros((64, 64), np.float32)
    product(a, c)
    np.testing.assert_array_equal(c, taken(a, abs(a.sum(1)).astype(int)) @ a.T)


def paged_product(warps, depth, width, column_major):
    """The left operand's rows, and the right one's steps along k, are looked up in tables."""
    order = tn.Strides(unit=0 if column_major else 1)

    @tn.kernel(schedule=lambda arch: tn.Schedule(warps=warps, depth=depth, persistent=True, balance=arch == tn.sm90))
    def product(
        a: Annotated[tn.In, tn.f16, "m", "k"],
        b: Annotated[tn.In, tn.f16, *(("n", "steps") if column_major else ("steps", "n")), order],
        rows: Annotated[tn.In, tn.i32, "count"],
        steps: Annotated[tn.In, tn.i32, "k"],
        c: Annotated[tn.Out, tn.f32, "count", "n"],
    ):
        bm = 16 * warps[0]
        for (i,) in tn.tiles(tn.cdiv(rows.shape[0], bm)):
            acc = tn.var(tn.zeros((bm, width)))
            for j in tn.loop(tn.cdiv(a.shape[1], 32)):
                left = tn.load(a[tn.load(rows.tiled(bm)[i])].tiled(bm, 32)[0, j])
                step = tn.load(steps.tiled(32)[j], fill=-1)
                right = (
                    tn.load(b[:, step].tiled(width, 32)[0, 0]).T
                    if column_major
                    else tn.load(b[step].tiled(32, width)[0, 0])
                )
                acc += left @ right
            tn.store(c.tiled(bm, width)[i, 0], acc)

    return product


@pytest.mark.parametrize("shape", [((4, 1), 1, 48, False), ((8, 1), 3, 64, True)], ids=str)
def test_gathered_operands_are_loaded_ahead(backend, shape):
    product, n, column_major = paged_product(*shape), shape[2] - 8, shape[3]
    for k in (8, 104):
        a, b, c = small(50, k), small(70, n), np.zeros((300, n), np.float32)
        rows, steps = (np.random.default_rng(k).integers(-2, 72, count).astype(np.int32) for count in (300, k))
        product(a, b.T if column_major else b, rows, steps, c)
        np.testing.assert_array_equal(c, taken(a, rows) @ taken(b, steps))
    assert "publish_copies(" in emitted(product, Branch.sm90) and "copy_async(" in emitted(product, Branch.sm80)


@tn.kernel(schedule=tn.Schedule(depth=2))
def ragged(
    a: Annotated[tn.In, tn.f16, "m", 64],
    lengths: Annotated[tn.In, tn.i32, "count"],
    c: Annotated[tn.Out, tn.f16, "m", 64],
):
    """Each run of rows times its own first rows. A variable adds up where the run starts."""
    for (run,) in tn.tiles(lengths.shape[0]):
        before = tn.var(0)
        for earlier in tn.loop(run):
            before += tn.load(lengths[earlier])
        first = tn.maximum(before, 0)
        rows = slice(first, first + tn.load(lengths[run]))
        acc = tn.var(tn.zeros((64, 64)))
        for j in tn.loop(a[rows].tiled(64).shape[0]):
            acc += tn.load(a[rows].tiled(64, 64)[j, 0]) @ tn.load(a[rows].tiled(64, 64)[0, 0]).T
        tn.store(c[rows].tiled(64, 64)[0, 0], acc.to(tn.f16))


def test_slices_that_end_at_run_time(backend):
    a, c, lengths = small(300, 64), np.full((300, 64), 99, np.float16), np.int32([5, 0, 64, 130, 1, 200, 7])
    ragged(a, lengths, c)
    want = np.full_like(c, 99)
    for first, length in zip(np.cumsum(lengths) - lengths, lengths):
        run = np.zeros((192, 64))
        count = len(part := a[first : first + length])
        run[:count] = part
        want[first : first + min(count, 64)] = (run.reshape(3, 64, 64).sum(0) @ run[:64].T)[:count]
    np.testing.assert_array_equal(c, want)


def test_tma_moves_those_slices():
    source = emitted(ragged, Branch.sm90)
    assert "tma_load(" in source and "tma_store(" in source and "copy_async(" not in source


@pytest.mark.parametrize("source", ["variable", "tile"])
def test_an_address_from_an_early_stage_reaches_a_late_one(backend, source):
    @tn.kernel(schedule=tn.Schedule(depth=2, order=("scores", tn.lag("output"), "weights")))
    def lagged(
        a: Annotated[tn.In, tn.f16, "m", 64], steps: Annotated[tn.In, tn.i32, 2], c: Annotated[tn.Out, tn.f32, 64, 64]
    ):
        for _ in tn.tiles(1):
            base, acc, blocks = tn.var(0), tn.var(tn.zeros((64, 64))), a.tiled(64, 64)
            for n in tn.loop(2):
                base += tn.load(steps[n])
            fixed, one = tn.load(blocks[0, 0], name="fixed"), tn.load(steps.tiled(1)[1]) + 1
            for j in tn.loop(4):
                with tn.stage("scores"):
                    s = fixed @ tn.load(blocks[j, 0]).T
                with tn.stage("weights"):
                    block, w = (base if source == "variable" else one[0]) + j, (s > 0).to(tn.f16)
                with tn.stage("output"):
                    acc += w @ tn.load(blocks[block, 0])
            tn.store(c, acc)

    a, c = small(6, 64, 64), np.zeros((64, 64), np.float32)
    lagged(a.reshape(-1, 64), np.int32([1, 1]), c)
    np.testing.assert_array_equal(c, sum((a[0] @ a[j].T > 0).astype(np.float32) @ a[2 + j] for j in range(4)))


def test_a_loop_s_first_copies_follow_the_tile_that_they_need(backend):
    @tn.kernel(schedule=tn.Schedule(depth=2))
    def shifted(
        a: Annotated[tn.In, tn.f16, "m", 64], at: Annotated[tn.In, tn.i32, 1], c: Annotated[tn.Out, tn.f32, 64, 64]
    ):
        for _ in tn.tiles(1):
            acc, first = tn.var(tn.zeros((64, 64))), tn.load(at) + 1
            for j in tn.loop(3):
                block = tn.load(a.tiled(64, 64)[first[0] + j, 0])
                acc += block @ block.T
            tn.store(c, acc)

    a, c = small(5, 64, 64), np.zeros((64, 64), np.float32)
    shifted(a.reshape(-1, 64), np.int32([1]), c)
    np.testing.assert_array_equal(c, (a[2:] @ a[2:].mT).sum(0))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 1, 0, 3)], ids=str)
def test_a_run_time_end_in_four_dimensions(backend, order):
    """The first dimension then has no place in the tensor map, so the kernel itself keeps to its edges."""

    @tn.kernel
    def square(
        a: Annotated[tn.In, tn.f16, "rows", "m", "heads", 64],
        c: Annotated[tn.Out, tn.f16, "rows", "m", "heads", 64],
        row: tn.i32,
        first: tn.i32,
        last: tn.i32,
    ):
        for (h,) in tn.tiles(a.shape[2]):
            source, target = (x[tn.maximum(row, 0), tn.maximum(first, 0) : last, h].tiled(64, 64)[0, 0] for x in (a, c))
            tile = tn.load(source)
            tn.store(target, (tile @ tile.T).to(tn.f16))

    padded = small(*np.array([4, 91, 3, 72])[list(order)]).transpose(np.argsort(order))
    a = padded[:3, :90, :2, :64]
    for row, first, last in [(0, 0, 3), (2, 40, 999), (1, 5, 70), (3, 0, 9), (1, 9, 2), (1, 2**31 - 99, 2**31 - 1)]:
        c = np.full_like(padded, 9, order="K")
        want = c.copy()
        square(a, c[:3, :90, :2, :64], row, first, last)
        for h in range(2 * (row < 3)):
            rows = np.pad(part := a[row, first:last, h][:64], ((0, 64 - len(part)), (0, 0)))
            want[row, first : first + len(part), h, :64] = part @ rows.T
        np.testing.assert_array_equal(c, want)
    assert "tma_load(" in emitted(square, Branch.sm90) and "tma_store(" in emitted(square, Branch.sm90)


@pytest.mark.usefixtures("races_are_faults")
@pytest.mark.parametrize(
    ("arch", "gathered_side", "options"),
    [
        (90, "left", {}),
        (90, "right", {"persistent": True}),
        pytest.param(90, "left", {"persistent": True, "balance": True}, marks=pytest.mark.long),
        pytest.param(120, "left", {}, marks=pytest.mark.long),
        pytest.param(120, "right", {"persistent": True, "balance": True}, marks=pytest.mark.long),
    ],
)
def test_a_gathered_operand_shares_its_barriers_with_one_that_tma_brings(arch, gathered_side, options, monkeypatch):
    @tn.kernel(schedule=tn.Schedule(depth=2, **options))
    def product(
        a: Annotated[tn.In, tn.f16, "m", "k"],
        b: Annotated[tn.In, tn.f16, 64, "k"],
        rows: Annotated[tn.In, tn.i32, "count"],
        c: Annotated[tn.Out, tn.f32, "count", 64],
    ):
        for (i,) in tn.tiles(rows.shape[0] // 64):
            gathered, dense = a[tn.load(rows.tiled(64)[i])].tiled(64, 32), b.tiled(64, 32)
            left, right = (gathered, dense) if gathered_side == "left" else (dense, gathered)
            acc = tn.var(tn.zeros((64, 64)))
            for step in tn.loop(dense.shape[1]):
                acc += tn.load(left[0, step]) @ tn.load(right[0, step]).T
            tn.store(c.tiled(64)[i], acc if gathered_side == "left" else acc.T)

    monkeypatch.setenv("TURNOUT_ARCH", str(arch))
    a, b, c = small(50, 168), small(64, 168), np.empty((320, 64), np.float32)
    rows = np.random.default_rng(0).integers(-2, 52, 320, np.int32)
    product(a, b, rows, c)
    np.testing.assert_array_equal(c, taken(a, rows) @ b.T)
    source = emitted(product, Branch(arch))
    assert source.count("  await_full(a_b_pipeline") + source.count("  await_full(b_a_pipeline") == 1
    assert "tma_load(" in source and "copy_async(" in source
