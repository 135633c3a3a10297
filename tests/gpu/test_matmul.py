import math

import pytest
import torch
from on_card.inputs import randn, spread
from oracles import TOLERANCE, exact_matmul, relative_error

from turnout import ops
from turnout.kernels.gemm import gemm

pytestmark = pytest.mark.gpu
orders = pytest.mark.parametrize("order", ["k-k", "k-n", "m-k", "m-n"])


def operands(m, n, k, dtype=torch.bfloat16, order="k-k"):
    """`order` names the contiguous dimension of a, then of b."""
    a = randn(m, k, dtype=dtype) if order[0] == "k" else randn(k, m, dtype=dtype).T
    b = randn(n, k, dtype=dtype).T if order[-1] == "k" else randn(k, n, dtype=dtype)
    return a, b


def assert_product(c, a, b):
    assert (c.shape, c.dtype, c.device) == ((len(a), b.shape[1]), a.dtype, a.device)
    assert relative_error(c, exact_matmul(a, b)) < TOLERANCE[a.dtype], (a.shape, b.shape)


@orders
def test_ragged_tiles_and_trip_counts_up_to_past_the_pipelines_depth(dtype, order, size):
    for k in size([8, 64, 72, 192, 256, 264, 1000], [8, 264]):
        a, b = operands(*size((264, 520), (136, 24)), k, dtype, order)
        assert_product(ops.matmul(a, b), a, b)


@orders
def test_many_tiles_to_a_block_give_the_same_bits_every_time(dtype, order, size):
    a, b = operands(*size((4104, 4360, 1064), (520, 24, 40)), dtype, order)
    first, *later = [ops.matmul(a, b) for _ in range(size(20, 3))]
    assert_product(first, a, b)
    assert all(torch.equal(c, first) for c in later)


@pytest.mark.parametrize("m", [1, 16, 17, 128, 300])
@pytest.mark.parametrize("n", [1032, 4096, 28672])
def test_few_rows(m, n, size):
    a, b = operands(m, *size((n, 4104), (n // 512 * 8, 72)))
    assert_product(ops.matmul(a, b), a, b)


@orders
@pytest.mark.parametrize("workers", [7, 132])
def test_stream_k_gives_the_same_bits_every_time(order, workers, size):
    a, b = operands(*size((1160, 4104, 2056), (136, 8, 840)), order=order)
    first, second = (randn(len(a), b.shape[1]) for _ in range(2))
    scratch = randn(2 * workers, 128, 256, dtype=torch.float32).fill_(math.nan)
    for c in (first, second):
        gemm(a, b.T, c, scratch=scratch)
    assert_product(first, a, b)
    assert torch.equal(first, second)


@pytest.mark.parametrize("mean", [0, 1])
def test_a_long_sum(dtype, mean, size):
    """With a mean, a cut toward zero in the tensor cores would add up."""
    a, b = (x + mean for x in operands(*size((512, 1024, 14336), (8, 8, 1024)), dtype))
    assert_product(ops.matmul(a, b), a, b)


@pytest.mark.parametrize("shape", [(1, 8, 1), (129, 257, 65), (300, 7, 100)], ids=str)
def test_odd_sizes(shape):
    a, b = operands(*shape)
    assert_product(ops.matmul(a, b), a, b)


@pytest.mark.quick
def test_no_terms_give_zeros():
    c = randn(136, 264)
    gemm(randn(136, 0), randn(264, 0), c)
    assert not c.any()


@pytest.mark.quick
def test_views_are_read_and_written_only_within_their_edges():
    frames = [randn(176, 176).fill_(math.nan) for _ in "abc"]
    a, b, c = (frame[3 : 3 + rows, 8 : 8 + n] for frame, (rows, n) in zip(frames, [(130, 72), (40, 72), (130, 40)]))
    gemm(a.normal_(), b.normal_(), c)
    assert_product(c, a, b.T)
    assert frames[2].isnan().sum() == frames[2].numel() - c.numel()


@pytest.mark.large
def test_offsets_past_32_bits():
    a, b = operands(130, 24, 72)
    c = spread(randn(130, 24), 0)
    gemm(spread(a, 0), b.T, c)
    assert_product(c, a, b)
