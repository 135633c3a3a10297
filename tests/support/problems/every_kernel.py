"""One small case of each shipped kernel against float64, on any device.

The inputs have a mean of 1. Around 0, errors that always fall on one side cancel, and hide.
"""

import torch
from oracles import TOLERANCE, assert_attention, exact_matmul, relative_error
from problems.fa2 import check_fa2, plain_sdpa
from problems.gradients import check_against, check_attention, randn
from problems.mamba import (
    Maker,
    check_chunk_scan,
    check_chunk_scan_gradients,
    check_selective_scan,
    check_selective_scan_gradients,
    check_update,
)
from problems.mamba_layer import check_conv, check_conv_update, check_gated_norm
from problems.rows import assert_rounded, check_softmax
from torch.nn import functional

from turnout import ops

BF16, WIDTH = torch.bfloat16, 4096


def inputs(device, *shapes, dtype=BF16):
    return randn(*shapes, dtype=dtype, device=device, mean=1)


def gemm(device):
    a, b = inputs(device, (136, 200), (72, 200))
    assert relative_error(ops.matmul(a, b.T), exact_matmul(a, b.T)) < TOLERANCE[BF16]


def batched_gemm(device):
    a, b = inputs(device, (2, 1, 40, 72), (2, 24, 72))
    assert relative_error(ops.matmul(a, b.mT), exact_matmul(a, b.mT)) < TOLERANCE[BF16]


def attention(device):
    q, k, v = inputs(device, (1, 140, 1, 128), (1, 300, 1, 128), (1, 300, 1, 128))
    assert_attention(*ops.flash_attn_func(q, k, v, causal=True, return_attn_probs=True), q, k, v, causal=True)


def attention_backward(device):
    check_attention(70, 140, 128, heads=(1, 1), device=device, mean=1, causal=True)


def attention_biased(device):
    tensors = inputs(device, (1, 1, 70, 128), (1, 1, 140, 128), (1, 1, 140, 128), (70, 140))
    want = functional.scaled_dot_product_attention(*(x.double() for x in tensors))
    assert relative_error(ops.scaled_dot_product_attention(*tensors), want) < TOLERANCE[BF16]


def attention_backward_biased_learned(device):
    *tensors, pull = inputs(device, (1, 1, 70, 128), (1, 1, 140, 128), (1, 1, 140, 128), (70, 140), (1, 1, 70, 128))
    check_against(ops.scaled_dot_product_attention, plain_sdpa, tensors, [pull])


def attention_sloped(device):
    """With dropout, and in both passes."""
    slopes = torch.tensor([0.05], device=device)
    check_fa2(70, 128, 128, heads=(1, 1), batch=1, device=device, mean=1, alibi_slopes=slopes, dropout_p=0.1)


def attention_backward_sloped(device):
    attention_sloped(device)


def attention_combine(device):
    parts, levels = inputs(device, (3, 1, 9, 2, 128), (3, 1, 9, 2), dtype=torch.float32)
    out, lse = ops.flash_attn_combine(parts, levels)
    assert_rounded(out, (parts * levels.double().softmax(0)[..., None]).sum(0), torch.float32)
    assert_rounded(lse, levels.double().logsumexp(0), torch.float32)


def softmax(device):
    check_softmax(*inputs(device, (5, WIDTH)))


def rms_norm(device):
    x, weight = inputs(device, (5, WIDTH), WIDTH)
    assert_rounded(ops.rms_norm(x, weight, 1e-5), functional.rms_norm(x.double(), [WIDTH], weight.double(), 1e-5), BF16)


def layer_norm(device):
    x, *vectors = inputs(device, (5, WIDTH), WIDTH, WIDTH)
    want = functional.layer_norm(x.double(), [WIDTH], *(vector.double() for vector in vectors), 1e-5)
    assert_rounded(ops.layer_norm(x, *vectors, 1e-5), want, BF16)


def softmax_backward(device):
    x, pull = inputs(device, (5, WIDTH), (5, WIDTH))
    check_against(ops.softmax, lambda x: x.softmax(-1), [x], [pull], least=1)


def norm_backward(device):
    x, weight, pull = inputs(device, (5, WIDTH), WIDTH, (5, WIDTH))
    check_against(ops.rms_norm, lambda x, w: functional.rms_norm(x, [WIDTH], w, 1e-6), [x, weight], [pull], least=1)


def mamba_chunk_scan(device):
    check_chunk_scan(Maker(device=device, mean=1).chunk_scan(1, 140, 2, 64, 1, 128))


def mamba_chunk_scan_backward(device):
    check_chunk_scan_gradients(Maker(device=device, mean=1).chunk_scan(1, 70, 1, 64, 1, 128))


def selective_scan_backward(device):
    check_selective_scan_gradients(Maker(device=device, mean=1).selective_scan(1, 5, 264, 2))


def selective_scan(device):
    check_selective_scan(Maker(device=device, mean=1).selective_scan(1, 5, 520, 4))


def selective_state_update(device):
    check_update(Maker(device=device, mean=1).update(2, 2, 64, 1, 128, torch.float32))


def causal_conv1d(device):
    check_conv((1, 264, 70), device=device, backward=False)


def causal_conv1d_backward(device):
    check_conv((1, 136, 70), device=device)


def causal_conv1d_update(device):
    check_conv_update((2, 136, 1), device=device)


def gated_norm(device):
    check_gated_norm((5, 1024), device=device, backward=False)


def gated_norm_backward(device):
    check_gated_norm((5, 1024), device=device)


CASES = [
    batched_gemm,
    causal_conv1d,
    causal_conv1d_backward,
    causal_conv1d_update,
    gated_norm,
    gated_norm_backward,
    gemm,
    attention,
    attention_backward,
    attention_biased,
    attention_backward_biased_learned,
    attention_sloped,
    attention_backward_sloped,
    attention_combine,
    softmax,
    rms_norm,
    layer_norm,
    softmax_backward,
    norm_backward,
    mamba_chunk_scan,
    mamba_chunk_scan_backward,
    selective_scan,
    selective_scan_backward,
    selective_state_update,
]
