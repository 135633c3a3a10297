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


def visible(seq_q, seq_k, causal=False, window_size=(-1, -1), attention_chunk=0, device=None):
    """Which keys each query sees, as (seq_q, seq_k) booleans."""
    key = torch.arange(seq_k, device=device)
    level = torch.arange(seq_q, device=device)[:, None] + seq_k - seq_q
    left, right = window_size[0], 0 if causal else window_size[1]
    seen = ((key >= level - left) | (left < 0)) & ((key <= level + right) | (right < 0))
    return seen & (key // attention_chunk == level // attention_chunk) if attention_chunk else seen


def _by_head(q, k, v, dtype):
    group = q.shape[2] // k.shape[2]
    q, k, v = (x.to(dtype).transpose(1, 2) for x in (q, k, v))
    return q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)


def exact_attention(q, k, v, causal=False, scale=None, softcap=0.0, dtype=torch.float64, **mask):
    """The output (batch, seq_q, heads, d) and the log-sum-exp (batch, heads, seq_q)."""
    q, k, v = _by_head(q, k, v, dtype)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible(*scores.shape[-2:], causal, device=q.device, **mask), -math.inf)
    return (scores.softmax(-1).nan_to_num() @ v).transpose(1, 2), scores.logsumexp(-1)


def torch_attention(q, k, v, causal=False, scale=None, softcap=0.0, **mask):
    """Torch's own, in the inputs' dtype. Its fused function cannot cap, so capped scores take its plain operations."""
    if softcap or not q.numel() or not k.numel():
        return exact_attention(q, k, v, causal, scale, softcap, q.dtype, **mask)[0]
    seen = visible(q.shape[1], k.shape[1], causal, device=q.device, **mask)
    out = torch.nn.functional.scaled_dot_product_attention(*_by_head(q, k, v, q.dtype), seen, scale=scale)
    return torch.where(seen.any(1)[:, None], out, 0).transpose(1, 2)


def assert_attention(out, lse, q, k, v, causal=False, scale=None, **options):
    want, want_lse = exact_attention(q, k, v, causal, scale, **options)
    assert (out.shape, out.dtype, lse.dtype) == (q.shape, q.dtype, torch.float32)
    assert relative_error(out, want) < TOLERANCE[q.dtype]
    torch.testing.assert_close(lse.double(), want_lse, atol=1e-4, rtol=1e-5)


def rotated(x, cos, sin, positions, interleaved):
    """Rotary embedding of (tokens, heads, d), as a product of complex numbers, rounded to the dtype of `x`."""
    half, turned = cos.shape[1], x.double().clone()
    real, imaginary = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    turn = torch.complex(cos.double(), sin.double())[positions, None]
    product = torch.complex(turned[..., real], turned[..., imaginary]) * turn
    turned[..., real], turned[..., imaginary] = product.real, product.imag
    return turned.float().to(x.dtype)
