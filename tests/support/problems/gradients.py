"""Gradients of `turnout.ops` against float64 autograd, on any device."""

from functools import partial
from itertools import accumulate

import torch
from oracles import exact_attention, relative_error
from torch.nn import functional

from turnout import ops


def randn(*shapes, dtype, device="cpu", seed=0, mean=0):
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(shape, generator=generator) + mean).to(dtype).to(device) for shape in shapes]


def gradients(function, inputs, pulls, dtype=None):
    """Of the sum of each result times its pull."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    results = function(*leaves)
    results = [results] if isinstance(results, torch.Tensor) else results[: len(pulls)]
    return torch.autograd.grad(results, leaves, [pull.to(result.dtype) for pull, result in zip(pulls, results)])


def check_against(ours, plain, inputs, pulls, least=0.0):
    """The error may be twice that of the same function in torch's own operations, at the inputs' precision."""
    got, torchs, exact = (
        gradients(f, inputs, pulls, t) for f, t in ((ours, None), (plain, None), (plain, torch.float64))
    )
    for x, mine, theirs, want in zip(inputs, got, torchs, exact, strict=True):
        assert (mine.shape, mine.dtype) == (x.shape, x.dtype)
        assert relative_error(mine, want) <= max(2 * relative_error(theirs, want), least * torch.finfo(x.dtype).eps)
    return got


def plain_attention(q, k, v, softmax_scale=None, deterministic=False, **options):
    """With no NaN in the gradient of a row that sees no key."""
    return exact_attention(q, k, v, scale=softmax_scale, dtype=q.dtype, **options)


def check_attention(seq_q, seq_k, d, heads=(2, 1), dtype=torch.bfloat16, device="cpu", batch=1, mean=0, **options):
    q_shape, k_shape = (batch, seq_q, heads[0], d), (batch, seq_k, heads[1], d)
    *inputs, pull = randn(q_shape, k_shape, k_shape, q_shape, dtype=dtype, device=device, mean=mean)
    return check_against(partial(ops.flash_attn_func, **options), partial(plain_attention, **options), inputs, [pull])


def check_packed(sizes, d, gap=0, dtype=torch.bfloat16, device="cpu", **options):
    """`sizes` has each sequence's queries and keys. A gap after each holds NaN, and must get no gradient."""
    used = [torch.tensor(side, dtype=torch.int32, device=device) for side in zip(*sizes)]
    starts = [list(accumulate((n + gap for n in side), initial=0)) for side in zip(*sizes)]
    q_shape, k_shape = (starts[0][-1], 2, d), (starts[1][-1], 1, d)
    *inputs, pull = randn(q_shape, k_shape, k_shape, q_shape, dtype=dtype, device=device)
    rows = [[slice(first, first + n) for first, n in zip(*side)] for side in zip(starts, zip(*sizes))]
    for x, side in zip(inputs, (0, 1, 1)):
        for end in starts[side][1:]:
            x[end - gap : end] = torch.nan

    def ours(q, k, v):
        edges = [torch.tensor(side, dtype=torch.int32, device=device) for side in starts]
        out = ops.flash_attn_varlen_func(q, k, v, *edges, None, None, *used * bool(gap), **options)
        return torch.cat([out[own] for own in rows[0]])

    def plain(q, k, v):
        return torch.cat([plain_attention(q[None, a], k[None, b], v[None, b], **options)[0][0] for a, b in zip(*rows)])

    check_against(ours, plain, inputs, [pull[: sum(n for n, _ in sizes)]])


def check_rows(m, n, dtype=torch.bfloat16, residual_dtype=None, device="cpu", mean=0):
    x, weight, bias, pull = randn((m, n), n, n, (m, n), dtype=dtype, device=device, mean=mean)
    residual, more = randn((m, n), (m, n), dtype=residual_dtype or dtype, device=device, seed=1)
    check_against(ops.softmax, partial(torch.softmax, dim=-1), [x], [pull], least=4)
    check_against(ops.rms_norm, lambda x, w: functional.rms_norm(x, (n,), w, 1e-6), [x, weight], [pull], least=4)

    def plain(x, weight, bias, residual):
        summed = x + residual
        return functional.layer_norm(summed, (n,), weight.to(summed.dtype), bias.to(summed.dtype)), summed

    def ours(x, weight, bias, residual):
        return ops.layer_norm(x, weight, bias, residual=residual, prenorm=True)

    check_against(ours, plain, [x + 3, weight, bias, residual], [pull, more], least=4)
