"""FlashAttention-2's meanings in plain torch, and checks of `turnout.ops.fa2` against them, on any device."""

import math
from functools import partial

import torch
from oracles import relative_error, visible
from problems.gradients import check_against, randn

from turnout.ops import fa2


def plain_weights(q, k, causal=False, softmax_scale=None, softcap=0.0, alibi_slopes=None, window_size=(-1, -1)):
    """The softmax, as (batch, heads, seq_q, seq_k), in q's dtype."""
    (seq_q, heads, d), seq_k = q.shape[1:], k.shape[1]
    k = k.repeat_interleave(heads // k.shape[2], dim=2)
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (d**-0.5 if softmax_scale is None else softmax_scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        queries, keys = torch.arange(seq_q, device=q.device), torch.arange(seq_k, device=q.device)
        distances = (queries[:, None] + seq_k - seq_q - keys).abs()
        scores = scores - (alibi_slopes.double()[..., None, None] * distances).to(q.dtype)
    seen = visible(seq_q, seq_k, causal, window_size=window_size, device=q.device)
    return scores.masked_fill(~seen, -math.inf).softmax(-1).nan_to_num()


def plain_attention(q, k, v, kept=None, dropout_p=0.0, deterministic=False, **options):
    weights = plain_weights(q, k, **options)
    if dropout_p:
        weights = weights * kept / (1 - dropout_p)
    return torch.einsum("bhij,bjhd->bihd", weights, v.repeat_interleave(q.shape[2] // v.shape[2], dim=2))


def plain_sdpa(query, key, value, attn_mask):
    return (query @ key.mT * query.shape[-1] ** -0.5 + attn_mask).softmax(-1).nan_to_num() @ value


def seeded(function, seed=3):
    """Every call draws the same mask."""

    def call(*arguments, **keywords):
        torch.manual_seed(seed)
        return function(*arguments, **keywords)

    return call


def check_both_passes(ours, plain, inputs, out_shape):
    """The output and the gradients may each have twice the error of torch in the same dtype."""
    (pull,) = randn(out_shape, dtype=inputs[0].dtype, device=inputs[0].device, seed=1)
    want = plain(*(x.double() for x in inputs))
    assert relative_error(ours(*inputs), want) <= 2 * relative_error(plain(*inputs), want)
    check_against(ours, plain, inputs, [pull])


def kept_by(ours, q, k, v):
    """Where the values are the rows of an identity matrix, the output is the weights."""
    seq_k, width = v.shape[1], v.shape[3]
    identity = torch.eye(seq_k, seq_k + -seq_k % width, dtype=v.dtype, device=v.device)
    pieces = [ours(q, k, piece[:, None].expand(v.shape).contiguous()) for piece in identity.split(width, dim=1)]
    return torch.cat(pieces, dim=-1)[..., :seq_k].transpose(1, 2) > 0


def check_fa2(
    seq_q, seq_k, d=64, dv=None, heads=(2, 1), batch=2, device="cpu", mean=0, dtype=torch.bfloat16, **options
):
    k_shape = batch, seq_k, heads[1]
    inputs = randn(
        (batch, seq_q, heads[0], d), (*k_shape, d), (*k_shape, dv or d), dtype=dtype, device=device, mean=mean
    )
    ours = seeded(partial(fa2.flash_attn_func, **options))
    kept = kept_by(ours, *inputs) if options.get("dropout_p") else None
    check_both_passes(ours, partial(plain_attention, kept=kept, **options), inputs, (batch, seq_q, heads[0], dv or d))
