"""`ops.flash_attn_func` and the attention kernel, against float64, on each branch."""

import math

import pytest
import torch
from attention_variants import plan
from oracles import assert_attention

import turnout as tn
from turnout import ops
from turnout.kernels.attention import attention


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def in_numpy(monkeypatch):
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")


def problem(seq_q, seq_k, d=128, batch=1, heads=1, kv_heads=1, dtype=torch.bfloat16):
    shapes = [(batch, seq_q, heads, d), (batch, seq_k, kv_heads, d), (batch, seq_k, kv_heads, d)]
    return [torch.randn(shape).to(dtype) for shape in shapes]


def check(q, k, v, causal=False, scale=None):
    out, lse = ops.flash_attn_func(q, k, v, scale, causal, return_attn_probs=True)
    assert_attention(out, lse, q, k, v, causal, scale)
    return out, lse


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("bucket", [64, 96, 128, 192, 256])
@pytest.mark.long(but="^90")
def test_each_bucket_at_ragged_sizes(arch, bucket, causal):
    rows, keys = plan(arch, head_dim=bucket).tile
    dtype = torch.float16 if bucket in (96, 192) else torch.bfloat16
    q, k, v = problem(rows + 9, 2 * keys + 21, bucket if causal else bucket - 24, dtype=dtype)
    check(3 * q, k, v, causal)


@pytest.mark.parametrize("causal", [False, True])
def test_every_count_of_trips_around_the_ring_s_depth(arch, causal):
    keys = plan(arch).tile[1]
    for seq_k in (0, 1, keys, 2 * keys, 3 * keys, 3 * keys + 1):
        q, k, v = problem(20, seq_k)
        out, lse = torch.full_like(q, math.nan), torch.full((1, 1, 20), math.nan)
        attention(q, k, v, out, lse, 0.1, mask="causal" if causal else "none")
        assert_attention(out, lse, q, k, v, causal, 0.1)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.long(but="^(?!80)")
def test_several_tiles_for_each_block_with_grouped_heads(arch, causal):
    check(*problem(130, 150, 64, batch=2, heads=3 if causal else 4, kv_heads=1 if causal else 2), causal)


def test_nothing_beside_a_view_is_read(arch):
    frames = [torch.full((1, 150, 2, 64), math.nan, dtype=torch.bfloat16) for _ in range(3)]
    views = [frame[:, 3:140, 1:, 8:48] for frame in frames]
    for view, values in zip(views, problem(137, 137, 40)):
        view.copy_(values)
    check(*views)


def test_a_maximum_that_keeps_growing(arch):
    q, k, v = problem(16, 500, 72, dtype=torch.float16)
    q[..., 0], k[0, :, 0, 0] = 8, torch.linspace(40, 0, 500)  # Keys are walked last first.
    check(q, k, v)


@pytest.mark.parametrize("size", [1e4, 1e9, 1e18])
def test_scores_up_to_the_limit_of_f32(arch, size):
    q, k, v = problem(16, 300, 64)
    out, lse = ops.flash_attn_func(q * size, k * size, v, return_attn_probs=True)
    scores = (q * size).double()[0, :, 0] @ (k * size).double()[0, :, 0].T / 8
    torch.testing.assert_close(out[0, :, 0], v[0, scores.argmax(-1), 0])
    torch.testing.assert_close(lse[0, 0].double(), scores.amax(-1), rtol=1e-5, atol=0)


def test_equal_huge_scores_share_the_weight_in_f16(arch):
    _, _, v = problem(4, 300, 72, dtype=torch.float16)
    for size in (256, 4096, -32768):
        q, k = torch.full((1, 4, 1, 72), abs(size)).half(), torch.full_like(v, size)
        torch.testing.assert_close(ops.flash_attn_func(q, k, v)[0, 0], v[0].float().mean(0).half(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("scale", [0.0, -0.3, 1e-30, 4.0])
def test_a_scale_of_any_sign(backend, scale):
    check(*problem(40, 30, 64), causal=True, scale=scale)


def test_every_head_size(in_numpy):
    for d in [1, 13, *range(8, 257, 8)]:
        assert check(*problem(60, 11, d, heads=2))[0].is_contiguous()


@pytest.mark.parametrize("shape", [(0, 4, 4, 2), (2, 0, 4, 2), (2, 4, 0, 2), (2, 4, 4, 0)])
def test_empty_problems(shape):
    batch, seq_q, seq_k, heads = shape
    out, lse = ops.flash_attn_func(*problem(seq_q, seq_k, 64, batch, heads, heads), return_attn_probs=True)
    assert (out.shape, lse.shape) == ((batch, seq_q, heads, 64), (batch, heads, seq_q))
    assert (out == 0).all() and (lse == -math.inf).all()


def test_strided_views(backend):
    q, k, v = torch.randn(2, 3, 2, 20, 64).bfloat16().permute(1, 0, 3, 2, 4)
    check(q, k, v)
    check(q, k[:1].expand_as(k), v[:, :1].expand_as(v))
    check(torch.randn(2, 20, 2, 65).bfloat16()[..., 1:], k, torch.randn(2, 20, 2, 128).bfloat16()[..., ::2])


def test_options_that_mean_what_is_built(in_numpy):
    q, k, v = problem(9, 11, 8)
    causal = ops.flash_attn_func(q, k, v, causal=True)
    for window in ([-1, 0], torch.tensor([-1, 0])):
        assert torch.equal(ops.flash_attn_func(q, k, v, window_size=window), causal)
    others = {"window_size": (-1, 5), "num_splits": 0, "pack_gqa": False, "deterministic": True}
    assert torch.equal(ops.flash_attn_func(q, k, v, torch.tensor(8**-0.5), True, **others), causal)


def test_qv_beside_wide_queries_raises():
    q = torch.ones(1, 4, 2, 128, dtype=torch.bfloat16)
    with pytest.raises(NotImplementedError, match=r"qv needs .* a head size of at most 64 for q") as caught:
        ops.flash_attn_func(q, q, q, qv=q)
    assert isinstance(caught.value, tn.Error)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(4, 2, 64)] * 3, r"\(batch, sequence, heads, head size\), but q is \(4, 2, 64\)"),
        ([(1, 4, 3, 64), (1, 4, 2, 64), (1, 4, 2, 64)], "q's heads must be a multiple"),
        ([(1, 4, 2, 64), (1, 4, 2, 64), (1, 5, 2, 64)], "k and v must agree"),
        ([(1, 4, 2, 32), (1, 4, 2, 64), (1, 4, 2, 64)], "q and k must agree"),
        ([(1, 4, 2, 64), (1, 4, 2, 64), (1, 4, 2, 520)], "the head size of v must be from 1 to 512"),
        ([(1, 4, 2, 520)] * 3, r"head_dim\) must be from 1 to 512, but q is \(1, 4, 2, 520\)"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(tn.Error, match=message):
        ops.flash_attn_func(*(torch.ones(shape).half() for shape in shapes))


def test_a_bad_scale(in_numpy):
    q, k, v = problem(4, 4)
    with pytest.raises(ValueError, match=r"softmax_scale must be finite, .* not nan"):
        ops.flash_attn_func(q, k, v, math.nan)
    with pytest.raises(ValueError, match="scale must be finite and not negative"):
        attention(q, k, v, torch.empty_like(q), torch.empty(1, 1, 4), -1.0)
