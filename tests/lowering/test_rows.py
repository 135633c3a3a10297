"""What kernels that stream rows need of the compiler: whole sectors, busy threads, and few barriers and masks."""

import re
from typing import Annotated

import numpy as np
import pytest
from watching_races import races_are_faults  # noqa: F401

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.ir.statements import When, each
from turnout.lowering.driver.build import lower_variant
from turnout.lowering.ir.accesses import CopyVectors, LoadVectors
from turnout.lowering.pipeline import lower
from turnout.tools.profile import profiling

pytestmark = pytest.mark.usefixtures("races_are_faults")
Halves = Annotated[tn.In, tn.f16, "m", "n"]
Floats = Annotated[tn.Out, tn.f32, "rows", "columns"]


def traced(kernel):
    return definition_of(kernel).trace(Branch.sm90, {})


def small_numbers(*shape):
    return np.random.default_rng(0).integers(-4, 5, shape).astype(np.float16)


def waste(kernel, *arguments):
    with profiling("h100") as launches:
        kernel(*arguments)
    return 1 - launches[0].sector_use, launches[0].bank_conflicts


@pytest.mark.parametrize("rows", [1, 2])
def test_all_threads_copy_a_tile_of_few_rows(rows):
    @tn.kernel(schedule=tn.Schedule(warps=(1, 6), depth=2))
    def widen(x: Halves, y: Floats):
        for _ in tn.tiles(1):
            for i in tn.loop(tn.cdiv(x.shape[0], rows)):
                tn.store(y.tiled(rows, 1536)[i, 0], tn.load(x.tiled(rows, 1536)[i, 0]).to(tn.f32))

    (launch,) = lower(traced(widen))
    assert each(CopyVectors, launch.body) and not each(CopyVectors, each(When, launch.body))
    x, y = small_numbers(5, 1504), np.empty((5, 1504), np.float32)
    assert waste(widen, x, y) == (0, 0)  # The f32 results set the length of a thread's runs.
    widen(x, y)
    assert np.array_equal(x, y)


def test_threads_share_a_row_that_is_no_whole_vectors_for_each():
    @tn.kernel(schedule=tn.Schedule(warps=(1, 8)))
    def copy(x: Halves, y: Annotated[tn.Out, tn.f16, "m", "n"]):
        for (i,) in tn.tiles(x.shape[0]):
            tn.store(y.tiled(1, 5120)[i, 0], tn.load(x.tiled(1, 5120)[i, 0]))

    (launch,) = lower(traced(copy))
    assert [load.target.counts for load in each(LoadVectors, launch.body)] == [(1, 20)]


@pytest.mark.parametrize("columns", [32, 256])
def test_sums_down_the_columns_meet_no_bank_twice(columns):
    @tn.kernel(schedule=tn.Schedule(warps=(8, 1)))
    def column_sums(x: Halves, y: Floats):
        for _ in tn.tiles(1):
            tn.store(y.tiled(1, columns)[0, 0], tn.load(x.tiled(64, columns)[0, 0]).sum(axis=0))

    x, y = small_numbers(64, columns), np.empty((1, columns), np.float32)
    assert waste(column_sums, x, y)[1] == 0
    column_sums(x, y)
    assert np.array_equal(y[0], x.sum(0))


def test_totals_in_a_row_share_a_barrier_and_a_vector_shares_its_mask():
    @tn.kernel(schedule=tn.Schedule(warps=(1, 6)))
    def moments(x: Halves, y: Floats):
        for (i,) in tn.tiles(x.shape[0]):
            _, column = tn.indices((1, 3072))
            row = tn.where(column < x.shape[1], tn.load(x.tiled(1, 3072)[i, 0]).to(tn.f32) + 1, 0.0)
            sums, squares = tn.var(row.partial_sum(axis=1)), tn.var((row * row).partial_sum(axis=1))
            first, second = sums.total(), squares.total()
            tn.store(y.tiled(1, 1)[i, 0], second - first)

    ptx = lower_variant(traced(moments), {}).compile().files[0]["ptx"].decode()
    assert len(re.findall(r"\bbar(rier)?\.sync", ptx)) == 1
    assert ptx.count("setp.") < 16  # A thread holds 16 elements.
    x, y = small_numbers(2, 1544), np.empty((2, 4), np.float32)
    moments(x, y)
    assert np.array_equal(y[:, 0], ((x + 1) * x).sum(1, dtype=np.float32))
