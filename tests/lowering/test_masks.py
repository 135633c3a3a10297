"""A mask that compares columns with limits becomes a field of bits, and keeps its meaning for any limit."""

from typing import Annotated

import numpy as np
import pytest

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.lowering.driver.build import lower_variant
from turnout.lowering.reports.main_loops import disassembled, opcodes

ROWS = 32
Limits = Annotated[tn.In, tn.i32, ROWS, 1, tn.Strides(unit=None)]

MASKS = [
    lambda column, a, b: column < a,
    lambda column, a, b: a <= column,
    lambda column, a, b: (column > a) & (column <= b),
    lambda column, a, b: ~(a > column) | (b >= column),
    lambda column, a, b: (column < a) ^ (column >= b),
    lambda column, a, b: (column < a) & (b > 0),
]


def masking(masks, columns, run):
    """A thread holds runs of `run` columns of one row, and four threads share the row."""
    values = (run, columns // 4 // run), (ROWS, 4 * run * ROWS)
    layout = tn.Layout(((4, ROWS), values[0]), ((run * ROWS, 1), values[1]))

    @tn.kernel(schedule=tn.Schedule(register_layouts={"x": layout}))
    def masked(
        x: Annotated[tn.In, tn.f32, ROWS, columns],
        first: Limits,
        second: Limits,
        y: Annotated[tn.Out, tn.f32, "masks", ROWS, columns],
    ):
        for _ in tn.tiles(1):
            tile, a, b = tn.load(x), tn.load(first), tn.load(second)
            for n, mask in enumerate(masks):
                tn.store(y[n], tn.where(mask(tn.indices((1, columns))[1], a, b), tile, 0.0))

    return masked


@pytest.mark.parametrize(
    ("columns", "run"), [(176, 2), *(pytest.param(*shape, marks=pytest.mark.long) for shape in ((288, 3), (64, 1)))]
)
def test_every_limit_gives_numpy_s_mask(columns, run):
    kernel, random = masking(MASKS, columns, run), np.random.default_rng(0)
    extremes = [-(2**31), -(2**31) + 1, 2**31 - 2, 2**31 - 1]
    limits = np.resize([*extremes, *range(-3, columns + 3)], (columns // ROWS + 2, ROWS, 1)).astype(np.int32)
    x, y = np.ones((ROWS, columns), np.float32), np.empty((len(MASKS), ROWS, columns), np.float32)
    for first, second in zip(limits, random.permuted(limits)):
        kernel(x, first, second, y)
        np.testing.assert_array_equal(y, [mask(np.arange(columns), first, second) for mask in MASKS])


def test_a_band_takes_few_instructions_beside_its_selects():
    """With compares it takes two more for each of a thread's 64 elements."""

    def instructions(mask):
        program = definition_of(masking([mask], 256, 2)).trace(Branch.sm90, {})
        return opcodes(list(disassembled(lower_variant(program, {}).compile().files[0]["cubin"]).values()))

    band = instructions(MASKS[2])
    assert band["R2P"] >= 8 and band["ISETP"] + band["LOP3"] + band["R2P"] < 48
