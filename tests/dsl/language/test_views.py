"""Views, edges and layouts: what a load gives and a store touches."""

from typing import Annotated

import numpy as np
import pytest

import turnout as tn

ANY = tn.Strides(unit=None)


def numbered(*shape, dtype=np.float32):
    return np.arange(1, 1 + np.prod(shape)).reshape(shape).astype(dtype)


def test_loads_give_zeros_and_stores_are_clipped_at_every_edge(backend):
    @tn.kernel
    def window(
        x: Annotated[tn.In, tn.f32, "m", "n"],
        seen: Annotated[tn.Out, tn.f32, 16, 32],
        y: Annotated[tn.Out, tn.f32, "m", "n"],
        first: tn.i32,
        last: tn.i32,
        at: tn.i32,
    ):
        for _ in tn.tiles(1):
            tn.store(seen, tn.load(x[first:last, 4:].tiled(16, 32)[at, 0]))
            tn.store(y[first:last, 4:].tiled(16, 32)[at, 0], -1)

    x = numbered(40, 24)
    for first, last, at in [(3, 12, 0), (20, 99, 1), (-5, 6, 0), (9, 2, 0), (20, 30, -1), (0, 40, 3)]:
        seen, y = np.ones((16, 32), np.float32), np.zeros_like(x)
        window(x, seen, y, first, last, at)
        want_seen, want_y = np.zeros_like(seen), np.zeros_like(x)
        for r in range(16):
            if max(first, 0) <= (row := first + 16 * at + r) < min(last, 40):
                want_seen[r, :20], want_y[row, 4:] = x[row, 4:], -1
        np.testing.assert_array_equal(seen, want_seen)
        np.testing.assert_array_equal(y, want_y)


def test_a_tile_of_a_tile_ends_at_the_outer_tile(backend):
    @tn.kernel
    def nested(x: Annotated[tn.In, tn.f32, "n"], y: Annotated[tn.Out, tn.f32, 2, 6, ANY]):
        for (i,) in tn.tiles(2):
            tn.store(y[i], tn.load(x.tiled(8)[1].tiled(6)[i]))

    y = np.zeros((2, 6), np.float32)
    nested(numbered(30), y)
    np.testing.assert_array_equal(y, [[9, 10, 11, 12, 13, 14], [15, 16, 0, 0, 0, 0]])


def test_any_strides_and_permuted_views(backend):
    @tn.kernel
    def gather(x: Annotated[tn.In, tn.i32, "a", "b", "c", ANY], y: Annotated[tn.Out, tn.i32, "c", "a", "b", ANY]):
        source = x.permute(2, 0, 1).tiled(4, 2, 8)
        for i, j, k in tn.tiles(*source.shape):
            tn.store(y.tiled(4, 2, 8)[i, j, k], tn.load(source[i, j, k]))

    for x in (numbered(5, 9, 14, dtype=np.int32)[:, :, 1::2], np.broadcast_to(numbered(7, dtype=np.int32), (3, 2, 7))):
        y = np.zeros((7, *x.shape[:2]), np.int32)
        gather(x, y)
        np.testing.assert_array_equal(y, x.transpose(2, 0, 1))


@pytest.mark.parametrize(
    "layout",
    [
        tn.Layout((8, 16), (16, 1)),
        tn.zipped_divide(tn.Layout((16, 8)), (4, 2)),
        tn.Swizzle(2, 1, 3) @ tn.Layout((8, 16), (16, 1)),
        tn.Layout((8, 16), (1, 11)),  # It runs past the end.
    ],
    ids=str,
)
def test_a_view_through_a_layout(backend, layout):
    @tn.kernel
    def through(x: Annotated[tn.In, tn.f32, "m", "n"], y: Annotated[tn.Out, tn.f32, 8, 16]):
        for _ in tn.tiles(1):
            tn.store(y, tn.load(x.tiled(16, 8)[1, 0].compose(layout)))

    x, y = numbered(30, 12), np.zeros((8, 16), np.float32)
    through(x, y)
    column_major = np.pad(np.pad(x[16:, :8], ((0, 2), (0, 0))).T.ravel(), (0, 128))
    np.testing.assert_array_equal(y, column_major[layout(*np.indices((8, 16)))])


def test_a_layout_with_run_time_sizes_reshapes_a_vector(backend):
    @tn.kernel
    def fold(x: Annotated[tn.In, tn.f32, "m", "n", ANY], y: Annotated[tn.Out, tn.f32, "size"]):
        m, n = x.shape
        rows = y.compose(tn.Layout((m, n), (n, 1)))
        for i, j in tn.tiles(*x.tiled(4, 8).shape):
            tn.store(rows.tiled(4, 8)[i, j], tn.load(x.tiled(4, 8)[i, j]))

    x, y = numbered(6, 11), np.zeros(70, np.float32)
    fold(x, y)
    np.testing.assert_array_equal(y, np.pad(x.ravel(), (0, 4)))


def test_a_loaded_scalar_can_address_a_view(backend):
    @tn.kernel
    def lookup(
        table: Annotated[tn.In, tn.f16, "rows", 64],
        picks: Annotated[tn.In, tn.i32, "n"],
        out: Annotated[tn.Out, tn.f16, "n", 64],
    ):
        for (i,) in tn.tiles(picks.shape[0]):
            tn.store(out[i], tn.load(table[tn.load(picks[i])]))

    table, out = numbered(5, 64, dtype=np.float16), np.ones((4, 64), np.float16)
    lookup(table, np.array([4, -1, 0, 5], np.int32), out)
    np.testing.assert_array_equal(out, [table[4], np.zeros(64), table[0], np.zeros(64)])


@pytest.mark.parametrize(
    "staged",
    [None, tn.Layout((32, 64), (65, 1)), tn.Layout((32, 64)), tn.Swizzle(2, 2, 4) @ tn.Layout((32, 64), (64, 1))],
    ids=str,
)
def test_a_shared_tile_in_any_stated_layout(backend, staged):
    @tn.kernel(schedule=tn.Schedule(warps=(2, 1), persistent=True, layouts={"staged": staged} if staged else {}))
    def transpose(x: Annotated[tn.In, tn.f16, "m", "n"], y: Annotated[tn.Out, tn.f16, "n", "m"]):
        for i, j in tn.tiles(*x.tiled(32, 64).shape):
            tn.store(y.tiled(64, 32)[j, i], tn.shared(tn.load(x.tiled(32, 64)[i, j]), name="staged").T)

    x = np.random.default_rng(0).standard_normal((72, 136)).astype(np.float16)
    y = np.zeros((136, 72), np.float16)
    transpose(x, y)
    np.testing.assert_array_equal(y, x.T)


def test_an_empty_tensor_cannot_vouch_for_a_row_length_that_is_not_aligned():
    @tn.kernel
    def fill(x: Annotated[tn.In, tn.f32, "m", "n"], y: Annotated[tn.Out, tn.f32, "n"]):
        for _ in tn.tiles(1):
            tn.store(y.tiled(512)[0], 1)

    with pytest.raises(ValueError, match="rows, of 5 elements, do not end aligned"):
        fill(np.zeros((0, 5), np.float32), np.zeros(5, np.float32))


def test_a_slice_with_a_static_distance_is_loaded_whole_and_keeps_its_clipped_shape(backend):
    @tn.kernel
    def windows(
        x: Annotated[tn.In, tn.f32, "n"], y: Annotated[tn.Out, tn.f32, 4, 24], sizes: Annotated[tn.Out, tn.i32, 4]
    ):
        for _ in tn.tiles(1):
            start = tn.var(-4)
            for k in tn.loop(4):
                window = x[:22][start : start + 8]
                tn.store(y[k, 2 * k : 2 * (k + 4)], tn.load(window, fill=-1) + tn.zeros(window.shape))
                tn.store(sizes[k], window.shape[0])
                start += 7

    y, sizes = np.zeros((4, 24), np.float32), np.empty(4, np.int32)
    windows(np.arange(1, 31, dtype=np.float32), y, sizes)
    padded = np.pad(np.arange(1, 23), 4, constant_values=-1)
    for k in range(4):
        np.testing.assert_array_equal(y[k], np.pad(padded[7 * k : 7 * k + 8], (2 * k, 16 - 2 * k)))
    assert sizes.tolist() == [8, 8, 8, 5]


def test_a_variable_that_changes_between_a_slices_ends_gives_it_no_static_size(reference):
    @tn.kernel
    def moved(x: Annotated[tn.InOut, tn.f32, "n"]):
        for (i,) in tn.tiles(1):
            at = tn.var(i)
            start = at + 0
            for _ in tn.loop(2):
                tn.store(x[start : at + 8], 1.0)
                at += 1

    with pytest.raises(tn.KernelError, match="sizes are static"):
        moved(np.zeros(16, np.float32))
