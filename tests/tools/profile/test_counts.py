"""The profiler's figures for kernels whose counts can be worked out by hand."""

from typing import Annotated

import numpy as np
import pytest
from rescheduled import rescheduled

import turnout as tn
from turnout.tools.profile import profiling
from turnout.tools.profile.cards import CARDS
from turnout.tools.profile.sample import sampling
from turnout.tools.profile.survey import in_step

Floats = Annotated[tn.In, tn.f32, "n"]
MIB = 1 << 20


def profiled(kernel, *arguments, card="h100", lines=False):
    with profiling(card, lines=lines) as launches:
        kernel(*arguments)
    (launch,) = launches
    return launch


def floats(*shape):
    return np.zeros(shape, np.float32)


@tn.kernel
def copy(x: Floats, y: Annotated[tn.Out, tn.f32, "n"]):
    xs, ys = x.tiled(1024), y.tiled(1024)
    for (i,) in tn.tiles(*xs.shape):
        tn.store(ys[i], tn.load(xs[i]))


def test_a_copy_moves_each_byte_once_at_the_rate_of_dram():
    count = 132 * 40 * 1024
    launch = profiled(copy, floats(count), floats(count), lines=True)
    assert (launch.kernel, launch.blocks, launch.busy) == ("copy", 132 * 40, pytest.approx(1))
    assert (launch.bytes_read, launch.bytes_written, launch.l2_bytes) == (4 * count, 4 * count, 8 * count)
    assert (launch.bound_by, launch.bound_us) == ("dram", pytest.approx(8 * count / 3352e3))
    assert (launch.sector_use, launch.bank_conflicts, launch.spilled_bytes, launch.occupancy) == (1, 0, 0, 1)
    (line,) = launch.lines
    assert (line.file, line.text, line.bytes) == (__file__, "tn.store(ys[i], tn.load(xs[i]))", 8 * count)


def test_a_tile_past_the_edge_counts_only_to_the_end_of_the_last_sector():
    assert profiled(copy, floats(1027), floats(1027)).bytes == 2 * (1024 + 8) * 4


def test_one_block_cannot_use_all_of_dram():
    launch = profiled(copy, floats(1024), floats(1024))
    assert (launch.bound_by, launch.bound_us) == ("l2", pytest.approx(4096 / 64 / 1980))
    assert launch.busy == pytest.approx(1 / 132)


@tn.kernel
def gather(x: Annotated[tn.In, tn.f32, "m"], where: Annotated[tn.In, tn.i32, "n"], y: Annotated[tn.Out, tn.f32, "n"]):
    for (i,) in tn.tiles(*y.tiled(128).shape):
        found = tn.load(x[tn.load(where.tiled(128)[i])])
        tn.store(y.tiled(128)[i], found)


@pytest.mark.parametrize("stride", [1, 2, 8, 32])
def test_a_strided_read_wastes_its_sectors(stride):
    count = 128 * 50
    where = np.arange(count, dtype=np.int32) * stride
    launch = profiled(gather, floats(count * stride), where, floats(count), lines=True)
    each = min(4 * stride, 32)  # the bytes that one element brings
    assert launch.bytes_by_tensor == {"x": count * each, "where": count * 4, "y": count * 4}
    assert launch.sector_use == pytest.approx(12 / (8 + each))
    if stride > 1:
        assert [line.sector_use for line in launch.lines] == pytest.approx([8 / (4 + each), 1])


@tn.kernel
def look_up(
    table: Annotated[tn.In, tn.f32, 4096], where: Annotated[tn.In, tn.i32, 128], y: Annotated[tn.Out, tn.f32, "n", 128]
):
    for (i,) in tn.tiles(y.shape[0]):
        held = tn.shared(tn.load(table))
        tn.store(y[i], held[tn.load(where)])


@pytest.mark.parametrize(("stride", "ways"), [(0, 1), (1, 1), (2, 2), (3, 1), (8, 8), (32, 32)])
def test_bank_conflicts_are_the_extra_cycles_of_every_warp(stride, ways):
    launch = profiled(look_up, floats(4096), np.arange(128, dtype=np.int32) * stride, floats(500, 128), lines=True)
    assert (launch.bank_conflicts, launch.loop_bank_conflicts) == (500 * 4 * (ways - 1), 0)
    blamed = {line.text: line.bank_conflicts for line in launch.lines if line.bank_conflicts}
    assert blamed == ({"tn.store(y[i], held[tn.load(where)])": 500 * 4 * (ways - 1)} if ways > 1 else {})


@tn.kernel(schedule=tn.Schedule(tile=(128, 256, 64), warps=(8, 1), depth=2))
def product(
    plan: tn.Schedule,
    a: Annotated[tn.In, tn.f16, "m", "k"],
    b: Annotated[tn.In, tn.f16, "n", "k"],
    c: Annotated[tn.Out, tn.f16, "m", "n"],
):
    bm, bn, bk = plan.tile
    for i, j in tn.tiles(*c.tiled(bm, bn).shape):
        acc = tn.var(tn.zeros((bm, bn)))
        for step in tn.loop(tn.cdiv(a.shape[1], bk)):
            acc += tn.load(a.tiled(bm, bk)[i, step]) @ tn.load(b.tiled(bn, bk)[j, step]).T
        tn.store(c.tiled(bm, bn)[i, j], acc.to(tn.f16))


def operands(m, n, k):
    return [np.zeros(shape, np.float16) for shape in ((m, k), (n, k), (m, n))]


@pytest.mark.parametrize(
    ("card", "changes"),
    [
        ("h100", {}),
        ("h100", {"persistent": True, "group": 4}),
        ("a100", {}),
        pytest.param("h100", {"cluster": (1, 2)}, marks=pytest.mark.long),
        *(pytest.param(card, {}, marks=pytest.mark.long) for card in CARDS if card not in ("h100", "a100")),
    ],
    ids=str,
)
def test_a_last_wave_that_is_nearly_empty(card, changes):
    launch = profiled(rescheduled(product, **changes), *operands(1152, 4096, 512), card=card)
    row = CARDS[card]
    waves = -(-144 // row.multiprocessors)
    assert launch.blocks == (132 if changes.get("persistent") else 144)
    assert launch.busy == pytest.approx(144 / (waves * row.multiprocessors))
    assert launch.operations == 2 * 1152 * 4096 * 512
    assert launch.bounds_us["tensor"] == pytest.approx(
        waves * 2 * 128 * 256 * 512 / row.half_operations / row.megahertz
    )
    assert launch.l2_bytes == 2 * (144 * (128 + 256) * 512 + 1152 * 4096)
    assert launch.loop_bank_conflicts == 0
    if row.l2_mib >= 40:
        assert launch.bytes == 2 * (1152 * 512 + 4096 * 512 + 1152 * 4096)


def test_an_item_that_is_too_long_to_simulate_is_scaled_from_its_start(monkeypatch):
    monkeypatch.setattr(sampling, "MOST_FOR_ONE", 3000)
    launch = profiled(product, *operands(128, 256, 65536))
    assert (launch.bound_by, launch.bound_us) == ("tensor", pytest.approx(2 * 128 * 256 * 65536 / 4096 / 1980))


@tn.kernel
def reread(
    x: Annotated[tn.In, tn.f32, "n", 4096],
    trips: Annotated[tn.In, tn.i32, "items"],
    y: Annotated[tn.Out, tn.f32, "items", 4096],
):
    """Item i adds up so many rows, from row i on, and with the step of a whole wave."""
    for (i,) in tn.tiles(y.shape[0]):
        total = tn.var(tn.zeros((4096,)))
        for trip in tn.loop(tn.load(trips[i])):
            total += tn.load(x[(i + trip * y.shape[0]) % x.shape[0]])
        tn.store(y[i], total)


@pytest.mark.parametrize(("mib", "reads"), [(33, 1), (66, 3)])
@pytest.mark.parametrize("most_boxes", [1 << 21, 3000])
def test_a_tensor_is_read_again_only_if_l2_cannot_hold_it(mib, reads, most_boxes, monkeypatch):
    """With few boxes, the figure is scaled up from the items that were traced."""
    monkeypatch.setattr(in_step, "MOST_BOXES", most_boxes)
    rows = mib * MIB // 16384
    launch = profiled(reread, floats(rows, 4096), np.full(132, 3 * rows // 132, np.int32), floats(132, 4096))
    assert launch.l2_bytes == pytest.approx(3 * mib * MIB + 132 * 16384, rel=0.01)
    if most_boxes > 3 * rows:
        assert launch.bytes_by_tensor["x"] == reads * mib * MIB
    else:
        assert mib * MIB <= launch.bytes_by_tensor["x"] <= reads * mib * MIB


@tn.kernel
def per_element(y: Annotated[tn.Out, tn.i8, "n"]):
    for (i,) in tn.tiles(y.shape[0]):
        tn.store(y[i], 0)


def test_a_launch_past_the_limits_is_refused_at_once():
    with pytest.raises(tn.ArgumentError, match=r"loop at test_counts.py:\d+ has more than 262,144 trips"):
        profiled(reread, floats(2, 4096), np.array([2**30], np.int32), floats(1, 4096))
    with pytest.raises(tn.ArgumentError, match="has 16,777,217 work items, and the profiler takes 16,777,216"):
        profiled(per_element, np.empty(2**24 + 1, np.int8))


def test_one_long_item_sets_the_time():
    trips = np.array([400] + [4] * 131, np.int32)
    launch = profiled(reread, floats(132 * 400, 4096), trips, floats(132, 4096))
    assert launch.busy == pytest.approx(trips.sum() / (132 * 400), rel=0.01)
    assert (launch.bound_by, launch.bound_us) == ("l2", pytest.approx(400 * 16384 / 64 / 1980, rel=0.01))


@pytest.mark.parametrize(("persistent", "longest"), [(False, 30), (True, 40)])
def test_a_static_scheduler_gives_the_same_blocks_all_the_long_items(persistent, longest):
    """Left to the card, the second wave's long items go to the blocks that had short ones."""
    trips = np.tile(np.repeat(np.array([20, 10], np.int32), 66), 2)
    launch = profiled(rescheduled(reread, persistent=persistent), floats(264 * 20, 4096), trips, floats(264, 4096))
    assert launch.busy == pytest.approx(30 / longest, rel=0.01)


@tn.kernel
def chain(
    x: Annotated[tn.In, tn.f32, "n", 8, 4096],
    y: Annotated[tn.Out, tn.f32, "n", 4096],
    flags: Annotated[tn.InOut, tn.i32, "n"],
    length: tn.i32,
):
    """Items make chains of this length, in which each waits for the last before it does anything."""
    for (i,) in tn.tiles(y.shape[0]):
        with tn.when(i % length > 0):
            tn.wait(flags[i - 1])
        total = tn.var(tn.zeros((4096,)))
        for row in tn.loop(8):
            total += tn.load(x[i, row])
        tn.store(y[i], total)
        tn.signal(flags[i])


@pytest.mark.parametrize("length", [1, 4, 132])
def test_an_item_that_waits_leaves_its_multiprocessor_idle(length):
    flags = np.zeros(132, np.int32)
    launch = profiled(chain, floats(132, 8, 4096), floats(132, 4096), flags, length)
    assert launch.busy == pytest.approx(1 / length, rel=0.02)
    assert launch.bounds_us["l2"] == pytest.approx(length * 8 * 16384 / 64 / 1980, rel=0.02)
    assert flags.tolist() == [1] * 132  # The samples raised them, and left no trace.


@pytest.mark.parametrize(
    ("threads", "registers", "shared", "resident"),
    [(128, 32, 0, 16), (32, 16, 0, 32), (128, 65, 0, 7), (384, 168, 0, 1), (128, 32, 76_800, 3), (128, 32, 76_801, 2)],
)
def test_resident_blocks(threads, registers, shared, resident):
    assert CARDS["h100"].resident(threads, registers, shared) == resident
