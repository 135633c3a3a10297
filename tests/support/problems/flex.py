"""Attention with a score function and a mask in plain torch, and checks of ours against it, on any device."""

import math
from typing import Annotated

import torch
from oracles import relative_error
from problems.gradients import gradients, randn
from torch.nn.attention.flex_attention import create_block_mask

import turnout as tn
from turnout import ops
from turnout.ops.flex.kernels import Kernels


def on_every_score(function, shape, device, *scores):
    """A function of scalars, mapped over (batch, heads, queries, keys) by torch itself."""
    for axis in reversed(range(4)):
        function = torch.vmap(function, (*[0] * len(scores), *(0 if n == axis else None for n in range(4))))
    return function(*scores, *(torch.arange(size, device=device) for size in shape))


def plain_flex(q, k, v, score_mod=None, mask_mod=None, scale=None):
    """The output and the log-sum-exp. As in torch's own eager version, scores are f32 at least."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * (scale or q.shape[-1] ** -0.5)
    if score_mod:
        scores = on_every_score(score_mod, scores.shape, q.device, scores).to(scores.dtype)
    if mask_mod:
        scores = scores.masked_fill(~on_every_score(mask_mod, scores.shape, q.device), -math.inf)
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_blind, 0)
    weights = scores.softmax(-1).masked_fill(is_blind, 0)
    return weights.to(q.dtype) @ v, scores.logsumexp(-1).masked_fill(is_blind[..., 0], -math.inf)


def check_both_passes(ours, plain, inputs):
    """Each takes the inputs, and gives the output and the log-sum-exp. The loss reads both."""

    def finite(function):
        def results(*leaves):
            out, lse = function(*leaves)
            return out, lse.nan_to_num(math.nan, neginf=0)

        return results

    with torch.no_grad():
        (out, lse), (torchs, _) = ours(*inputs), plain(*inputs)
        exact, exact_lse = plain(*(x.double() for x in inputs))
    assert (out.shape, out.dtype) == (exact.shape, inputs[0].dtype)
    assert relative_error(out, exact) <= 2 * relative_error(torchs, exact)
    torch.testing.assert_close(lse, exact_lse.float(), rtol=1e-3, atol=5e-3)
    pulls = randn(out.shape, lse.shape, dtype=out.dtype, device=out.device, seed=1)
    ways = (ours, None), (plain, None), (plain, torch.float64)
    got, torchs, exact = (gradients(finite(function), inputs, pulls, dtype) for function, dtype in ways)
    for n, (x, mine, theirs, wanted) in enumerate(zip(inputs, got, torchs, exact)):
        assert (mine.shape, mine.dtype) == (x.shape, x.dtype)
        # A learned tensor may be one number, whose error in torch is small by luck. It may have one rounding of q's.
        least = torch.finfo(inputs[0].dtype).eps if n > 2 else 0
        assert relative_error(mine, wanted) <= max(2 * relative_error(theirs, wanted), least), f"input {n}"


def check_flex(
    make_score_mod=None,
    learned=(),
    mask_mod=None,
    *,
    lengths=(70, 90),
    d=16,
    heads=(2, 1),
    batch=1,
    device="cpu",
    **more,
):
    """`make_score_mod` takes tensors of the `learned` shapes. `more` may have a `block_mask`, or its `BLOCK_SIZE`."""
    (seq_q, seq_k), dtype = lengths, more.pop("dtype", torch.bfloat16)
    k_shape = batch, heads[1], seq_k, d
    inputs = randn((batch, heads[0], seq_q, d), k_shape, k_shape, dtype=dtype, device=device)
    inputs += randn(*learned, dtype=torch.float32, device=device, seed=2)
    block_mask = more.pop("block_mask", None)
    if mask_mod and block_mask is None:
        block_mask = create_block_mask(mask_mod, batch, heads[0], seq_q, seq_k, device=device, **more)

    def ours(q, k, v, *tensors):
        score_mod = make_score_mod and make_score_mod(*tensors)
        return ops.flex_attention(q, k, v, score_mod, block_mask, enable_gqa=True, return_lse=True)

    def plain(q, k, v, *tensors):
        return plain_flex(q, k, v, make_score_mod and make_score_mod(*tensors), mask_mod)

    return check_both_passes(ours, plain, inputs)


def plain_by_tokens(q, k, v, *functions):
    """`plain_flex`, in the layout of `custom_attention`."""
    out, lse = plain_flex(*(x.transpose(1, 2) for x in (q, k, v)), *functions)
    return out.transpose(1, 2), lse


def by_distance(score, batch, head, query, key, *, table: Annotated[tn.In, tn.f32, "heads", 32]):
    return score + tn.load(table[head, (query - key) % 32])


def in_a_band(batch, head, query, key):
    return (key <= query) & (query - key < 300)


# What `check_custom` runs, for the card kit's bundle.
_KERNELS = Kernels({"score": by_distance, "visible": in_a_band})
FORWARD, BACKWARD = _KERNELS.forward, _KERNELS.backward(("table",))


def check_custom(length, device):
    """A learned bias under a block mask."""
    inputs = randn(*[(1, length, 2, 128)] * 3, dtype=torch.bfloat16, device=device)
    inputs += randn((2, 32), dtype=torch.float32, device=device)
    attend = ops.custom_attention(score=by_distance, visible=in_a_band)
    mask = create_block_mask(in_a_band, None, None, length, length, device=device)

    def plain(q, k, v, table):
        return plain_by_tokens(q, k, v, lambda s, b, h, q, k: s + table[h, (q - k) % 32], in_a_band)

    check_both_passes(
        lambda q, k, v, table: attend(q, k, v, table=table, block_mask=mask, return_lse=True), plain, inputs
    )
