"""Float64 references, and the measure of error, for the shipped kernels."""

import math

import torch

# The relative error that rounding the weights and the result to each dtype explains.
TOLERANCE = {torch.float16: 6e-4, torch.bfloat16: 4e-3}


def relative_error(got, want):
    """NaN if `got` has one, which fails every comparison."""
    return ((got.double() - want).norm() / want.norm().clamp_min(1e-300)).item()


def exact_matmul(a, b):
    return a.double() @ b.double()


def exact_attention(q, k, v, causal=False, scale=None):
    """The output (batch, seq_q, heads, d) and the log-sum-exp (batch, heads, seq_q)."""
    group = q.shape[2] // k.shape[2]
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(k.shape[2] - q.shape[2] + 1)
        scores = scores.masked_fill(hidden, -math.inf)
    return (scores.softmax(-1).nan_to_num() @ v).transpose(1, 2), scores.logsumexp(-1)


def assert_attention(out, lse, q, k, v, causal=False, scale=None):
    want, want_lse = exact_attention(q, k, v, causal, scale)
    assert (out.shape, out.dtype, lse.dtype) == (q.shape, q.dtype, torch.float32)
    assert relative_error(out, want) < TOLERANCE[q.dtype]
    torch.testing.assert_close(lse.double(), want_lse, atol=1e-4, rtol=1e-5)
