"""Rows that start or end anywhere move in wide vectors, and nothing beside them is touched."""

import random
import re
from typing import Annotated, NamedTuple

import numpy as np
import pytest
from watching_races import races_are_faults  # noqa: F401

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.lowering.driver.build import lower_variant

FILL, UNTOUCHED = 7, 99
long = pytest.mark.long
pytestmark = pytest.mark.usefixtures("races_are_faults")


class Form(NamedTuple):
    dtype: tn.DType
    aligns: tuple[int, int]
    """Of the tensor that is read, and of the one that is written."""
    tile: tuple[int, int]
    warps: tuple[int, int] = (1, 1)
    starts: tuple[int | None, int | None] = (None, None)
    """Where the two slices start. None is known only at run time."""
    widest: tuple[int, int] = (16, 16)
    """The bytes of the widest load and the widest store."""
    becomes: tn.DType | None = None

    def __str__(self):
        return "-".join(re.sub(r"\W+", "x", str(field)).strip("x") for field in self if field)


def copier(form):
    source, target = (tn.Strides(align=align) for align in form.aligns)

    @tn.kernel(schedule=tn.Schedule(warps=form.warps))
    def copy(
        x: Annotated[tn.In, form.dtype, "m", "n", source],
        y: Annotated[tn.Out, form.becomes or form.dtype, "rows", "columns", target],
        x_start: tn.i32,
        x_stop: tn.i32,
        y_start: tn.i32,
        y_stop: tn.i32,
    ):
        x_from, y_from = (given if fixed is None else fixed for fixed, given in zip(form.starts, (x_start, y_start)))
        xs, ys = x[:, x_from:x_stop].tiled(*form.tile), y[:, y_from:y_stop].tiled(*form.tile)
        for i, j in tn.tiles(*ys.shape):
            tn.store(ys[i, j], tn.load(xs[i, j], fill=FILL).to(y.dtype))

    return copy


def placed(chance, dtype, align, shape):
    """An array with gaps between its rows, at any address that `align` allows, and the memory that it lies in."""
    step = max(align // dtype.bytes, 1)
    columns = -(-shape[1] // step) * step
    pitch, offset = columns + step * chance.randrange(4), step * chance.randrange(16)
    memory = np.full(shape[0] * pitch + offset + 32, UNTOUCHED, dtype.numpy)
    first = -memory.ctypes.data % 16 // dtype.bytes + offset
    return memory[first : first + shape[0] * pitch].reshape(shape[0], pitch)[:, :columns], memory


def check_copies(form, cases):
    copy, chance = copier(form), random.Random(str(form))

    def length():
        near = chance.choice([0, 8, 128, 256, form.tile[1], 2 * form.tile[1], chance.randrange(2 * form.tile[1])])
        return max(near + chance.randint(-18, 18), 1)

    for _ in range(cases):
        rows = chance.randint(1, form.tile[0] + 2)
        x, _ = placed(chance, form.dtype, form.aligns[0], (max(rows - chance.randrange(2), 1), length()))
        y, memory = placed(chance, form.becomes or form.dtype, form.aligns[1], (rows, length()))
        x[...] = np.random.default_rng(chance.randrange(999)).integers(8, 99, x.shape)
        x_start, y_start = (chance.randint(-20, 40) if fixed is None else fixed for fixed in form.starts)
        x_stop, y_stop = (chance.choice([10**6, length()]) for _ in range(2))

        columns = np.arange(max(y_start, 0), min(y_stop, y.shape[1]))
        sources = columns - y_start + x_start
        exists = (sources >= 0) & (sources < min(x_stop, x.shape[1]))
        y[:, columns] = FILL
        y[: len(x), columns[exists]] = x[:, sources[exists]]
        expected = memory.copy()
        memory[...] = UNTOUCHED

        copy(x, y, x_start, x_stop, y_start, y_stop)
        np.testing.assert_array_equal(memory.astype(np.float32), expected.astype(np.float32))


def accesses(kernel):
    """The bytes of each kind of access to global memory in a kernel's PTX."""
    ptx = lower_variant(definition_of(kernel).trace(Branch.sm90, {}), {}).compile().files[0]["ptx"]
    found = re.findall(r"\b(ld|st|red)\.global\S*?(?:\.v(\d))?\.[a-z]+(\d+)\s", str(ptx, "ascii"))
    return {(verb, int(count or 1) * int(bits) // 8) for verb, count, bits in found}


FORMS = [
    Form(tn.f16, (2, 2), (1, 1024), (1, 2)),
    Form(tn.u8, (1, 1), (2, 512)),
    Form(tn.f32, (16, 16), (8, 32), starts=(1, 3)),
    Form(tn.bf16, (16, 16), (2, 256), starts=(0, 0)),
    pytest.param(Form(tn.bf16, (2, 2), (4, 512), (2, 1), (0, 0)), marks=long),
    pytest.param(Form(tn.f16, (16, 16), (4, 64), starts=(5, 2)), marks=long),
    pytest.param(Form(tn.f16, (2, 16), (2, 128), starts=(None, 0)), marks=long),
    pytest.param(Form(tn.f16, (16, 2), (4, 64), starts=(0, None)), marks=long),
    pytest.param(Form(tn.f16, (16, 2), (1, 128), starts=(0, None), widest=(8, 8)), marks=long),
    pytest.param(Form(tn.i16, (4, 8), (1, 768), starts=(1, 3)), marks=long),
    pytest.param(Form(tn.i8, (16, 16), (2, 256), starts=(9, 15)), marks=long),
    pytest.param(Form(tn.e4m3, (2, 1), (1, 1024), (1, 2)), marks=long),
    pytest.param(Form(tn.i32, (4, 16), (2, 128), starts=(None, 0)), marks=long),
    pytest.param(Form(tn.f32, (16, 4), (2, 128), starts=(0, None)), marks=long),
    pytest.param(Form(tn.i64, (16, 16), (2, 64), starts=(0, 0)), marks=long),
    pytest.param(Form(tn.i64, (8, 16), (2, 64), starts=(None, 1), widest=(8, 8)), marks=long),
    pytest.param(Form(tn.f16, (2, 4), (1, 1024), becomes=tn.f32), marks=long),
    pytest.param(Form(tn.i64, (8, 1), (1, 512), becomes=tn.u8), marks=long),
    pytest.param(Form(tn.i8, (1, 8), (1, 512), becomes=tn.i64), marks=long),
]


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_slices_of_rows_at_any_alignment(form):
    check_copies(form, cases=40)
    assert set(zip(("ld", "st"), form.widest)) <= accesses(copier(form))


@pytest.mark.parametrize("dtype", [tn.f16, *(pytest.param(each, marks=long) for each in (tn.u8, tn.f32, tn.i64))])
def test_a_vector_of_any_length(dtype):
    @tn.kernel(schedule=tn.Schedule(warps=(1, 1)))
    def double(x: Annotated[tn.In, dtype, "n"], y: Annotated[tn.Out, dtype, "m"]):
        for (i,) in tn.tiles(tn.cdiv(y.shape[0], 512)):
            tn.store(y.tiled(512)[i], tn.load(x.tiled(512)[i], fill=FILL) * 2)

    for n in [*range(1, 20), 511, 512, 513, 1027]:
        x, memory = (np.arange(n) % 100).astype(dtype.numpy), np.full(n + 40, UNTOUCHED, dtype.numpy)
        double(x, memory[: n + 5])
        assert memory.tolist() == [*(2 * x).tolist(), *[2 * FILL] * 5, *[UNTOUCHED] * 35]
    assert {("ld", 16), ("st", 16)} <= accesses(double)


@long
def test_columns_of_odd_length():
    strides = tn.Strides(unit=1, align=2)

    @tn.kernel(schedule=tn.Schedule(warps=(2, 1)))
    def add(
        x: Annotated[tn.In, tn.f16, "b", "n", "m", strides], y: Annotated[tn.InOut, tn.f16, "b", "n", "m", strides]
    ):
        xs, ys = x.tiled(2, 512, 2), y.tiled(2, 512, 2)
        for at in tn.tiles(*xs.shape):
            tn.store(ys[at], tn.load(xs[at]) + tn.load(ys[at]))

    x, y = np.random.default_rng(0).integers(99, size=(2, 3, 3, 1031)).astype(np.float16).swapaxes(2, 3)
    expected = x + y
    add(x, y)
    np.testing.assert_array_equal(y, expected)
    assert {("ld", 16), ("st", 16)} <= accesses(add)


def test_short_rows_that_a_shift_would_slow_down_stay_narrow():
    assert accesses(copier(Form(tn.f16, (2, 2), (4, 256), (4, 1)))) == {("ld", 2), ("st", 2)}


def test_a_narrow_vector_leaves_the_layout_of_aligned_rows_alone():
    @tn.kernel
    def scale(x: Annotated[tn.InOut, tn.f32, "m", "n"], weight: Annotated[tn.In, tn.f16, "length"]):
        for (i,) in tn.tiles(x.shape[0]):
            row = x[i].tiled(2048)[0]
            tn.store(row, tn.load(row) * tn.load(weight.tiled(2048)[0]))

    assert accesses(scale) == {("ld", 16), ("ld", 8), ("ld", 2), ("st", 16)}
    x, weight = np.ones((2, 1000), np.float32), np.arange(999, dtype=np.float16)
    scale(x, weight)
    assert x.tolist() == [[*range(999), 0]] * 2


def test_work_in_place_reads_nothing_that_a_neighbour_writes():
    @tn.kernel(schedule=tn.Schedule(warps=(1, 2)))
    def double(x: Annotated[tn.InOut, tn.f16, "m", "n", tn.Strides(align=2)]):
        tiles = x.tiled(1, 1024)
        for i, j in tn.tiles(*tiles.shape):
            tn.store(tiles[i, j], tn.load(tiles[i, j]) * 2)

    before = np.random.default_rng(0).integers(99, size=(9, 3001)).astype(np.float16)
    x = before.copy()
    double(x)
    np.testing.assert_array_equal(x, 2 * before)
    assert {("ld", 16), ("st", 16)} <= accesses(double)


@pytest.mark.parametrize("dtype", [tn.u8, pytest.param(tn.u32, marks=long)])
def test_an_unsigned_scalar_that_may_be_past_the_edge(dtype):
    @tn.kernel
    def earlier(x: Annotated[tn.In, dtype, "n"], y: Annotated[tn.Out, tn.i64, "n"]):
        for (i,) in tn.tiles(x.shape[0]):
            tn.store(y[i], tn.load(x[i - 1]).to(tn.i64))

    most = np.iinfo(dtype.numpy).max
    y = np.empty(3, np.int64)
    earlier(np.array([most, 1, 2], dtype.numpy), y)
    assert y.tolist() == [0, most, 1]
