"""Two operators of a user's, and small models that between them call every operator that Turnout registers."""

from functools import partial
from typing import Annotated

import torch
from problems.gradients import randn

import turnout as tn
from turnout import ops
from turnout.ops.transformers.spans import over_spans

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)
Matrix, Result = Annotated[tn.In, DTYPE, "m", "n"], Annotated[tn.Out, DTYPE, "m", "n"]


@tn.kernel
def power(x: Matrix, offset: Matrix, y: Result, gain: tn.f32 = 2.0, *, cube: bool):
    for i, j in tn.tiles(*x.tiled(8, 64).shape):
        tile, added = (tn.load(each.tiled(8, 64)[i, j]) for each in (x, offset))
        tn.store(y.tiled(8, 64)[i, j], (tile ** (2 + cube) * gain + added).to(y.dtype))


@tn.kernel
def power_backward(x: Matrix, dy: Matrix, dx: Result, gain: tn.f32, *, cube: bool):
    for i, j in tn.tiles(*x.tiled(8, 64).shape):
        tile, pull = (tn.load(each.tiled(8, 64)[i, j]) for each in (x, dy))
        tn.store(dx.tiled(8, 64)[i, j], (tile ** (1 + cube) * (2 + cube) * gain * pull).to(dx.dtype))


@tn.kernel
def tally(
    x: Annotated[tn.InOut, tn.f32, 8, "n"],
    total: Annotated[tn.InOut, tn.f32, "n"],
    turned: Annotated[tn.Out, tn.Switch("to", tn.f16, tn.f32), "n", 8, tn.Strides(unit=0)],
    first: Annotated[tn.Out, tn.f32, "some"],
):
    for _ in tn.tiles(1):
        tile = tn.load(x.tiled(8, 64)[0, 0])
        tn.store(total.tiled(64)[0], tile.sum(axis=0)[0], add=True)
        tn.store(turned.tiled(64, 8)[0, 0], tile.T.to(turned.dtype))
        tn.store(first.tiled(64)[0], tn.load(x[0].tiled(64)[0]))


POWER, TALLY = ops.custom_op(power, backward=power_backward), ops.custom_op(tally, name="tests::tally")


def small(*shape, dtype=torch.float16):
    return (torch.arange(torch.Size(shape).numel()) % 5 - 2).view(shape).to(dtype)


def trainable(x, w):
    """Of (batch, time, 32) and (32, 32). It uses every function that has a backward pass."""
    hidden, summed = ops.layer_norm(x, w[0], w[1], residual=x.float(), prenorm=True)
    q = ops.matmul(ops.rms_norm(hidden, w[2]), w).unflatten(2, (2, 16))
    dense = ops.flash_attn_func(q, q, q, window_size=(3, 0), softcap=5.0)
    starts = torch.arange(x.shape[0] + 1, dtype=torch.int32) * x.shape[1]
    packed = ops.flash_attn_varlen_func(*[dense.flatten(0, 1)] * 3, starts, starts, None, None).view(q.shape)
    mixed = ops.scaled_dot_product_attention(*[packed.transpose(1, 2)] * 3, is_causal=True).transpose(1, 2)
    return POWER(ops.softmax(mixed.reshape(-1, 32)), torch.ones_like(x).flatten(0, 1)).view(x.shape) + summed


def serving(x, w):
    """The functions that have none."""
    q, cache, state = x.unflatten(2, (2, 16)), x.new_zeros((2, len(x), 40, 2, 16)), x.new_ones((len(x), 32, 8))
    out, lse, *parts = ops.flash_attn_with_kvcache(
        q, *cache, q, q, cache_seqlens=3, num_splits=2, return_softmax_lse=True
    )
    merged = ops.flash_attn_combine(*(part.transpose(2, 3) for part in parts))
    into = ops.flash_attn_combine(*(part.transpose(2, 3) for part in parts), out=torch.empty_like(q))
    masked = ops.scaled_dot_product_attention(x, x, x, x[0, :, :1] > 0)
    scanned = ops.mamba_chunk_scan_combined(q, q[..., 0], -w[0, :2].abs(), q, q, 64, return_final_states=True)
    u, rows = x.mT[:, :2], w[:2]  # The interpreter takes long over each channel.
    walked = ops.selective_scan_fn(u, u.abs(), -rows[:, :8].abs(), rows[:, :8], rows[:, 8:16], return_last_state=True)
    stepped = ops.selective_state_update(state, x[:, 0], x[:, 1], -w[:, :8].abs(), x[:, 0, :8], x[:, 1, :8])
    window = x.new_ones((len(x), 32, 3))
    convolved = ops.causal_conv1d_update(x[:, 0], window, w[:, :4])
    return convolved, window, out, lse, cache, *merged, *into, masked, *scanned, *walked, stepped, state


def mamba_layer(x, w):
    """Of the same inputs: the parts of a Mamba-2 layer around its scan, and then a whole layer of two heads."""
    mixed = ops.causal_conv1d_fn(ops.rmsnorm_fn(x, w[0], None, x, group_size=16).mT, w[:, :4], w[1]).mT
    zxbcdt, A = torch.cat([x, mixed[..., :18]], 2), -w[3, :2].abs()
    layer = partial(ops.mamba_split_conv1d_scan_combined, chunk_size=64, headdim=8, rmsnorm_weight=w[2, :16])
    return layer(zxbcdt, w[:, 4:8], None, w[4, :2], A, w[5, :2])


def scans(x, w):
    """Of the same inputs: both of Mamba's scans. The interpreter takes long over each channel of the second."""
    q, u, rows = x.unflatten(2, (2, 16)), x.mT[:, :2], w[:2]
    scanned = ops.mamba_chunk_scan_combined(q, q[..., 0].abs(), -w[0, :2].abs(), q, q, 64)
    return scanned.sum() + ops.selective_scan_fn(u, u.abs(), -rows[:, :2].abs(), rows[:, 2:4], rows[:, 4:6]).sum()


def padded_attention(x):
    """What a compiled transformers model calls under a mask. Here it hides the first key."""
    q = x.unflatten(2, (2, 16))
    spans = torch.tensor([1, x.shape[1]]).repeat(*x.shape[:2], 1)
    return over_spans.op(q, q, q, spans, None, None, 0.0, False, 0.0, None)[0]


def hooked_attention(x, w):
    """With a score function that learns."""
    q = x.unflatten(2, (2, 16)).transpose(1, 2)
    return ops.flex_attention(q, q, q, lambda score, batch, head, query, key: score * 2 + w[head, key])


def problem(batch, time):
    return [x / 4 for x in randn((batch, time, 32), (32, 32), dtype=torch.float16)]
