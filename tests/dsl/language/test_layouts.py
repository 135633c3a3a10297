"""Layouts in the user's hands: views through the algebra, stated register layouts, and tiles that do not divide."""

from typing import Annotated

import numpy as np
import pytest

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.lowering.pipeline import lower
from turnout.lowering.reports import explanation


@pytest.mark.parametrize(
    "divide", [tn.logical_divide, tn.zipped_divide, tn.tiled_divide, tn.flat_divide, tn.composition]
)
def test_a_view_goes_through_the_algebra_as_its_layout_does(backend, divide):
    tiler = (tn.Layout(4, 2), tn.Layout((2, 2), (1, 8)))
    layout = divide(tn.Layout((16, 32), (32, 1)), tiler)
    shape = tuple(int(mode.size) for mode in layout)

    @tn.kernel
    def seen(x: Annotated[tn.In, tn.i32, 16, 32], y: Annotated[tn.Out, tn.i32, *shape]):
        for _ in tn.tiles(1):
            tn.store(y, tn.load(divide(x, tiler)))

    y = np.empty(shape, np.int32)
    seen(np.arange(512, dtype=np.int32).reshape(16, 32), y)
    np.testing.assert_array_equal(y, layout(*np.indices(shape)))


def test_dividing_a_view_of_run_time_size_keeps_its_edges(backend):
    @tn.kernel
    def copy(x: Annotated[tn.In, tn.f32, "m", "n"], y: Annotated[tn.Out, tn.f32, "m", "n"]):
        xs, ys = (tn.flat_divide(each, (8, 32)) for each in (x, y))
        for i, j in tn.tiles(*xs.shape[2:]):
            tn.store(ys[:, :, i, j], tn.load(xs[:, :, i, j]) + i)

    x, room = np.arange(20 * 36, dtype=np.float32).reshape(20, 36), np.zeros((24, 64), np.float32)
    copy(x, room[:20, :36])
    np.testing.assert_array_equal(room, np.pad(x + np.arange(20)[:, None] // 8, ((0, 4), (0, 28))))


@pytest.mark.parametrize(
    ("layout", "shown", "width"),
    [
        (tn.Layout((64, 16), (1, 64)), "(_64,_16):(_1,_64)", 16),  # a row each
        (tn.Layout(((16, 4), 16), ((64, 16), 1)), "((_16,_4),_16):((_64,_16),_1)", 4),  # part of a column each
        (tn.Layout(((32, 2), (2, 16)), ((2, 0), (1, 64))), "((_32,_2),(_2,_16)):((_2,_0),(_1,_64))", 16),  # copies
    ],
)
def test_a_stated_register_layout_is_obeyed(backend, layout, shown, width):
    @tn.kernel(schedule=tn.Schedule(warps=(2, 1), register_layouts={"held": layout}))
    def centre(x: Annotated[tn.In, tn.f32, 64, 16], y: Annotated[tn.Out, tn.f32, 64, 16]):
        for _ in tn.tiles(1):
            held = tn.load(x)
            tn.store(y, tn.cumsum(held, axis=0) - held.max(axis=1))

    x, y = np.random.default_rng(0).integers(-9, 9, (2, 64, 16)).astype(np.float32)
    centre(x, y)
    np.testing.assert_array_equal(y, x.cumsum(axis=0) - x.max(axis=1, keepdims=True))
    (launch,) = lower(definition_of(centre).trace(Branch.sm80, {}))
    (notes,) = (notes for source, notes in explanation.notes(launch).items() if source.text == "held = tn.load(x)")
    assert notes[0].endswith(f"layout {shown}")
    assert notes[1] == f"move: global load of {width} bytes"


def product(tile, warps):
    @tn.kernel(schedule=tn.Schedule(warps=warps))
    def multiply(
        a: Annotated[tn.In, tn.f16, tile[0], tile[2]],
        b: Annotated[tn.In, tn.f16, tile[1], tile[2]],
        c: Annotated[tn.Out, tn.f32, *tile[:2]],
    ):
        for _ in tn.tiles(1):
            tn.store(c, tn.load(a) @ tn.load(b).T)

    a, b = (np.random.default_rng(rows).integers(-3, 4, (rows, tile[2])).astype(np.float16) for rows in tile[:2])
    multiply(a, b, c := np.empty(tile[:2], np.float32))
    np.testing.assert_array_equal(c, a @ b.T)


@pytest.mark.parametrize("n", [24, 40, 56])
def test_wgmma_of_an_odd_count_of_eight_columns(monkeypatch, n):
    monkeypatch.setenv("TURNOUT_ARCH", "90")
    product((64, n, 32), (4, 1))


def test_a_k_tile_of_24_is_refused_with_the_rule(arch):
    with pytest.raises(tn.Error, match="k must be a multiple of 16"):
        product((64, 64, 24), (4, 1))


def test_a_tile_that_its_threads_do_not_divide(backend):
    @tn.kernel(schedule=tn.Schedule(warps=(12, 1)))
    def count(y: Annotated[tn.Out, tn.i32, 16, 104]):
        for _ in tn.tiles(1):
            row, column = tn.indices((16, 104))
            tn.store(y, row * 104 + column)

    count(y := np.full((16, 104), -1, np.int32))
    np.testing.assert_array_equal(y.ravel(), np.arange(y.size))


@pytest.mark.parametrize("stated", [{}, {"held": tn.Layout(((4, 8, 2), (2, 2, 2)), ((64, 1, 16), (32, 8, 256)))}])
def test_blocks_that_share_a_tile_of_halves_transpose_it(monkeypatch, stated):
    monkeypatch.setenv("TURNOUT_ARCH", "90")

    @tn.kernel(schedule=tn.Schedule(warps=(1, 1), blocks=2, register_layouts=stated))
    def transpose(x: Annotated[tn.In, tn.f16, 32, 16], y: Annotated[tn.Out, tn.f16, 16, 32]):
        for _ in tn.tiles(1):
            held = tn.load(x)
            tn.store(y, tn.shared(held).T)

    transpose(x := np.arange(512, dtype=np.float16).reshape(32, 16), y := np.empty((16, 32), np.float16))
    np.testing.assert_array_equal(y, x.T)
