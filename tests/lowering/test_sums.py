"""Products of unlike heights, shared tiles with several slots, and sums that TMA adds to memory."""

from typing import Annotated

import numpy as np
import pytest

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.ir.statements import Loop, each
from turnout.lowering.ir.accesses import StoreMatrices, TmaStore
from turnout.lowering.ir.pipelines import Filler
from turnout.lowering.ir.sync import NamedBarrier
from turnout.lowering.pipeline import lower

from .test_matmuls import product, small


def test_words_that_lie_as_matrices_are_staged_by_stmatrix(monkeypatch):
    """With its even columns before its odd ones, each eight of an accumulator's row are two rows of matrices."""

    @tn.kernel
    def dealt(a: Annotated[tn.In, tn.f16, 64, 32], total: Annotated[tn.InOut, tn.f32, 64, 64]):
        for _ in tn.tiles(1):
            for j in tn.loop(2):
                tile = tn.load(a.tiled(64, 16)[0, j])
                tn.store(total, (tile @ tile.T).reshape(64, 8, 4, 2).permute(0, 1, 3, 2).reshape(64, 64), add=True)

    (launch,) = lower(definition_of(dealt).trace(Branch.sm90, {}))
    assert each(StoreMatrices, launch.body) and each(TmaStore, launch.body)
    monkeypatch.setenv("TURNOUT_ARCH", "90")
    a, total = np.random.default_rng(0).integers(-4, 5, (64, 32)).astype(np.float16), np.ones((64, 64), np.float32)
    dealt(a, total)
    assert np.array_equal(total, 1 + (a @ a.T).reshape(64, 8, 4, 2).swapaxes(2, 3).reshape(64, 64))


def two_sided(columns=64, transposed=False, reads_sum=False, **schedule):
    """For each block of x: left = (x w^T * gain) w, and right += (x w^T * gain)^T x."""

    @tn.kernel(schedule=tn.Schedule(warps=(8, 1), **schedule))
    def kernel(
        x: Annotated[tn.In, tn.f16, "m", columns],
        w: Annotated[tn.In, tn.f16, "n", columns],
        gain: Annotated[tn.In, tn.f32, 1, "padded"],
        left: Annotated[tn.Out, tn.f32, "m", columns],
        right: Annotated[tn.InOut, tn.f32, "n", columns],
    ):
        for (i,) in tn.tiles(tn.cdiv(x.shape[0], 128)):
            rows, acc = tn.load(x.tiled(128)[i]), tn.var(tn.zeros((128, columns)))
            for j in tn.loop(tn.cdiv(w.shape[0], 64)):
                weights, factor = tn.load(w.tiled(64)[j]), tn.load(gain.tiled(1, 64)[0, j])
                hidden = (rows @ weights.T * factor).to(tn.f16)
                shared, place = tn.shared(hidden, "hidden"), right.tiled(64)[j]
                acc += hidden @ weights
                if transposed:
                    tn.store(place.permute(1, 0), rows.T @ shared, add=True)
                else:
                    tn.store(place, shared.T @ rows, add=True)
            tn.store(left.tiled(128)[i], acc + (0 * tn.load(right[0, 0]) if reads_sum else 0))

    return kernel


DEEP = {"depth": {"gain": 2, "hidden": 2, ...: 2}}


@pytest.mark.parametrize(
    "options",
    [DEEP, DEEP | {"persistent": True, "transposed": True}, {"columns": 96}, {"columns": 128, "transposed": True}],
    ids=["deep", "persistent", "narrow panels", "unfolded"],
)
def test_the_results(arch, options):
    columns = options.get("columns", 64)
    x, w, gain = small(300, columns).clip(-1, 1), small(150, columns).clip(-1, 1), small(1, 152).astype(np.float32)
    left, right = np.zeros((300, columns), np.float32), np.ones((150, columns), np.float32)
    two_sided(**options)(x, w, gain, left, right)
    hidden = product(x, w.T) * gain[:, :150]
    np.testing.assert_array_equal(left, product(hidden, w))
    np.testing.assert_array_equal(right, 1 + product(hidden.T, x))


def lowered(**options):
    (launch,) = lower(definition_of(two_sided(**options)).trace(Branch.sm90, {}))
    return launch, each(Loop, launch.body)[-1].body


def test_a_second_slot_saves_a_barrier():
    def among_all_compute_threads(trip):
        return [barrier for barrier in each(NamedBarrier, trip) if barrier.threads == 256]

    assert [len(among_all_compute_threads(lowered(**options)[1])) for options in ({}, DEEP)] == [2, 1]


def test_a_small_tile_rides_in_the_pipeline_before_it_and_one_thread_releases_both():
    _, pipeline = lowered(**DEEP)[0].pipelines
    assert (pipeline.name, pipeline.filler, pipeline.readers) == ("w_gain", Filler.TMA, 2)


@pytest.mark.parametrize(
    ("options", "staged"),
    [({}, True), ({"reads_sum": True}, False), ({"columns": 128, "depth": 11}, False)],
    ids=["alone", "the launch reads the sum", "no room"],
)
def test_when_tma_adds(options, staged):
    assert bool(each(TmaStore, lowered(**options)[1])) == staged
