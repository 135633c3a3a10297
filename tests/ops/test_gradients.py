"""Backward passes, against float64 autograd."""

import pytest
import torch
from problems.gradients import (
    check_against,
    check_attention,
    check_packed,
    check_rows,
    gradients,
    plain_attention,
    randn,
)

import turnout as tn
from turnout import ops
from turnout.kernels.rows.backward import norm_backward

MASKS = [
    {},
    {"causal": True},
    {"window_size": (70, 9)},
    {"window_size": (-1, 33)},
    {"window_size": (1, 0)},
    {"window_size": (2**31 - 1, 2**31 - 1)},
    {"attention_chunk": 50},
    {"attention_chunk": 150, "window_size": (20, -1), "causal": True, "softcap": 2.0, "softmax_scale": -0.2},
]


@pytest.mark.parametrize("mask", MASKS, ids=str)
@pytest.mark.parametrize("lengths", [(150, 270), (300, 140)])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.long(but="^False")
def test_attention_under_every_mask(reference, mask, lengths, deterministic):
    check_attention(*lengths, 20, batch=2, heads=(4, 2), deterministic=deterministic, **mask)


@pytest.mark.parametrize(("d", "mask"), [(64, 0), (128, 1), (256, 2)])
@pytest.mark.long(but="-128-")
def test_attention_on_each_branch(arch, d, mask):
    check_attention(200, 150, d, **MASKS[mask])


@pytest.mark.parametrize(("d", "mask"), [(128, 1), (256, 0)])
@pytest.mark.long(but="reference|128")
def test_deterministic_attention(backend, d, mask):
    check_attention(200, 150, d, deterministic=True, **MASKS[mask])


@pytest.mark.parametrize("asked", ["no", "by the argument", "of torch"])
def test_only_a_deterministic_pass_takes_turns(reference, monkeypatch, asked):
    calls = []
    monkeypatch.setattr("turnout.ops.attention.gradients.attention_backward", lambda **given: calls.append(given))
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: asked == "of torch")
    *inputs, pull = randn(*[(1, 8, 1, 16)] * 4, dtype=torch.float16)
    gradients(lambda *x: ops.flash_attn_func(*x, deterministic=asked == "by the argument"), inputs, [pull])
    assert (calls[0]["turns"] is None) == (asked == "no")


def test_scores_far_below_zero_beside_a_ragged_last_tile_of_keys(reference):
    """Past the last key a score is 0, whose weight would overflow."""
    q, k, v, pull = randn((1, 9, 1, 16), (1, 5, 1, 16), (1, 5, 1, 16), (1, 9, 1, 16), dtype=torch.float16)
    check_against(ops.flash_attn_func, plain_attention, [q + 6, k - 6, v], [pull], least=4)


@pytest.mark.parametrize(("d", "gap", "mask"), [(96, 0, 1), (184, 3, -1)])
@pytest.mark.long(but="reference|96")
def test_packed_sequences_of_which_some_have_no_keys_or_no_queries(backend, d, gap, mask):
    check_packed([(140, 135), (0, 9), (5, 0), (20, 7), (1, 70)], d, gap, torch.float16, **MASKS[mask])


def test_the_log_sum_exp_has_a_gradient(reference):
    *inputs, pull, level = randn(*[(1, 40, 2, 16)] * 4, (1, 2, 40), dtype=torch.float16)
    check_against(lambda *x: ops.flash_attn_func(*x, return_attn_probs=True), plain_attention, inputs, [pull, level])


def test_attention_with_no_keys_and_in_fp8(reference):
    q, k, pull = randn((1, 5, 2, 16), (1, 0, 2, 16), (1, 5, 2, 16), dtype=torch.bfloat16)
    assert not gradients(ops.flash_attn_func, [q, k, k], [pull])[0].any()
    with pytest.raises(tn.Error, match="attention in FP8 has no backward pass"):
        gradients(ops.flash_attn_func, [q.to(torch.float8_e4m3fn)] * 3, [pull])


@pytest.mark.parametrize("transposed", [False, True])
def test_matmul(reference, transposed):
    a, b, pull = randn((3, 13, 40), (21, 40) if transposed else (40, 21), (3, 13, 21), dtype=torch.bfloat16)
    b = b.T if transposed else b
    assert check_against(ops.matmul, torch.matmul, [a, b], [pull])[1].stride() == b.stride()


@pytest.mark.parametrize(
    ("m", "n", "dtypes"),
    [(70, 300, (torch.float32,)), (3, 8200, (torch.bfloat16, torch.float32)), (33, 5, (torch.float16,))],
)
@pytest.mark.long(but="reference|70-300")
def test_softmax_and_the_norms(backend, m, n, dtypes):
    check_rows(m, n, *dtypes)


@pytest.mark.parametrize(
    ("capability", "m", "n"),
    [("90", 9, 768), ("90", 5, 5120), ("90", 3, 16384), ("80", 3, 16384), ("90", 2, 50_257)]
    + [pytest.param("90", 2, 400_000, marks=pytest.mark.long)],
)
def test_the_gradients_of_rows_of_each_kind(reference, capability, m, n, monkeypatch):
    monkeypatch.setenv("TURNOUT_ARCH", capability)
    check_rows(m, n, torch.float32)


@pytest.mark.parametrize(("parts", "vectors"), [(1, 2), (3, 1), (40, 2)])
def test_a_norm_s_workers_share_any_count_of_rows(backend, parts, vectors):
    """With no eps, the rows past the last have an infinite rstd, which must not reach the sums."""
    x, dout, weight = randn((70, 300), (70, 300), 300, dtype=torch.float32)
    dx, dvectors = torch.empty_like(x), torch.empty(vectors, 300)
    working = {"moments": torch.empty(2, 70), "parts": torch.full((vectors, parts, 300), torch.nan)}
    norm_backward(x, dout, dx, eps=0.0, weight=weight, dvectors=dvectors, **working)
    want_dx, want_dweight = gradients(lambda x, w: torch.nn.functional.rms_norm(x, [300], w, 0.0), [x, weight], [dout])
    torch.testing.assert_close(dx, want_dx)
    torch.testing.assert_close(dvectors, torch.stack([want_dweight, dout.sum(0)])[:vectors], atol=2e-5, rtol=1e-5)


def test_norms_with_no_weight_and_no_rows(reference):
    x, bias, pull = randn((2, 3, 16), 16, (2, 3, 16), dtype=torch.float32)
    plain = torch.nn.functional.layer_norm
    check_against(lambda x, b: ops.layer_norm(x, None, b), lambda x, b: plain(x, (16,)) + b, [x, bias], [pull], 4)
    check_against(ops.layer_norm, lambda x: plain(x, (16,)), [x], [pull], 4)
    check_against(lambda x: ops.softmax(x, 1), lambda x: x.softmax(1), [x], [pull], 4)
    assert not gradients(ops.rms_norm, [x[:0], bias], [pull[:0]])[1].any()
