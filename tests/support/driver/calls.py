"""Small calls that select the variants in the tests' bundle."""

import torch
from oracles import TOLERANCE, assert_attention, exact_matmul, relative_error

from turnout import ops


def randn(*shape, device="cuda:0"):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def check_matmul(m=40, n=24, k=72, device="cuda:0"):
    a, b = randn(m, k, device=device), randn(n, k, device=device).T
    assert relative_error(ops.matmul(a, b), exact_matmul(a, b)) < TOLERANCE[a.dtype]


def attention_inputs(device="cuda:0"):
    """Three work items on two multiprocessors, so the tile counter decides whether the last is done."""
    return [randn(1, length, heads, 64, device=device) for length, heads in [(20, 3), (30, 1), (30, 1)]]


def attend(q, k, v):
    return ops.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)


def check_attention(device="cuda:0"):
    inputs = attention_inputs(device)
    assert_attention(*attend(*inputs), *inputs, causal=True)
