"""Whole kernels in plain Triton, whose compiler chooses the layouts and places every barrier and wait."""

import pytest
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor
from witnesses.claims import case, witness
from witnesses.tiles import assert_equal, exact, integers, zeros

from turnout.dsl.errors import DeviceError

K = 208  # six and a half steps, so that each slot of a ring is used again and the last step is partly filled
FP8_MMA = "mma.m16n8k32.row.col.f32.e4m3.e4m3.f32"


@triton.jit
def matmul_by_pointers(a, b, c, k):
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, k, 32):
        step = start + tl.arange(0, 32)
        left = tl.load(a + rows * k + step[None, :], mask=step[None, :] < k, other=0.0)
        right = tl.load(b + step[:, None] * 64 + columns, mask=step[:, None] < k, other=0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * 64 + columns, total)


def check_matmul_by_pointers(card, dtype="f16"):
    a, b, c = integers(0, (64, K), dtype), integers(1, (K, 64), dtype), zeros((64, 64), "f32")
    card.run(matmul_by_pointers, a, b, c, K, num_stages=3)
    assert_equal(c, exact(a) @ exact(b))


@witness(
    case(
        "cp.async.wait_group",
        "ldmatrix.m8n8.x4.trans.shared.b16",
        "mma.m16n8k16.row.col.f32.f16.f16.f32",
        capability=80,
        dtype="f16",
    ),
    case("cp.async.wait_group", FP8_MMA, capability=89, dtype="e4m3"),
)
def test_cp_async_feeds_mma_sync(card, dtype):
    check_matmul_by_pointers(card, dtype)


def test_cp_async_feeds_wgmma_without_the_fence_that_the_manual_asks_for(plug_in):
    """`cp.async` writes through the generic proxy, and `wgmma` reads through the async one. Turnout has the fence."""
    unchecked = plug_in(checks_races=False)
    check_matmul_by_pointers(unchecked)
    assert {"cp.async.wait_group", "wgmma.f32.f16.f16"} <= unchecked.forms
    assert "fence.proxy.async.shared" not in unchecked.forms

    with pytest.raises(DeviceError, match=r"wgmma.* races with .*`cp.async`: no `fence.proxy.async` lies between"):
        check_matmul_by_pointers(plug_in())


@triton.jit
def matmul_by_tma(a, b, c, k):
    first_row = tl.program_id(0) * 128
    total = tl.zeros((128, 64), tl.float32)
    for start in range(0, k, 32):
        total = tl.dot(a.load([first_row, start]), b.load([start, 0]), total)
    c.store([first_row, 0], total.to(tl.float16))


def check_matmul_by_tma(card, dtype, **options):
    a, b, c = integers(0, (200, K), dtype), integers(1, (K, 64), dtype), zeros((200, 64), "f16")
    maps = [TensorDescriptor.from_tensor(*pair) for pair in [(a, [128, 32]), (b, [32, 64]), (c, [128, 64])]]
    card.run(matmul_by_tma, *maps, K, blocks=2, num_stages=3, **options)
    assert_equal(c, exact(a) @ exact(b))


BY_TMA = ["TMA load, 2d", "stmatrix.m8n8.x4.shared.b16", "TMA store, 2d"]
ON_HOPPER = [*BY_TMA, "TMA load, into shared::cluster", "wgmma.f32.f16.f16"]


@witness(
    case(*ON_HOPPER, warps=4, cluster=1),
    case(*ON_HOPPER, warps=8, cluster=1),
    case(*ON_HOPPER, "%cluster_ctarank", warps=4, cluster=2),
)
def test_tma_feeds_wgmma(card, warps, cluster):
    """The blocks of a cluster split a tile between them."""
    check_matmul_by_tma(card, "f16", num_warps=warps, num_ctas=cluster)


@witness(
    case(*BY_TMA, "mma.m16n8k16.row.col.f32.f16.f16.f32", capability=120, dtype="f16"),
    case(*BY_TMA, FP8_MMA, capability=120, dtype="e4m3"),
)
def test_tma_feeds_mma_sync(card, dtype):
    check_matmul_by_tma(card, dtype)


@triton.jit
def two_products(q, k, v, out):
    index = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    scores = tl.dot(tl.load(q + index), tl.load(k + index).T)
    tl.store(out + index, tl.dot(scores.to(v.dtype.element_ty), tl.load(v + index)))


@witness(
    case("mma.m16n8k16.row.col.f32.f16.f16.f32", capability=80, dtype="f16"),
    case("wgmma k16, A in registers", capability=90, dtype="f16"),
    case(FP8_MMA, capability=89, dtype="e4m3"),
)
def test_an_accumulator_becomes_the_next_operand_as_in_attention(card, dtype):
    q, k, v = (integers(seed, (64, 64), dtype) for seed in range(3))
    out = zeros((64, 64), "f32")
    card.run(two_products, q, k, v, out)
    scores = (q.float() @ k.float().T).to(v.dtype)
    assert_equal(out, exact(scores) @ exact(v))
