"""Kernels at the stated limits compile, and those past them are refused at a line."""

from typing import Annotated

import numpy as np
import pytest

import turnout as tn

Out = Annotated[tn.InOut, tn.f32, "m", "n"]


def nested(loops, branches):
    def within(out, depth):
        if depth < loops:
            for _ in tn.loop(out.shape[0] - 1):
                within(out, depth + 1)
        elif depth < loops + branches:
            with tn.when(out.shape[1] > depth):
                within(out, depth + 1)
        else:
            tile = out.tiled(8, 256)[0, 0]
            tn.store(tile, tn.load(tile) + 1)

    @tn.kernel(schedule=tn.Schedule(persistent=True))
    def deep(out: Out):
        for _ in tn.tiles(1):
            within(out, 0)

    return deep


@pytest.mark.long
def test_the_deepest_nesting_compiles():
    out = np.zeros((2, 64), np.float32)
    nested(16, 0)(out)
    assert (out == 1).all()


@pytest.mark.parametrize(("loops", "branches", "message"), [(17, 0, "nests 16 deep"), (2, 31, "nest 32 deep")])
def test_deeper_nesting_is_refused(loops, branches, message):
    with pytest.raises(tn.Error, match=rf"test_limits.py:\d+: .*{message} at most"):
        nested(loops, branches)(np.zeros((2, 64), np.float32))


def test_too_many_work_items_are_refused(backend):
    @tn.kernel
    def square(out: Out, side: tn.i32):
        for i, j in tn.tiles(side, side):
            tn.store(out[i, j], 1.0)

    with pytest.raises(tn.Error, match="at most 2,146,435,072 work items"):
        square(np.zeros((4, 4), np.float32), 65536)


def test_a_name_is_not_read_as_an_encoding():
    @tn.kernel
    def rope_decoding(out: Annotated[tn.Out, tn.f32, 4]):
        for _ in tn.tiles(1):
            tn.store(out, 1.0)

    out = np.zeros(4, np.float32)
    rope_decoding(out)
    assert (out == 1).all()


def test_the_host_refuses_an_overflow_that_only_decided_a_branch(backend):
    @tn.kernel
    def decided(out: Annotated[tn.Out, tn.f32, "n"]):
        large = out.shape[0] * 2**30
        for _ in tn.tiles(1):
            with tn.when(large >= 0):
                tn.store(out[0], 1.0)

    with pytest.raises(tn.Error, match="overflows"):
        decided(np.zeros(2, np.float32))
