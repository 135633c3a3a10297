"""Tiles whose sizes the threads do not divide, through every statement that moves elements."""

import math
from typing import Annotated

import numpy as np
import pytest

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.ir.statements import writes
from turnout.lowering.ir.values import counts_of
from turnout.lowering.pipeline import lower


def looked_up(xp, v):
    """The indices run past both edges, where there are zeros, and not what the padding holds."""
    table = v[0] + 1
    if xp is tn:
        return table[tn.indices(1024)[0] - 3][None]
    return np.pad(table, (3, 1021 - len(table)))[None]


def best_five(xp, v):
    candidates = xp.concatenate([v[0, :5] + 1, v.reshape(500)], 0)
    return (tn.topk(candidates, 5)[0] if xp is tn else np.sort(candidates)[:-6:-1])[None]


CASES = {
    "halo": ((4, 515), lambda xp, v: sum(v[:, k : k + 512] * (k + 1) for k in range(4))),
    "differences": ((1, 2048), lambda xp, v: v[:, 1:] - v[:, :-1]),
    "flip": ((1, 1000), lambda xp, v: xp.cumsum(v[:, ::-1], 1) - v[:, :1]),
    "join": ((3, 101), lambda xp, v: xp.cumsum(xp.concatenate([v[:, 2::3], v + 1, v[:, :1]], 1), 1)),
    "reshape": ((5, 100), lambda xp, v: xp.where((v > 0).reshape(4, 125), v.reshape(4, 125), 7)),
    "pairs": ((101, 4), lambda xp, v: xp.cumsum(v.reshape(101, 2, 2)[:, :, 1], 0)),
    "lookup": ((1, 1000), looked_up),
    "beams": ((5, 100), best_five),
    "sort": ((1, 131), lambda xp, v: xp.sort(v, 1)),
}


@pytest.mark.parametrize("warps", [(4, 1), pytest.param((1, 3), marks=pytest.mark.long)], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_results_are_right_and_no_thread_holds_much(case, warps):
    shape, function = CASES[case]

    @tn.kernel(schedule=tn.Schedule(warps=warps))
    def moving(x: Annotated[tn.In, tn.i32, "m", "n"], y: Annotated[tn.InOut, tn.i32, "p", "q"]):
        for _ in tn.tiles(1):
            result = function(tn, tn.load(x.tiled(*shape)[0, 0]))
            tn.store(y.tiled(*result.shape)[0, 0], result)

    x = np.random.default_rng(0).integers(-999, 999, (104, 2052), np.int32)
    y, wanted = np.zeros_like(x), np.zeros_like(x)
    moving(x, y)
    result = function(np, x[: shape[0], : shape[1]])
    wanted[: result.shape[0], : result.shape[1]] = result
    np.testing.assert_array_equal(y, wanted)
    (launch,) = lower(definition_of(moving).trace(Branch.sm80, {}))
    assert max(math.prod(counts_of(value)) for value in writes(launch.body) if not value.shared) <= 32
