"""`ops.matmul` and the gemm kernel, against float64, on each branch."""

import mmap
from functools import partial

import pytest
import torch
from oracles import TOLERANCE, exact_matmul, relative_error

import turnout as tn
from turnout import ops
from turnout._kernel import interface_of
from turnout.dsl.arch import Branch
from turnout.kernels.gemm import gemm
from turnout.kernels.gemm.schedules import schedule
from turnout.ops.gemm import count_splits
from turnout.runtime.arguments import check_call
from turnout.runtime.tensors import Geometry


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(rows, columns, transposed=False, dtype=torch.bfloat16):
    return torch.randn(columns, rows).to(dtype).T if transposed else torch.randn(rows, columns).to(dtype)


def assert_product(a, b):
    got, want = ops.matmul(a, b), exact_matmul(a, b)
    assert (got.shape, got.dtype, got.is_contiguous()) == (want.shape, a.dtype, True)
    assert relative_error(got, want) < TOLERANCE[a.dtype]


@pytest.mark.parametrize("size", ["large", "medium", "small"])
def test_every_count_of_trips_around_the_ring_s_depth(arch, size):
    plan = schedule(tn.Arch(arch), size)
    for trips in (0, 1, plan.depth - 1, plan.depth, plan.depth + 1):
        a, b = randn(72, plan.tile[2] * trips), randn(40, plan.tile[2] * trips)
        c = torch.full((72, 40), torch.nan, dtype=torch.bfloat16)
        gemm(a, b, c, size=size)
        assert relative_error(c, exact_matmul(a, b.T)) < TOLERANCE[c.dtype]


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr("turnout.ops.gemm.gemm", partial(gemm, size="large"))


def test_several_ragged_tiles_for_each_block(arch, large):
    assert_product(randn(300, 136), randn(136, 520, transposed=True))


def test_a_split_sum_with_more_parts_than_steps(arch):
    a, b, c = randn(130, 328), randn(24, 328), randn(130, 24)
    for splits in (2, 9):
        gemm(a, b, c.zero_(), torch.full((splits, 130, 24), torch.nan))
        assert relative_error(c, exact_matmul(a, b.T)) < TOLERANCE[c.dtype]
    assert_product(randn(3, 2100), randn(2100, 40, transposed=True))


@pytest.mark.parametrize(
    ("m", "n", "k", "size"),
    [
        *(
            (2048, 2048, 2048, "large"),
            (2**30, 2**30, 8, "large"),
            (1024, 1024, 1024, "medium"),
            (512, 512, 512, "small"),
        ),
        *((1, 4096, 4096, "small"), (16, 28672, 4096, "small"), (1, 1024, 4096, "split"), (64, 4096, 4096, "split")),
        (128, 28672, 4096, "medium"),
    ],
)
def test_the_size_that_a_call_picks_on_an_h100(m, n, k, size):
    splits = count_splits(m, n, k, 132)
    shapes = {"a": (m, k), "b": (n, k), "c": (m, n)} | ({"parts": (splits, m, n)} if splits > 1 else {})
    tensors = {
        name: Geometry(
            shape, (m * n, shape[-1], 1)[-len(shape) :], "f32" if name == "parts" else "bf16", "cpu", 0, True
        )
        for name, shape in shapes.items()
    }
    assert check_call(interface_of(gemm), Branch.sm90, tensors, {}).choice["size"] == size


@pytest.mark.parametrize(
    ("a_transposed", "b_transposed", "dtype"),
    [(False, False, torch.float16), (True, False, torch.bfloat16), (True, True, torch.float16)],
)
def test_each_order_of_the_operands(arch, large, a_transposed, b_transposed, dtype):
    assert_product(randn(136, 200, a_transposed, dtype), randn(200, 264, b_transposed, dtype))


def test_columns_beside_the_result_are_untouched(arch):
    a, b = randn(20, 64), randn(24, 64)
    frame = torch.full((40, 64), 7.0, dtype=torch.bfloat16)
    gemm(a, b, frame[8:28, 16:40])
    assert relative_error(frame[8:28, 16:40], exact_matmul(a, b.T)) < TOLERANCE[a.dtype]
    frame[8:28, 16:40] = 7
    assert (frame == 7).all()


def test_rows_that_lie_more_than_32_bits_apart(arch):
    pitch = 2**31 + 64
    pages = mmap.mmap(-1, 2 * 3 * pitch, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000)  # MAP_NORESERVE
    far = torch.frombuffer(pages, dtype=torch.bfloat16).view(3, pitch)
    a, b, c = far[:, :16], randn(8, 16), far[:, 32:40]
    a.copy_(randn(3, 16))
    gemm(a, b, c)
    assert relative_error(c, exact_matmul(a, b.T)) < TOLERANCE[a.dtype]


@pytest.mark.parametrize("a_transposed", [False, True])
@pytest.mark.parametrize("b_transposed", [False, True])
def test_any_sizes(monkeypatch, a_transposed, b_transposed):
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")
    for m in (0, 1, 8, 13):
        for n in (0, 1, 8, 13):
            for k in (0, 1, 8, 13):
                assert_product(randn(m, k, a_transposed), randn(k, n, b_transposed))


def test_views_that_the_hardware_cannot_read_are_copied():
    storage, b = randn(40, 130), randn(16, 24, transposed=True)
    views = [storage[:, 16:32], storage[:, 1:17], storage[:, :32:2], storage[:1, :16].expand(9, 16)]
    for a in [*views, storage.flatten()[1:641].view(40, 16), torch.randn(2, 3, 16).bfloat16()]:
        assert_product(a, b)
    assert_product(randn(8, 16)[:1].expand(9, 16), b)  # A stride of 0 needs no copy.


@pytest.mark.parametrize(
    ("a", "b", "kind", "message"),
    [
        (torch.ones(8, 8), torch.ones(8, 8), TypeError, "a has dtype torch.float32, but must be float16 or bfloat16"),
        (torch.ones(8, 8).half(), torch.ones(8, 8).bfloat16(), TypeError, "a is torch.float16, b is torch.bfloat16"),
        (torch.ones(8, 4).half(), torch.ones(8, 8).half(), ValueError, r"not \(8, 4\) and \(8, 8\)"),
        (torch.ones(8).half(), torch.ones(8, 8).half(), ValueError, r"\(\.\.\., m, k\) and \(k, n\)"),
        (torch.ones(8, 8).half(), torch.ones(8, 8, device="meta").half(), ValueError, "a is on cpu, b is on meta"),
        ([[1.0]], torch.ones(1, 1).half(), TypeError, "a must be a dense torch tensor, not list"),
    ],
)
def test_bad_arguments(a, b, kind, message):
    with pytest.raises(kind, match=message) as caught:
        ops.matmul(a, b)
    assert isinstance(caught.value, tn.Error)
