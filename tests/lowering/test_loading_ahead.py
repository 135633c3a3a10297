"""With a depth, every load of a loop runs ahead: in slots where it can be copied, and otherwise in registers."""

from typing import Annotated

import pytest
import torch
from watching_races import races_are_faults  # noqa: F401

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.ir.statements import Loop, each
from turnout.lowering.ir.accesses import LoadVectors, TmaStore
from turnout.lowering.ir.sync import AwaitStores, BlockBarrier
from turnout.lowering.pipeline import lower

pytestmark = pytest.mark.usefixtures("races_are_faults")

ANY_STRIDES = tn.Strides(unit=None)
Halves = Annotated[tn.In, tn.f16, "m", "k"]
Result = Annotated[tn.Out, tn.f32, "m", "n"]


def lowered(kernel, arch):
    (launch,) = lower(definition_of(kernel).trace(Branch[f"sm{arch}"], {}))
    return launch


def slots(launch):
    return {buffer.name: buffer.depth for buffer in launch.buffers if buffer.depth > 1}


def in_registers(launch):
    """The variables that the compute warps load from tensors within a loop, for a later trip."""
    loads = each(LoadVectors, each(Loop, launch.compute.body))
    return {load.target.name for load in loads if load.space == "global" and load.target.mutable}


def scaled_product(
    a: Halves,
    b: Annotated[tn.In, tn.f16, "n", "k"],
    down: Annotated[tn.In, tn.f32, "m", "steps", ANY_STRIDES],
    across: Annotated[tn.In, tn.f32, "steps", "n"],
    each_step: Annotated[tn.In, tn.f32, "steps"],
    c: Result,
):
    for i, j in tn.tiles(tn.cdiv(a.shape[0], 64), tn.cdiv(b.shape[0], 32)):
        acc = tn.var(tn.zeros((64, 32)))
        for k in tn.loop(across.shape[0]):
            part = tn.load(a.tiled(64, 32)[i, k]) @ tn.load(b.tiled(32, 32)[j, k]).T
            rows, columns = tn.load(down.tiled(64, 1)[i, k]), tn.load(across[k].tiled(32)[j])
            acc += part * (rows * tn.load(each_step[k])) * columns[None, :]
        tn.store(c.tiled(64, 32)[i, j], acc)


@pytest.mark.parametrize(
    ("capability", "plan"),
    [
        (80, {"depth": 3}),
        (90, {"depth": 3, "persistent": True}),
        pytest.param(90, {"depth": 2, "cluster": (2, 1)}, marks=pytest.mark.long),
        pytest.param(120, {"depth": 2}, marks=pytest.mark.long),
        pytest.param(90, {"depth": {"a": 3, "b": 3, "down": 2, "across": 3, "each_step": 2}}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_scales_run_ahead_of_their_product(monkeypatch, capability, plan):
    monkeypatch.setenv("TURNOUT_ARCH", str(capability))
    kernel = tn.kernel(schedule=tn.Schedule(**plan))(scaled_product)
    launch = lowered(kernel, capability)
    assert slots(launch).keys() == {"a", "b", "across"}
    assert in_registers(launch) == {"down_ahead", "each_step_ahead"}
    assert len(launch.pipelines) == (0 if capability == 80 else 2 if "cluster" in plan else 1)
    for steps in (0, 1, 5):
        a, b = torch.randn(70, 32 * steps).half(), torch.randn(40, 32 * steps).half()
        down, across, each_step = torch.randn(70, steps), torch.randn(steps, 40), torch.randn(steps)
        c = torch.full((70, 40), torch.nan)
        kernel(a, b, down, across, each_step, c)
        operands = a.view(70, steps, 32).float(), b.view(40, steps, 32).float(), down, across, each_step
        torch.testing.assert_close(c, torch.einsum("msk,nsk,ms,sn,s->mn", *operands), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("depth", "in_slots"), [(1, {}), ({...: 2}, {"a": 2, "b": 2})], ids=str)
def test_the_other_loads_stay_where_they_are_unless_they_have_a_depth(depth, in_slots):
    launch = lowered(tn.kernel(schedule=tn.Schedule(depth=depth))(scaled_product), 80)
    assert (slots(launch), in_registers(launch)) == (in_slots, set())


def biased_product(a: Halves, b: Annotated[tn.In, tn.f16, 32, 32], bias: Annotated[tn.In, tn.f32, "t"], c: Result):
    tn.require(bias.shape[0] % 4 == 0, "the bias must be whole vectors")
    for _ in tn.tiles(1):
        right, acc = tn.load(b), tn.var(tn.zeros((64, 32)))
        for k in tn.loop(tn.cdiv(a.shape[1], 32), reverse=True):
            scores = tn.load(a.tiled(64, 32)[0, k]) @ right
            acc += scores * tn.load(bias[4:].tiled(32)[k], fill=-2.0)[None, :]
        tn.store(c.tiled(64, 32)[0, 0], acc)


def test_a_vector_is_copied_and_then_filled(arch):
    kernel = tn.kernel(schedule=tn.Schedule(depth=2))(biased_product)
    assert slots(lowered(kernel, arch)) == {"a": 2, "bias": 2}
    a, b, bias, c = torch.randn(64, 128).half(), torch.randn(32, 32).half(), torch.randn(76), torch.empty(64, 32)
    kernel(a, b, bias, c)
    factors = torch.cat([bias[4:], torch.full((56,), -2.0)]).view(4, 32)
    expected = torch.einsum("msk,kn,sn->mn", a.view(64, 4, 32).float(), b.float(), factors)
    torch.testing.assert_close(c, expected, atol=1e-3, rtol=1e-3)


def row_peaks(x: Annotated[tn.In, tn.f32, "m", "n"], y: Annotated[tn.Out, tn.f32, 8], first: tn.i32):
    for _ in tn.tiles(1):
        peaks = tn.var(tn.full((8, 1), -1e9))
        for j in tn.loop(tn.cdiv(x.shape[1], 128)):
            peaks.set(tn.maximum(peaks, tn.load(x[first:].tiled(8, 128)[0, j], fill=-7.0).max(axis=1)))
        tn.store(y, peaks[:, 0])


@pytest.mark.parametrize("depth", [3, pytest.param({"x": 3}, marks=pytest.mark.long)], ids=str)
def test_a_matrix_with_a_fill_gets_slots(depth):
    kernel = tn.kernel(schedule=tn.Schedule(depth=depth))(row_peaks)
    assert slots(lowered(kernel, 90)) == {"x": 3}
    for n, first in [(384, 0), (300, 0), (256, 5)]:
        x, y = -torch.rand(10, n) - torch.arange(10.0)[:, None] - 3, torch.empty(8)
        kernel(x, y, first)
        padded = torch.nn.functional.pad(x[first:], (0, -n % 128, 0, 8), value=-7.0)[:8]
        assert torch.equal(y, padded.amax(1))


def test_a_tile_lies_in_registers_as_it_would_with_no_depth():
    """The vector that is stored would otherwise lay it out down the rows, and its maximum would cross warps."""
    widths = []
    for depth in (1, 3):
        launch = lowered(tn.kernel(schedule=tn.Schedule(depth=depth))(row_peaks), 80)
        widths += [load.addresses.width for load in each(LoadVectors, launch.body) if load.target.shape == (8, 128)]
    assert widths == [4, 4]


def weighted_rows(
    x: Annotated[tn.In, tn.f32, "m", 16, ANY_STRIDES],
    rows: Annotated[tn.In, tn.i64, "n"],
    y: Annotated[tn.Out, tn.f32, 8, 16],
):
    for _ in tn.tiles(1):
        acc = tn.var(tn.zeros((8, 16)))
        for j in tn.loop(rows.shape[0] // 8):
            acc.set(acc * 0.5 + tn.load(x[tn.load(rows.tiled(8)[j]), :]))
        tn.store(y, acc)


def test_indices_run_ahead_of_the_rows_that_they_pick():
    kernel = tn.kernel(schedule=tn.Schedule(depth=2))(weighted_rows)
    assert in_registers(lowered(kernel, 90)) == {"x_ahead", "rows_ahead"}
    for trips in (0, 1, 2, 5):
        x, rows, y = torch.randn(16, 30).T, torch.randint(30, (8 * trips,)), torch.empty(8, 16)
        kernel(x, rows, y)
        weights = 0.5 ** torch.arange(trips - 1, -1, -1.0)
        torch.testing.assert_close(y, torch.einsum("t,trc->rc", weights, x[rows].view(trips, 8, 16)))


def paged_product(
    pages: Annotated[tn.In, tn.i64, "t"],
    a: Annotated[tn.In, tn.f16, "rows", 32],
    b: Annotated[tn.In, tn.f16, 32, 32],
    c: Result,
):
    for _ in tn.tiles(1):
        right, acc = tn.load(b), tn.var(tn.zeros((64, 32)))
        for j in tn.loop(pages.shape[0] // 64):
            acc += tn.load(a[tn.load(pages.tiled(64)[j]), :]) @ right
        tn.store(c.tiled(64, 32)[0, 0], acc)


def test_a_producer_looks_rows_up_in_a_table_of_i64():
    kernel = tn.kernel(schedule=tn.Schedule(depth=2))(paged_product)
    assert {pipeline.name for pipeline in lowered(kernel, 90).pipelines} == {"a", "b"}
    pages, a, b = torch.randint(50, (192,)), torch.randn(50, 32).half(), torch.randn(32, 32).half()
    pages[7] = 2**32 + 3  # Its low half would be a row.
    c = torch.empty(64, 32)
    kernel(pages, a, b, c)
    picked = torch.where(pages[:, None] < 50, a[pages % 50].float(), 0)
    torch.testing.assert_close(c, picked.view(3, 64, 32).sum(0) @ b.float(), atol=1e-3, rtol=1e-3)


def column_sums(x: Annotated[tn.In, tn.f32, "m", 128], y: Annotated[tn.Out, tn.f32, 1, 128], plan: tn.Schedule):
    for _ in tn.tiles(1):
        acc = tn.var(tn.zeros((1, 128)))
        for j in tn.loop(tn.cdiv(x.shape[0], plan.tile[0])):
            acc += tn.load(x.tiled(plan.tile[0], 128)[j, 0]).sum(axis=0)
        tn.store(y, acc)


@pytest.mark.parametrize(
    ("rows", "depth", "in_slots", "ahead"),
    [(32, 4, {"x": 4}, set()), (32, 8, {}, {"x_ahead"}), (128, 2, {}, set())],
)
def test_a_load_that_is_not_named_takes_only_what_room_there_is(rows, depth, in_slots, ahead):
    launch = lowered(tn.kernel(schedule=tn.Schedule(tile=(rows,), depth=depth))(column_sums), 86)
    assert (slots(launch), in_registers(launch)) == (in_slots, ahead)


def test_a_load_that_is_named_must_fit():
    with pytest.raises(tn.KernelError, match=r"bytes of shared memory \(x 8 x 16,384"):
        lowered(tn.kernel(schedule=tn.Schedule(tile=(32,), depth={"x": 8}))(column_sums), 86)


def running_sums(x: Annotated[tn.InOut, tn.f32, "m", 128]):
    for _ in tn.tiles(1):
        for j in tn.loop(1, x.shape[0]):
            tn.store(x[j], tn.load(x[j - 1]) + tn.load(x[j]))


def test_a_tensor_that_the_launch_writes_is_not_loaded_ahead():
    x = torch.randn(5, 128)
    expected = x.cumsum(0)
    tn.kernel(schedule=tn.Schedule(depth=2))(running_sums)(x)
    torch.testing.assert_close(x, expected)
    with pytest.raises(tn.KernelError, match="cannot be loaded ahead: the same launch stores to x"):
        lowered(tn.kernel(schedule=tn.Schedule(depth={"x": 2}))(running_sums), 90)


def until_large(a: Halves, b: Annotated[tn.In, tn.f16, 32, 32], scales: Annotated[tn.In, tn.f32, "t"], c: Result):
    for (i,) in tn.tiles(tn.cdiv(a.shape[0], 64)):
        right, acc = tn.load(b), tn.var(tn.zeros((64, 32)))
        for k in tn.loop(tn.cdiv(a.shape[1], 32)):
            tn.break_if(acc.max() > 100)
            acc += (tn.load(a.tiled(64, 32)[i, k]) @ right) * tn.load(scales[k])
        tn.store(c.tiled(64, 32)[i, 0], acc)


def test_the_compute_warps_load_ahead_in_a_loop_that_may_end_early(arch):
    kernel = tn.kernel(schedule=tn.Schedule(depth=3, persistent=True))(until_large)
    launch = lowered(kernel, arch)
    assert (slots(launch), in_registers(launch)) == ({"a": 3}, {"scales_ahead"})
    assert "a" not in {pipeline.name for pipeline in launch.pipelines}
    heights = torch.tensor([1.0, 4.0, 0.25, 2.0, 1.0]).repeat_interleave(64)[:, None]
    a, c = (heights * torch.ones(320, 256)).half(), torch.empty(320, 32)
    kernel(a, torch.ones(32, 32).half(), torch.ones(8), c)
    assert torch.equal(c, (32 * heights * (100 // (32 * heights) + 1).clamp(max=8)).expand(320, 32))


def test_atomics_of_one_kind_wait_for_each_other_only_if_an_old_value_is_used():
    def barriers(second, uses_old):
        def twice(x: Annotated[tn.InOut, tn.i32, 256], y: Annotated[tn.Out, tn.i32, 128]):
            for _ in tn.tiles(1):
                (n,) = tn.indices(128)
                tn.atomic_max(x[0:128], n)
                old = second(x[32:160], n)
                tn.store(y, old if uses_old else n)

        return len(each(BlockBarrier, lowered(tn.kernel(twice), 80).body))

    assert [barriers(tn.atomic_max, False), barriers(tn.atomic_max, True), barriers(tn.atomic_min, False)] == [0, 1, 1]


@pytest.mark.parametrize("signals", [False, True])
def test_a_signal_waits_until_tma_has_stored(signals):
    def announced(
        a: Annotated[tn.In, tn.f16, 64, 64],
        c: Annotated[tn.Out, tn.f16, 64, 64],
        total: Annotated[tn.InOut, tn.f32, 64, 64],
        flag: Annotated[tn.InOut, tn.i32, 1],
    ):
        for _ in tn.tiles(1):
            square = tn.load(a) @ tn.load(a)
            tn.store(c, square.to(tn.f16))
            tn.store(total, square, add=True)
            if signals:
                tn.signal(flag[0])

    body = lowered(tn.kernel(announced), 90).body
    assert {store.add for store in each(TmaStore, body)} == {False, True}
    assert any(wait.written for wait in each(AwaitStores, body)) == signals
