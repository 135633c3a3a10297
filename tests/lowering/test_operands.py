"""Products of every dtype, with operands that lie either way in memory, or are computed in registers."""

import itertools
from typing import Annotated

import numpy as np
import pytest
from watching_races import races_are_faults  # noqa: F401

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.ir.statements import each
from turnout.lowering.driver.build import lower_variant
from turnout.lowering.ir.accesses import LoadMatrices
from turnout.lowering.ir.products import PermuteK
from turnout.lowering.pipeline import lower
from turnout.lowering.reports import explanation
from turnout.lowering.reports.main_loops import main_loops, opcodes

pytestmark = pytest.mark.usefixtures("races_are_faults")

RANDOM = np.random.default_rng(0)
BRANCHES = ("80", "86", "89", "90", "120")
UNREAD_BITS = 0x1FFF  # of an f32, by a product in tf32


@pytest.fixture
def on(request, monkeypatch):
    monkeypatch.setenv("TURNOUT_BACKEND" if request.param == "reference" else "TURNOUT_ARCH", request.param)
    return request.param


def cases(rows, quick):
    """Each row on the interpreter and on every branch that has its dtypes. Only `quick` are compiled by default."""
    for row, where in itertools.product(rows, ("reference", *BRANCHES)):
        name = "-".join(map(str, (where, *row)))
        if where not in ("80", "86") or not any(isinstance(item, tn.DType) and item.is_fp8 for item in row):
            marks = [] if where == "reference" or name in quick else [pytest.mark.long]
            yield pytest.param(where, *row, marks=marks, id=name)


def exact(dtype, *shape):
    """Numbers whose products and sums are exact. An f32 has every bit set that tf32 lacks, so rounding would show."""
    if dtype.kind == "int":
        limits = np.iinfo(dtype.numpy)
        return RANDOM.integers(limits.min, limits.max + 1, shape).astype(dtype.numpy)
    numbers = RANDOM.integers(-2, 3, shape).astype(dtype.numpy)
    return (numbers.view(np.uint32) | UNREAD_BITS).view(np.float32) if dtype is tn.f32 else numbers


def whole(array):
    return array.astype(np.float64).astype(np.int64)


def times(a, b):
    return tn.matmul(a, b, precision="tf32" if a.dtype is tn.f32 else None)


def sums_of(dtype):
    return tn.i32 if dtype.kind == "int" else tn.f32


def lowered(kernel, branch):
    (launch,) = lower(definition_of(kernel).trace(Branch[f"sm{branch}"], {}))
    return launch


def gemm(left, right, majors, tile, warps=(4, 1), depth=3):
    """`majors` names the dimension along which each operand is contiguous."""

    @tn.kernel(schedule=tn.Schedule(tile=tile, warps=warps, depth=depth))
    def multiply_add(
        a: Annotated[tn.In, left, "m", "k", tn.Strides(unit="mk".index(majors[0]))],
        b: Annotated[tn.In, right, "k", "n", tn.Strides(unit="kn".index(majors[1]))],
        c: Annotated[tn.InOut, sums_of(left), "m", "n"],
    ):
        m, n, k = tile
        for i, j in tn.tiles(*c.tiled(m, n).shape):
            acc = tn.var(tn.load(c.tiled(m, n)[i, j]))
            for step in tn.loop(tn.cdiv(a.shape[1], k)):
                acc += times(tn.load(a.tiled(m, k)[i, step]), tn.load(b.tiled(k, n)[step, j]))
            tn.store(c.tiled(m, n)[i, j], acc)

    return multiply_add


GEMMS = [
    (tn.i8, tn.i8, "kk"),
    (tn.u8, tn.u8, "kn"),
    (tn.u8, tn.i8, "mk"),
    (tn.i8, tn.u8, "mn"),
    *((tn.f32, tn.f32, majors) for majors in ("kk", "kn", "mk", "mn")),
    (tn.e5m2, tn.e5m2, "kn"),
    (tn.e4m3, tn.e5m2, "mk"),
    (tn.e5m2, tn.e4m3, "kk"),
]
QUICK_GEMMS = {"80-i8-u8-mn", "90-u8-i8-mk", "80-f32-f32-kn", "90-f32-f32-kn", "89-e4m3-e5m2-mk", "90-e5m2-e4m3-kk"}


@pytest.mark.parametrize(("on", "left", "right", "majors"), list(cases(GEMMS, QUICK_GEMMS)), indirect=["on"])
def test_a_ragged_gemm(on, left, right, majors):
    a = exact(left, 80, 112) if majors[0] == "k" else exact(left, 112, 80).T
    b = exact(right, 112, 48) if majors[1] == "n" else exact(right, 48, 112).T
    c = RANDOM.integers(-9, 9, (80, 48)).astype(sums_of(left).numpy)
    want = whole(a) @ whole(b) + whole(c)
    gemm(left, right, majors, (64, 32, 32))(a, b, c)
    np.testing.assert_array_equal(c, want)


@pytest.mark.parametrize(
    ("on", "dtype", "majors", "warps"),
    list(cases([(dtype, "mn", warps) for dtype in (tn.i8, tn.f32) for warps in ((2, 2), (4, 2))], quick=())),
    indirect=["on"],
)
def test_warps_that_stand_side_by_side(on, dtype, majors, warps):
    a, b, c = exact(dtype, 144, 128).T, exact(dtype, 144, 64), np.zeros((128, 64), sums_of(dtype).numpy)
    gemm(dtype, dtype, majors, (128, 64, 64), warps, depth=1)(a, b, c)
    np.testing.assert_array_equal(c, whole(a) @ whole(b))


@pytest.mark.parametrize(("branch", "dtype"), list(itertools.product(("80", "90"), (tn.i8, tn.f32))))
def test_operands_that_lie_across_k_meet_no_bank_conflict(branch, dtype):
    launch = lowered(gemm(dtype, dtype, "mn", (128, 128, 128 // dtype.bytes), depth=2), branch)
    notes = [note for line in explanation.notes(launch).values() for note in line if "bank conflict" in note]
    assert notes
    assert not [note for note in notes if "-way" in note]


def test_a_sum_of_integers_wraps(backend):
    a, b = exact(tn.i8, 64, 32), exact(tn.i8, 32, 32).T
    c = RANDOM.choice(np.array([2**31 - 1, -(2**31)], np.int32), (64, 32))
    want = (whole(a) @ whole(b) + c).astype(np.int32)
    gemm(tn.i8, tn.i8, "kk", (64, 32, 32))(a, b, c)
    np.testing.assert_array_equal(c, want)


def chain(dtype, along_k):
    """Two products, with the first one's result as the second one's left operand."""
    square = Annotated[tn.In, dtype, 64, 64]

    @tn.kernel
    def chained(x: square, w: square, v: square, out: Annotated[tn.Out, sums_of(dtype), 64, 64]):
        for _ in tn.tiles(1):
            hidden = times(tn.load(x), tn.load(w).T)
            if dtype is not tn.f32:
                hidden = tn.clamp(hidden * 0.5, -3, 3).to(dtype)
            tn.store(out, times(hidden, tn.load(v).T if along_k else tn.load(v)))

    return chained


CHAINS = list(itertools.product((tn.f32, tn.i8, tn.e5m2), (True, False)))


@pytest.mark.parametrize(
    ("on", "dtype", "along_k"), list(cases(CHAINS, {"80-f32-True", "90-f32-False", "90-i8-True"})), indirect=["on"]
)
def test_a_result_is_the_next_left_operand(on, dtype, along_k):
    x, w, v = exact(dtype, 3, 64, 64)
    out, kernel = np.zeros((64, 64), sums_of(dtype).numpy), chain(dtype, along_k)
    kernel(x, w, v, out)
    hidden = whole(x) @ whole(w).T
    if dtype is not tn.f32:
        hidden = np.clip(hidden * 0.5, -3, 3).astype(dtype.numpy).astype(np.float64)
    np.testing.assert_array_equal(out, hidden @ whole(v.T if along_k else v))
    if on != "reference":  # A right operand that is transposed anyway takes the left one's order of k.
        assert bool(each(PermuteK, lowered(kernel, on).body)) == along_k


def computed(dtype, warps):
    """Both operands are computed in each trip, and a second right operand once."""
    rows = Annotated[tn.In, tn.f32, "rows", "k"]

    @tn.kernel(schedule=tn.Schedule(warps=warps))
    def distances(x: rows, w: rows, out: Annotated[tn.Out, sums_of(dtype), 64, 32]):
        for _ in tn.tiles(1):
            k, n = tn.indices((32, 32))
            band = tn.where(abs(k - n) < 2, 1.0, 0.0).to(dtype)
            acc = tn.var(tn.zeros((64, 32), sums_of(dtype)))
            for step in tn.loop(tn.cdiv(x.shape[1], 32)):
                left = (tn.load(x.tiled(64, 32)[0, step]) * 2).to(dtype)
                acc += times(left, abs(tn.load(w.tiled(32, 32)[0, step])).to(dtype).T)
                acc += times(left, band)
            tn.store(out, acc)

    return distances


COMPUTED = [
    (tn.f16, (4, 1)),
    (tn.bf16, (2, 2)),
    (tn.i8, (1, 2)),
    (tn.i8, (4, 2)),
    (tn.f32, (2, 1)),
    (tn.f32, (4, 1)),
    (tn.e4m3, (4, 1)),
]


@pytest.mark.parametrize(
    ("on", "dtype", "warps"),
    list(cases(COMPUTED, {"80-bf16-(2, 2)", "90-f16-(4, 1)", "80-i8-(1, 2)"})),
    indirect=["on"],
)
def test_both_operands_are_computed(on, dtype, warps):
    x, w = RANDOM.integers(-2, 3, (2, 64, 96)).astype(np.float32)
    out, kernel = np.zeros((64, 32), sums_of(dtype).numpy), computed(dtype, warps)
    kernel(x, w, out)
    band = abs(np.subtract(*np.indices((32, 32)))) < 2
    np.testing.assert_array_equal(out, 2 * x @ (abs(w[:32]).T + np.tile(band, (3, 1))))
    if on != "reference":  # A right operand is shared only if many warps need each column.
        assert bool(lowered(kernel, on).shared_bytes) == (warps[0] > 2)


@pytest.mark.parametrize(
    ("on", "dtype", "unit"),
    list(cases([(tn.f16, 0), (tn.f16, 1), (tn.i8, 0), (tn.f32, 0), (tn.f32, 1)], {"80-f16-1"})),
    indirect=["on"],
)
def test_a_right_operand_is_computed_from_a_tile_that_is_loaded_ahead(on, dtype, unit):
    @tn.kernel(schedule=tn.Schedule(warps=(2, 2), depth={"x": 2, "w": 2}))
    def clipped(
        x: Annotated[tn.In, dtype, 32, "k"],
        w: Annotated[tn.In, dtype, "k", 64, tn.Strides(unit=unit)],
        out: Annotated[tn.Out, sums_of(dtype), 32, 64],
    ):
        for _ in tn.tiles(1):
            acc = tn.var(tn.zeros((32, 64), out.dtype))
            for step in tn.loop(tn.cdiv(x.shape[1], 64)):
                acc += times(tn.load(x.tiled(32, 64)[0, step]), tn.maximum(tn.load(w.tiled(64)[step]), -1))
            tn.store(out, acc)

    x, out = exact(dtype, 32, 144), np.zeros((32, 64), sums_of(dtype).numpy)
    w = exact(dtype, 144, 64) if unit else exact(dtype, 64, 144).T
    clipped(x, w, out)
    np.testing.assert_array_equal(out, whole(x) @ np.maximum(whole(w), -1))
    if on != "reference" and (dtype.bits == 16 or unit == 0):
        assert any(load.target.shape == (64, 64) for load in each(LoadMatrices, lowered(clipped, on).body))


@pytest.mark.parametrize(("on", "dtype"), list(cases([(tn.f16,), (tn.f32,), (tn.i8,)], {"80-f16"})), indirect=["on"])
def test_a_state_that_products_change_is_a_right_operand(on, dtype):
    square = Annotated[tn.In, dtype, "steps", 64, 64]

    @tn.kernel
    def recurrence(x: square, out: Annotated[tn.Out, sums_of(dtype), 64, 64]):
        for _ in tn.tiles(1):
            state = tn.var(tn.full((64, 64), 1, sums_of(dtype)))
            for step in tn.loop(x.shape[0]):
                state.set(tn.clamp(times(tn.load(x[step]), state.to(dtype).T), -3, 3))
            tn.store(out, state)

    x, out = exact(dtype, 3, 64, 64), np.zeros((64, 64), sums_of(dtype).numpy)
    recurrence(x, out)
    state = np.ones((64, 64))
    for step in whole(x):
        state = np.clip(step @ state.T, -3, 3)
    np.testing.assert_array_equal(out, state)


@pytest.mark.parametrize(("on", "dtype"), list(cases([(tn.f32,), (tn.i8,)], {"90-f32"})), indirect=["on"])
def test_a_computed_tile_is_read_both_ways_in_a_loop_and_after_it(on, dtype):
    squares = Annotated[tn.In, dtype, "steps", 64, 64]

    @tn.kernel
    def both_ways(x: squares, w: squares, out: Annotated[tn.Out, sums_of(dtype), 64, 64]):
        for _ in tn.tiles(1):
            weights = tn.maximum(tn.load(w[0]), -1)
            acc = tn.var(tn.zeros((64, 64), out.dtype))
            for step in tn.loop(x.shape[0]):
                acc += times(tn.load(x[step]), weights)
            tn.store(out, acc + times(tn.load(x[0]), weights.T))

    (x, w), out = exact(dtype, 2, 2, 64, 64), np.zeros((64, 64), sums_of(dtype).numpy)
    both_ways(x, w, out)
    weights = np.maximum(whole(w[0]), -1)
    np.testing.assert_array_equal(out, whole(x).sum(0) @ weights + whole(x[0]) @ weights.T)


@pytest.mark.long
@pytest.mark.parametrize("on", ["90"], indirect=True)
@pytest.mark.parametrize("columns", [8, 24, 48])
def test_the_narrow_widths_of_an_integer_wgmma(on, columns):
    a, b, c = exact(tn.i8, 64, 64), exact(tn.i8, 48, 64).T, np.zeros((64, 48), np.int32)
    gemm(tn.i8, tn.i8, "kk", (64, columns, 32))(a, b, c)
    np.testing.assert_array_equal(c, whole(a) @ whole(b))


def test_a_width_that_an_integer_wgmma_lacks_is_refused():
    with pytest.raises(tn.KernelError, match="8 or 24 columns, or a multiple of 16, and n=40") as caught:
        lowered(gemm(tn.i8, tn.i8, "kk", (64, 40, 32)), "90")
    assert "return tn.matmul(" in str(caught.value)


@pytest.mark.parametrize(
    ("left", "right", "precision", "message"),
    [
        (tn.f32, tn.f32, None, r'does not multiply f32 tiles.* tn.matmul\(a, b, precision="tf32"\)'),
        (tn.f16, tn.f16, "tf32", "is for two f32 tiles, not f16 and f16"),
        (tn.f32, tn.f32, "high", "is \"tf32\" or None, not 'high'"),
        (tn.f16, tn.bf16, None, "not f16 and bf16; convert with"),
        (tn.i8, tn.e4m3, None, "not i8 and e4m3"),
        (tn.i32, tn.i32, None, "not i32 and i32"),
        (tn.boolean, tn.boolean, None, "not boolean and boolean"),
    ],
)
def test_dtypes_that_do_not_multiply_are_refused(left, right, precision, message):
    @tn.kernel
    def mistaken(a: Annotated[tn.In, left, 64, 64], b: Annotated[tn.In, right, 64, 64]):
        for _ in tn.tiles(1):
            tn.matmul(tn.load(a), tn.load(b), precision=precision)

    with pytest.raises(tn.KernelError, match=message) as caught:
        lowered(mistaken, "90")
    assert "tn.matmul(tn.load(a)" in str(caught.value)


def main_loop(kernel, branch):
    compiled = lower_variant(definition_of(kernel).trace(Branch[f"sm{branch}"], {}), {}).compile()
    (launch,) = compiled.variant.launches
    assert (launch.spilled_bytes, launch.notices) == (0, [])
    return opcodes(min(main_loops(compiled.files[0]["cubin"]), key=len))


@pytest.mark.long
@pytest.mark.parametrize("dtype", [tn.i8, tn.f32])
@pytest.mark.parametrize(("branch", "warps"), [("80", (2, 4)), ("90", (8, 1))])
def test_a_main_loop_is_as_tight_as_that_of_f16_over_the_same_bytes(dtype, branch, warps):
    ours, halves = (
        main_loop(gemm(each, each, "kk", (128, 256, 128 // each.bytes), warps), branch) for each in (dtype, tn.f16)
    )
    assert ours.total() <= halves.total() + 2


@pytest.mark.parametrize(("on", "dtype"), list(cases([(tn.i8,), (tn.f32,), (tn.e4m3,)], ["90-i8"])), indirect=["on"])
def test_one_tile_is_read_along_both_its_axes(on, dtype):
    @tn.kernel(schedule=tn.Schedule(depth=2))
    def squares(x: Annotated[tn.In, dtype, "m", 64], y: Annotated[tn.Out, sums_of(dtype), 64, 64]):
        for _ in tn.tiles(1):
            total = tn.var(tn.zeros((64, 64), sums_of(dtype)))
            for step in tn.loop(x.shape[0] // 64):
                tile = tn.load(x.tiled(64, 64)[step, 0])
                total += times(tile, tile)
                total += times(tile.T, tile)
            tn.store(y, total)

    x, y = exact(dtype, 192, 64), np.empty((64, 64), sums_of(dtype).numpy)
    squares(x, y)
    np.testing.assert_array_equal(whole(y), sum((tile + tile.T) @ tile for tile in whole(x).reshape(3, 64, 64)))


def test_a_product_and_its_transpose_agree_to_the_last_bit(backend):
    """Attention's backward pass relies on this. On some processors, BLAS's sums in f32 do not agree."""

    @tn.kernel
    def both_ways(
        a: Annotated[tn.In, tn.f16, 128, 64],
        b: Annotated[tn.In, tn.f16, 64, 64],
        ab: Annotated[tn.Out, tn.f32, 128, 64],
        ba: Annotated[tn.Out, tn.f32, 64, 128],
    ):
        for _ in tn.tiles(1):
            left, right = tn.load(a), tn.load(b)
            tn.store(ab, left @ right.T)
            tn.store(ba, right @ left.T)

    a, b = np.split(np.random.default_rng(0).standard_normal((192, 64)).astype(np.float16), [128])
    ab, ba = np.empty((128, 64), np.float32), np.empty((64, 128), np.float32)
    both_ways(a, b, ab, ba)
    np.testing.assert_array_equal(ab, ba.T)
