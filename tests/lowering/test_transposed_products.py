"""A product that is masked, shared and stored as its transpose."""

from typing import Annotated

import numpy as np

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.ir.statements import each
from turnout.lowering.ir.accesses import StoreMatrices, StoreVectors
from turnout.lowering.ir.sync import NamedBarrier
from turnout.lowering.pipeline import lower


@tn.kernel(schedule=tn.Schedule(depth=2))
def attend(x: Annotated[tn.In, tn.f16, "m", 64], y: Annotated[tn.Out, tn.f16, "m", 64]):
    """For each block q of 64 rows, `tril(2 * q @ q.T) @ q`, by way of both products' transposes."""
    for _ in tn.tiles(1):
        for j in tn.loop(tn.cdiv(x.shape[0], 64)):
            q = tn.load(x.tiled(64)[j])
            later, earlier = tn.indices((64, 64))
            weights = tn.shared(tn.where(earlier <= later, (q @ q.T).T * 2, 0.0).to(tn.f16))
            tn.store(y.tiled(64)[j].permute(1, 0), (q.T @ weights.T).to(tn.f16))


def test_the_values(backend):
    x = np.random.default_rng(0).integers(-1, 2, (100, 64)).astype(np.float16)
    y = np.empty_like(x)
    attend(x, y)
    assert np.array_equal(y, np.concatenate([np.tril(2 * q @ q.T) @ q for q in (x[:64], x[64:])]))


def test_both_tiles_go_by_stmatrix_and_the_rows_leave_in_whole_vectors():
    (launch,) = lower(definition_of(attend).trace(Branch.sm90, {}))
    assert len(each(StoreMatrices, launch.body)) == 2
    assert [store.addresses.width for store in each(StoreVectors, launch.body)] == [8]


def test_the_two_tiles_have_their_own_bytes_and_so_need_a_barrier_each():
    (launch,) = lower(definition_of(attend).trace(Branch.sm90, {}))
    assert len(each(NamedBarrier, launch.compute.body)) == 2
