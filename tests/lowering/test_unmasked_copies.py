"""A GEMM's loop has a twin without masks. It must never take a trip in which a box crosses an edge."""

from typing import Annotated

import numpy as np
import pytest

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.ir.statements import each
from turnout.gallery.experts import experts
from turnout.gallery.int8_gemm import int8_gemm
from turnout.lowering.driver.build import lower_variant
from turnout.lowering.ir.pipelines import Fill
from turnout.lowering.passes.thread.unmask_copies import unmask_copies
from turnout.lowering.pipeline import PASSES, lower
from turnout.lowering.reports.main_loops import main_loops, opcodes


def product(
    a: Annotated[tn.In, tn.f16, "m", "k"],
    b: Annotated[tn.In, tn.f16, "n", "k"],
    rows: Annotated[tn.In, tn.i32, 32],
    c: Annotated[tn.Out, tn.f32, 32, 16],
    first: tn.i32,
    last: tn.i32,
    end: tn.i32,
    *,
    gathers: bool,
):
    for _ in tn.tiles(1):
        left = a[tn.load(rows)] if gathers else a[:end]
        acc = tn.var(tn.zeros((32, 16)))
        for j in tn.loop(tn.clamp(first, -99, 99), tn.clamp(last, -99, 99)):
            acc += tn.load(left.tiled(32, 32)[0, j]) @ tn.load(b.tiled(16, 32)[0, j]).T
        tn.store(c, acc)


CASES = {
    "whole": (32, 16, 256, 0, 8, 32),
    "a ragged last step": (32, 16, 232, 0, 8, 32),
    "too few rows": (31, 16, 256, 0, 8, 32),
    "too few columns": (32, 15, 256, 0, 8, 32),
    "a slice's end": (32, 16, 256, 0, 8, 30),
    "some of the steps": (32, 16, 256, 1, 7, 32),
    "steps before the start": (32, 16, 256, -4, 8, 32),
    "steps past the end": (32, 16, 256, 0, 10, 32),
    "fewer steps than slots": (32, 16, 256, 3, 4, 32),
    "no step": (32, 16, 256, 5, 2, 32),
}


@pytest.mark.parametrize(
    ("gathers", "depth"),
    [(False, 3), (True, 2), *(pytest.param(False, depth, marks=pytest.mark.long) for depth in (2, {"a": 2, "b": 4}))],
)
def test_nothing_past_an_edge_is_read(monkeypatch, gathers, depth):
    monkeypatch.setenv("TURNOUT_ARCH", "80")
    kernel = tn.kernel(schedule=tn.Schedule(warps=(2, 1), depth=depth))(product)
    random = np.random.default_rng(0)
    program = definition_of(kernel).trace(Branch.sm80, {"gathers": gathers})
    (launch,) = lower(program, PASSES[: PASSES.index(unmask_copies) + 1])
    assert any(fill.is_whole for fill in each(Fill, launch.body))
    for name, (m, n, k, first, last, end) in CASES.items():
        # Both are parts of a larger array, so that a stray copy would find numbers.
        a, b = (random.integers(1, 4, (32, 512)).astype(np.float16)[:size, 128 : 128 + k] for size in (m, n))
        rows = random.integers(-1, 33, 32, dtype=np.int32) if gathers else np.arange(32, dtype=np.int32)
        c = np.empty((32, 16), np.float32)
        kernel(a, b, rows, c, first, last, end, gathers=gathers)
        steps, exists = slice(32 * max(first, 0), 32 * last), (rows >= 0) & (rows < (m if gathers else min(m, end)))
        expected = np.zeros_like(c)
        expected[exists, :n] = a[rows[exists], steps].astype(np.float32) @ b[:, steps].T
        np.testing.assert_array_equal(c, expected, name)


@pytest.mark.parametrize(
    "kernel", [int8_gemm, pytest.param(experts, marks=pytest.mark.long)], ids=["dense", "gathered"]
)
def test_the_twin_only_multiplies_copies_and_counts(kernel):
    definition = definition_of(kernel)
    choice = {name: axis.values[0] for name, axis in definition.signature.axes.items()}
    compiled = lower_variant(definition.trace(Branch.sm80, choice), choice).compile()
    loop = opcodes(min(main_loops(compiled.files[-1]["cubin"]), key=len))
    assert (loop["ISETP"], loop["LOP3"], loop["SHFL"], loop["LDG"]) == (1, 0, 0, 0)
    assert loop.total() <= 228
