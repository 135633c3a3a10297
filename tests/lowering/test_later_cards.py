"""sm89 and sm120: what they add, and that a schedule for sm86 serves them unchanged."""

from typing import Annotated

import ml_dtypes
import numpy as np
import pytest

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.ir.statements import each
from turnout.lowering.ir.accesses import TmaStore
from turnout.lowering.ir.pipelines import TmaLoad
from turnout.lowering.ir.products import Mma, PermuteK
from turnout.lowering.pipeline import lower

E4M3 = ml_dtypes.float8_e4m3fn


def small(*shape, dtype=np.float16):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def launch_of(kernel, branch):
    (launch,) = lower(definition_of(kernel).trace(branch, {}))
    return launch


def gemm(
    plan: tn.Schedule,
    a: Annotated[tn.In, tn.f16, "m", "k"],
    b: Annotated[tn.In, tn.f16, "n", "k"],
    c: Annotated[tn.Out, tn.f16, "m", "n"],
):
    m, n, k = plan.tile
    for i, j in tn.tiles(*c.tiled(m, n).shape):
        acc = tn.var(tn.zeros((m, n)))
        for step in tn.loop(tn.cdiv(a.shape[1], k)):
            acc += tn.load(a.tiled(m, k)[i, step]) @ tn.load(b.tiled(n, k)[j, step]).T
        tn.store(c.tiled(m, n)[i, j], acc.to(tn.f16))


@pytest.mark.parametrize(
    ("fields", "by_tma"),
    [
        ({"tile": (128, 64, 32), "warps": (4, 2), "depth": 2}, (True, True)),
        ({"tile": (128, 128, 64), "warps": (4, 1), "depth": 3}, (True, True)),
        ({"tile": (128, 128, 64), "warps": (4, 1), "depth": 3, "persistent": True}, (True, False)),
        ({"tile": (64, 64, 32), "warps": (2, 2), "depth": 2}, (True, False)),
        ({"tile": (64, 32, 32), "warps": (4, 1), "resident": 8}, (False, False)),
        ({"tile": (32, 32, 32), "warps": (2, 1)}, (False, False)),
    ],
    ids=[
        "both",
        "staged in dead slots",
        "no room to stage",
        "warps side by side",
        "no room for a producer",
        "under a warpgroup",
    ],
)
def test_sm120_takes_as_much_of_tma_as_a_schedule_for_sm86_has_room_for(fields, by_tma, monkeypatch):
    def schedule(arch):
        assert arch is tn.sm86
        return tn.Schedule(**fields)

    kernel = tn.kernel(schedule=schedule)(gemm)
    launch_of(kernel, Branch.sm86)
    body = launch_of(kernel, Branch.sm120).body
    assert (bool(each(TmaLoad, body)), bool(each(TmaStore, body))) == by_tma

    monkeypatch.setenv("TURNOUT_ARCH", "120")
    a, b, c = small(136, 200), small(72, 200), np.zeros((136, 72), np.float16)
    kernel(a, b, c)
    np.testing.assert_array_equal(c, a @ b.T)


def test_a_schedule_that_no_set_of_atoms_can_serve_is_refused():
    kernel = tn.kernel(schedule=tn.Schedule(tile=(128, 128, 64), depth=4))(gemm)
    with pytest.raises(tn.KernelError, match=r"on sm120, gemm needs [\d,]+ bytes of shared memory"):
        launch_of(kernel, Branch.sm120)


def test_a_schedule_asks_for_features():
    seen = {}

    def schedule(arch):
        seen[len(seen)] = (arch, arch.has("fp8"), arch.has("tma"), arch.has("wgmma"))
        return tn.Schedule(tile=(64, 32, 32))

    for branch in Branch:
        definition_of(tn.kernel(schedule=schedule)(gemm)).plan(branch, {})
    assert list(seen.values()) == [
        (tn.sm80, False, False, False),
        (tn.sm86, False, False, False),
        (tn.sm86, True, False, False),
        (tn.sm90, True, True, True),
        (tn.sm86, True, True, False),
    ]
    assert not tn.sm86.has("tma")
    with pytest.raises(tn.KernelError, match="knows no feature 'TMA'; the features are fp8, tma"):
        tn.sm90.has("TMA")


@pytest.mark.parametrize("arch", ["90", "120"], indirect=True)
def test_tma_needs_no_matmul(arch):
    @tn.kernel(schedule=tn.Schedule(depth={"x": 2}, persistent=True, balance=True))
    def double(x: Annotated[tn.In, tn.f16, "m", 64], y: Annotated[tn.Out, tn.f16, "m", 64]):
        for (i,) in tn.tiles(tn.cdiv(x.shape[0], 16)):
            tn.store(y.tiled(16, 64)[i, 0], tn.load(x.tiled(16, 64)[i, 0]) * 2)

    assert each(TmaLoad, launch_of(double, Branch(arch)).body)
    x, y = small(300, 64), np.zeros((300, 64), np.float16)
    double(x, y)
    np.testing.assert_array_equal(y, 2 * x)


Square = Annotated[tn.In, tn.e4m3, 64, 64]


def chained(x: Square, w: Square, v: Square, out: Annotated[tn.Out, tn.f32, 64, 64]):
    for _ in tn.tiles(1):
        hidden = tn.clamp(tn.load(x) @ tn.load(w), -2, 2).to(tn.e4m3)
        tn.store(out, hidden @ tn.load(v).T)


def both_ways(x: Square, w: Square, v: Square, out: Annotated[tn.Out, tn.f32, 64, 64]):
    for _ in tn.tiles(1):
        left = tn.load(x)
        tn.store(out, left @ tn.load(w) + left @ tn.load(v).T)


@pytest.mark.parametrize("arch", ["89", "120"], indirect=True)
@pytest.mark.parametrize(
    ("function", "exact", "is_paired"),
    [
        (chained, lambda x, w, v: np.clip(x @ w, -2, 2) @ v.T, True),
        # The two products' results must lie alike, so neither right operand can be transposed by ldmatrix.
        (both_ways, lambda x, w, v: x @ w + x @ v.T, False),
    ],
    ids=["chained", "both ways"],
)
def test_fp8_products_whose_right_operands_lie_different_ways(arch, function, exact, is_paired):
    kernel = tn.kernel(function)
    body = launch_of(kernel, Branch(arch)).body
    assert any(mma.paired for mma in each(Mma, body)) == is_paired
    assert not each(PermuteK, body)
    x, w, v = small(3, 64, 64, dtype=np.float32)
    out = np.zeros((64, 64), np.float32)
    kernel(x.astype(E4M3), w.astype(E4M3), v.astype(E4M3), out)
    np.testing.assert_array_equal(out, exact(x, w, v))


@pytest.mark.parametrize(("arch", "is_short"), [("89", True), ("120", False)], indirect=["arch"])
def test_long_fp8_sums_are_promoted_only_where_the_card_s_are_short(arch, is_short):
    def product(
        a: Annotated[tn.In, tn.e4m3, 16, 4096],
        b: Annotated[tn.In, tn.e4m3, 16, 4096],
        c: Annotated[tn.Out, tn.f32, 16, 16],
    ):
        for _ in tn.tiles(1):
            acc = tn.var(tn.zeros((16, 16)))
            for j in tn.loop(32):
                acc += tn.load(a.tiled(16, 128)[0, j]) @ tn.load(b.tiled(16, 128)[0, j]).T
            tn.store(c, acc)

    def error(kernel):
        a, b = np.random.default_rng(0).uniform(0, 2, (2, 16, 4096)).astype(E4M3)
        kernel(a, b, c := np.zeros((16, 16), np.float32))
        return np.max(np.abs(c / (a.astype(np.float64) @ b.astype(np.float64).T) - 1))

    by_default, never = (tn.kernel(schedule=tn.Schedule(warps=(1, 1), promote_every=n))(product) for n in (256, 0))
    assert any(mma.promoted for mma in each(Mma, launch_of(by_default, Branch(arch)).body)) == is_short
    assert error(by_default) < 2e-4
    assert (error(never) > 0.02) == is_short
