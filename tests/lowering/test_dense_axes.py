"""Tiles of indices that only count, or that take every second element, move in vectors as slices do."""

import random
from typing import Annotated

import numpy as np
import pytest

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.ir.statements import each
from turnout.lowering.ir.accesses import CopyVectors, LoadSpans, LoadVectors, StoreRuns, StoreVectors
from turnout.lowering.pipeline import lower

ROWS, COLUMNS, FILL = 8, 64, 7
long = pytest.mark.long


def widths(kernel):
    """For each access to a tensor of f16 and to shared memory: its kind, and the bytes of its vectors."""
    (launch,) = lower(definition_of(kernel).trace(Branch.sm80, {}))
    found = [("load", stmt.runs.width * 2) for stmt in each(LoadSpans, launch.body) if stmt.fill.dtype is tn.f16]
    found += [("store", stmt.runs.width * 2) for stmt in each(StoreRuns, launch.body)]
    found += [("copy", 16) for _ in each(CopyVectors, launch.body)]
    for stmt in each(LoadVectors | StoreVectors, launch.body):
        verb, tile = ("load", stmt.target) if isinstance(stmt, LoadVectors) else ("store", stmt.value)
        if tile.dtype is tn.f16:
            found.append((verb if stmt.space == "global" else "shared", stmt.addresses.width * 2))
    return sorted(found)


def counting(v, rows, start):
    return [v[rows, start * 8 + tn.indices(COLUMNS)[0]]]


def counting_from_anywhere(v, rows, start):
    return [v[rows, tn.indices((ROWS, COLUMNS))[1] + start]]


def each_row_from_its_own_start(v, rows, start):
    return [v[rows, (rows + start) * 8 + tn.indices(COLUMNS)[0].to(tn.i64)]]


def counting_both_ways(v, rows, start):
    down, across = tn.indices((COLUMNS, ROWS))
    return [v[:, 8:120][across + start, down]]


def from_a_tile_of_one(v, rows, start):
    down, across = tn.indices((ROWS, COLUMNS))
    return [v[rows.min(axis=0) + down, across]]


def one_row(v, rows, start):
    return [v[start, tn.indices((1, 4 * COLUMNS))[1]]]


def rounded_up(v, rows, start):
    return [v[rows, (rows + start) * 8 + tn.indices(99)[0]]]


def from_a_variable(v, rows, start):
    first = tn.var(start * 8)
    columns = first + tn.indices(COLUMNS)[0]
    first += 3
    return [v[rows, columns]]


def wrapping_bytes(v, rows, start):
    return [v[rows, (tn.indices(COLUMNS)[0] + start + 200).to(tn.u8)]]


def pairs(v, rows, start):
    (c,) = tn.indices(COLUMNS)
    return [v[rows, 2 * (c + 4 * start) + 1], v[rows, 2 * (c + 4 * start)]]


def pairs_from_anywhere(v, rows, start):
    (c,) = tn.indices(COLUMNS)
    return [v[:, 3:101][rows, 2 * c + start % 8 + part] for part in (0, 1)]


def quadruples(v, rows, start):
    return [v[start][tn.indices(COLUMNS)[0] * 4 + part] for part in (2, 0, 3, 1)]


def every_second(v, rows, start):
    return [v[rows, 2 * tn.indices(COLUMNS)[0] + 1]]


def pairs_by_a_layout(v, rows, start):
    halves = v[start].compose(tn.Layout((2, v.shape[1] // 2), (1, 2)))
    return [halves[part].tiled(2 * COLUMNS)[0] for part in (0, 1)]


def pairs_of_rows_by_a_layout(v, rows, start):
    split = tn.composition(v, (tn.Layout(64), tn.Layout((2, 56), (1, 2))))
    return [split[:, (part, None)].tiled(ROWS, COLUMNS)[start, 0] for part in (0, 1)]


def pairs_as_an_axis(v, rows, start):
    return [v[start].compose(tn.Layout((2, 2 * COLUMNS), (1, 2)))]


WIDE, NARROW = [("load", 16), ("store", 16)], [("load", 2), ("store", 2)]
SPELLINGS = [
    (counting, WIDE),
    (pairs, WIDE),
    (pairs_of_rows_by_a_layout, WIDE),
    (each_row_from_its_own_start, WIDE),
    pytest.param(counting_from_anywhere, NARROW, marks=long),
    pytest.param(counting_both_ways, WIDE, marks=long),
    pytest.param(from_a_tile_of_one, NARROW, marks=long),
    pytest.param(one_row, WIDE, marks=long),
    pytest.param(rounded_up, WIDE, marks=long),
    pytest.param(from_a_variable, NARROW, marks=long),
    pytest.param(wrapping_bytes, NARROW, marks=long),
    pytest.param(pairs_from_anywhere, NARROW, marks=long),
    pytest.param(quadruples, WIDE, marks=long),
    pytest.param(every_second, [("load", 16), ("store", 2)], marks=long),
    pytest.param(pairs_by_a_layout, WIDE, marks=long),
    pytest.param(pairs_as_an_axis, WIDE, marks=long),
]


def swapper(views):
    @tn.kernel(schedule=tn.Schedule(warps=(1, 1)))
    def swap(
        x: Annotated[tn.In, tn.f16, "m", "n"],
        y: Annotated[tn.Out, tn.f16, "rows", "columns"],
        table: Annotated[tn.In, tn.i32, ROWS],
        start: tn.i32,
    ):
        for _ in tn.tiles(1):
            rows = tn.load(table)[:, None]
            tiles = [tn.load(view, fill=FILL) for view in views(x, rows, start)]
            for n, view in enumerate(views(y, rows, start)):
                tn.store(view, tiles[n - 1] + n)

    return swap


@pytest.mark.parametrize(("views", "expected"), SPELLINGS, ids=lambda each: getattr(each, "__name__", ""))
def test_each_spelling_agrees_with_the_interpreter(views, expected, monkeypatch):
    swap, chance = swapper(views), random.Random(0)
    for start in (0, 0, 1, 2, 3, 5, -1, -3, -40, 2**28 - 2, 2**31 - 5, -(2**31)):
        x_shape, y_shape = ((chance.randint(4, 20), 8 * chance.randint(1, 36)) for _ in range(2))
        x = np.random.default_rng(0).integers(8, 999, x_shape).astype(np.float16)
        table = np.array(chance.sample(range(-1, 13), ROWS), np.int32)
        results = []
        for backend in ("reference", ""):
            monkeypatch.setenv("TURNOUT_BACKEND", backend)
            results.append(np.full(y_shape, -1, np.float16))
            swap(x, results[-1], table, start)
        np.testing.assert_array_equal(results[1], results[0])
    assert widths(swap) == expected


def test_a_store_between_two_loads_keeps_them_apart():
    @tn.kernel(schedule=tn.Schedule(warps=(1, 1)))
    def spread(x: Annotated[tn.InOut, tn.f16, 256]):
        for _ in tn.tiles(1):
            (c,) = tn.indices(128)
            even = tn.load(x[2 * c])
            tn.store(x[2 * c + 1], even + 1)
            tn.store(x[2 * c], tn.load(x[2 * c + 1]) * 2)

    x = np.arange(256, dtype=np.float16)
    spread(x)
    odd = np.arange(1, 256, 2)
    assert x.tolist() == np.stack([2 * odd, odd], axis=1).ravel().tolist()


@pytest.mark.parametrize("dtype", [tn.f32, pytest.param(tn.f16, marks=long)])
def test_rows_are_added_where_they_are_scattered_to(dtype, arch):
    @tn.kernel(schedule=tn.Schedule(warps=(1, 1)))
    def gather_sums(
        x: Annotated[tn.In, dtype, ROWS, "n"],
        table: Annotated[tn.In, tn.i32, ROWS],
        y: Annotated[tn.InOut, dtype, "m", "n"],
    ):
        for (j,) in tn.tiles(tn.cdiv(x.shape[1], 512)):
            columns = j * 512 + tn.indices(512)[0]
            tn.store(y[tn.load(table)[:, None], columns], tn.load(x[:, columns]), add=True)

    x = np.random.default_rng(0).integers(-9, 9, (ROWS, 600)).astype(dtype.numpy)
    table, y = np.array([2, 0, -1, 2, 5, 4, 2, 0], np.int32), np.ones((5, 600), dtype.numpy)
    gather_sums(x, table, y)
    np.testing.assert_array_equal(y, 1 + (np.arange(5)[:, None] == table) @ x)


def test_an_accumulator_s_rows_are_scattered_in_whole_vectors(arch):
    @tn.kernel
    def product(
        a: Annotated[tn.In, tn.f16, 64, 16],
        b: Annotated[tn.In, tn.f16, 64, 16],
        table: Annotated[tn.In, tn.i64, 64],
        c: Annotated[tn.Out, tn.f16, 2, "m", "n"],
    ):
        for _ in tn.tiles(1):
            places = tn.load(table)
            tn.store(c[places % 2, places // 2].tiled(64, 64)[0, 0], (tn.load(a) @ tn.load(b).T).to(tn.f16))

    rng = np.random.default_rng(0)
    a, b = rng.integers(-4, 4, (2, 64, 16)).astype(np.float16)
    table, c = rng.permutation(90)[:64] - 5, np.zeros((2, 40, 56), np.float16)
    product(a, b, table, c)
    expected, inside = np.zeros_like(c), (table >= 0) & (table < 80)
    expected[table[inside] % 2, table[inside] // 2] = (a @ b.T)[inside, :56]
    np.testing.assert_array_equal(c, expected)
    assert ("store", 16) in widths(product)


def test_an_operand_that_is_spelled_by_indices_is_copied():
    @tn.kernel(schedule=tn.Schedule(depth=2))
    def product(
        a: Annotated[tn.In, tn.f16, "m", "k"],
        b: Annotated[tn.In, tn.f16, 16, "k"],
        table: Annotated[tn.In, tn.i32, 64],
        c: Annotated[tn.Out, tn.f32, 64, 16],
    ):
        for _ in tn.tiles(1):
            rows, acc = tn.load(table), tn.var(tn.zeros((64, 16)))
            for j in tn.loop(tn.cdiv(a.shape[1], 32)):
                ks = j * 32 + tn.indices(32)[0]
                acc += tn.load(a[rows[:, None], ks[None, :]]) @ tn.load(b[tn.indices(16)[0][None, :], ks[:, None]])
            tn.store(c, acc)

    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 4, (rows, 72)).astype(np.float16) for rows in (50, 16))
    table, c = rng.integers(50, size=64, dtype=np.int32), np.empty((64, 16), np.float32)
    product(a, b, table, c)
    np.testing.assert_array_equal(c, a[table].astype(np.float32) @ b.T.astype(np.float32))
    assert set(widths(product)) == {("copy", 16)}
