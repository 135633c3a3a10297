"""Grids past 65,535 and offsets past 2^32. Only the first and last work items run, in sparse memory."""

import math
import mmap
from functools import cache

import pytest
import torch
from oracles import assert_attention, relative_error
from problems.gradients import plain_attention, randn

from turnout.kernels.attention import attention
from turnout.kernels.attention.backward import attention_backward
from turnout.kernels.gemm import gemm
from turnout.kernels.rows import norms
from turnout.kernels.rows.softmax import softmax
from turnout.providers import host
from turnout.runtime.launch_context import Host
from turnout.runtime.launcher import Prepared
from turnout.sim import Simulator

BF16, NO_RESERVE = torch.bfloat16, 0x4000


@pytest.fixture(params=[80, 90])
def ends(request, monkeypatch):
    """A card so large that no block takes two items. Most draw no ticket, so the counter does not wrap."""
    monkeypatch.setenv("TURNOUT_ARCH", str(request.param))
    monkeypatch.setattr(Prepared, "_check_counters", lambda *_: None)
    monkeypatch.setattr(host, "simulated", cache(lambda capability: Host(Simulator(capability, 2**29, ends=4))))
    for kernel in (gemm, attention, attention_backward, softmax, norms.rms_norm):
        # `setattr` would read the cached property first, and so leave later tests one that has this simulator.
        monkeypatch.setitem(vars(kernel), "_dispatcher", type(kernel)._dispatcher.func(kernel))


def sparse(*shape, dtype=BF16):
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def filled(count, *shape, seed=0):
    """Random in its first and last entries."""
    tensor = sparse(count, *shape)
    (tensor[[0, -1]],) = randn((2, *shape), dtype=BF16, seed=seed)
    return tensor


@pytest.mark.parametrize("count", [80_000, 2**22 + 5], ids=["80,000", "past 2^32 elements"])
@pytest.mark.parametrize("many", ["sequences", "heads"])
def test_attention(ends, count, many):
    q, k, v, out = (filled(count, 16, 1, 64, seed=seed) for seed in range(4))
    lse = sparse(count, 1, 16, dtype=torch.float32)
    tensors = (
        [*(x.transpose(0, 2) for x in (q, k, v, out)), lse.transpose(0, 1)] if many == "heads" else [q, k, v, out, lse]
    )
    attention(*tensors, 0.125, right=0)
    assert_attention(*(x[[0, -1]] for x in (out, lse, q, k, v)), causal=True)


@pytest.mark.long(but="^(?!80)")
def test_attention_s_backward_pass(ends):
    count = 2**22 + 5
    q, k, v, dout, out, *found = (filled(count, 16, 1, 64, seed=seed) for seed in range(8))
    lse, leaves = sparse(count, 1, 16, dtype=torch.float32), [x[[0, -1]].double().requires_grad_() for x in (q, k, v)]
    exact = plain_attention(*leaves)
    out[[0, -1]], lse[[0, -1]] = exact[0].detach().to(BF16), exact[1].detach().float()
    sums, dq_sum = sparse(2, count, 1, 128, dtype=torch.float32), sparse(*q.shape, dtype=torch.float32)
    attention_backward(q, k, v, out, lse, dout, *found, sums, 0.125, dq_sum=dq_sum)
    for got, want in zip(found, torch.autograd.grad(exact[0], leaves, dout[[0, -1]].double())):
        assert relative_error(got[[0, -1]], want) < 0.01


def test_a_product_of_a_billion_rows(ends):
    a, c, (b,) = filled(2**30 + 1, 8), sparse(2**30 + 1, 8), randn((8, 8), dtype=BF16)
    gemm(a, b, c)
    assert relative_error(c[[0, -1]], a[[0, -1]].double() @ b.double().T) < 0.01


def test_rows(ends):
    x, out = filled(2**26 + 1, 64), sparse(2**26 + 1, 64)
    softmax(x, out)
    assert relative_error(out[[0, -1]], x[[0, -1]].double().softmax(1)) < 0.01
    norms.rms_norm(x, out, 1e-6)
    assert relative_error(out[[0, -1]], torch.nn.functional.rms_norm(x[[0, -1]].double(), (64,))) < 0.01
