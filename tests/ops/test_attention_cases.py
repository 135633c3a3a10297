"""Inputs that broke other implementations of attention, shrunk where the simulator needs it."""

import math

import pytest
import torch
from oracles import assert_attention, exact_attention, relative_error
from problems.attention import FP8, bits, ints

from turnout import ops


@pytest.fixture(autouse=True)
def new_memory_holds_nan():
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(False)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def is_empty(out, lse):
    return bool((out == 0).all() and (lse == -math.inf).all())


@pytest.mark.parametrize(("queries", "keys"), [(5, 2), (300, 40)])
def test_rows_that_see_no_key(backend, queries, keys):
    q, k, v = (randn(1, n, 2, 64, dtype=torch.float16) for n in (queries, keys, keys))
    out, lse = ops.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert is_empty(out[:, : queries - keys], lse[..., : queries - keys])
    assert_attention(out, lse, q, k, v, causal=True)


def test_merging_empty_parts(backend):
    parts, levels = torch.zeros(2, 1, 1, 1, 64, dtype=torch.float16), torch.full((2, 1, 1, 1), -math.inf)
    out, lse = ops.flash_attn_combine(parts, levels)
    assert out.dtype is torch.float16 and is_empty(out, lse)


@pytest.mark.long(but="reference")
def test_more_splits_than_keys(backend):
    q, k, v = randn(3, 1, 4, 128), randn(3, 700, 1, 128), randn(3, 700, 1, 128)
    options = {"cache_seqlens": ints([0, 1, 700]), "return_softmax_lse": True}
    out, lse, *_ = ops.flash_attn_with_kvcache(q, k, v, num_splits=8, **options)
    assert is_empty(out[0], lse[0])
    for b, n in ((1, 1), (2, 700)):
        assert_attention(out[b, None], lse[b, None], q[b, None], k[b, None, :n], v[b, None, :n])


@pytest.mark.parametrize("mirrored", [False, True], ids=["no-queries", "no-keys"])
@pytest.mark.long(but="reference")
def test_a_sequence_with_only_one_side(backend, mirrored):
    cu_q, cu_k = [[0, 0, 38, 64, 64], [0, 79, 134, 160, 256]][:: -1 if mirrored else 1]
    q, k, v = randn(cu_q[-1], 4, 256), randn(cu_k[-1], 1, 256), randn(cu_k[-1], 1, 256)
    out, lse = ops.flash_attn_varlen_func(
        q, k, v, ints(cu_q), ints(cu_k), 96, 96, pack_gqa=True, return_attn_probs=True
    )
    for b in range(4):
        rows, keys = slice(*cu_q[b : b + 2]), slice(*cu_k[b : b + 2])
        assert_attention(out[None, rows], lse[None, :, rows], q[None, rows], k[None, keys], v[None, keys])


@pytest.mark.parametrize("causal", [False, True])
def test_no_keys_at_all(causal):
    q, k, options = randn(2, 4, 2, 64), randn(2, 0, 2, 64), {"causal": causal, "return_attn_probs": True}
    assert is_empty(*ops.flash_attn_func(q, k, k, **options))
    packed = q.flatten(0, 1), k.flatten(0, 1), k.flatten(0, 1), ints([0, 4, 8]), ints([0, 0, 0]), 4, 0
    assert is_empty(*ops.flash_attn_varlen_func(*packed, **options))
    no_pages = {"page_table": torch.empty(2, 0, dtype=torch.int32), "causal": causal, "return_softmax_lse": True}
    assert is_empty(*ops.flash_attn_with_kvcache(q, q, q, **no_pages)[:2])


@pytest.mark.parametrize("page", [0, 16, 128])
@pytest.mark.long(but="reference|-0$")
def test_nan_in_unused_slots(backend, page):
    q, lengths = randn(4, 1, 8, 64), ints([32, 64, 96, 48] if not page else [33, 64, 95, 47])
    k, v, unused = randn(4, 128, 8, 64), randn(4, 128, 8, 64), torch.arange(128) >= lengths[:, None]
    table = ints(range(512 // page)).view(4, -1) if page else None
    results = []
    for junk in (0, math.nan):
        k[unused] = v[unused] = junk
        caches = (x.view(-1, page or 128, 8, 64) for x in (k, v))
        results.append(ops.flash_attn_with_kvcache(q, *caches, cache_seqlens=lengths, page_table=table))
    assert results[0].isfinite().all() and torch.equal(*map(bits, results))


@pytest.mark.long(but="reference")
def test_automatic_splits_as_a_paged_cache_grows(backend):
    """The steps on each side of a tile's and a page's edge. The GPU tests take all 600."""
    keys, values, table = randn(1, 600, 1, 128), randn(1, 600, 1, 128), ints([2, 0, 1])[None]
    caches, done = [torch.empty(3, 256, 1, 128, dtype=torch.bfloat16) for _ in "kv"], 0
    for step in (0, 127, 128, 255, 256, 599):
        for cache, tokens in zip(caches, (keys, values)):
            at = torch.arange(done, step)
            cache[table[0, at // 256], at % 256] = tokens[0, at]
        q, new, done = randn(1, 1, 4, 128), (keys[:, step, None], values[:, step, None]), step + 1
        options = {"cache_seqlens": step, "page_table": table, "return_softmax_lse": True}
        out, lse, parts, _ = ops.flash_attn_with_kvcache(q, *caches, *new, num_splits=0, **options)
        assert len(parts) > 1
        assert_attention(out, lse, q, keys[:, :done], values[:, :done])


def test_fp8_at_the_edge_of_a_tile():
    q, k, v = randn(1, 1, 6, 128, dtype=FP8), randn(2, 128, 1, 128, dtype=FP8), randn(2, 128, 1, 128, dtype=FP8)
    bits(k)[1, 0, 0] = bits(q)[0, 0, 0]  # Key 128 is alone in its tile, and far above the others for one head.
    for count in range(127, 131):
        out = ops.flash_attn_with_kvcache(q, k, v, cache_seqlens=count, page_table=ints([0, 1])[None], num_splits=1)
        want, _ = exact_attention(q, *(x.view(1, 256, 1, 128)[:, :count] for x in (k, v)))
        assert torch.cosine_similarity(out.double(), want, dim=-1).min() > 0.999
        assert relative_error(out, want) < 0.03


def test_a_tensor_as_max_seqlen(monkeypatch):
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")
    packed = (*(randn(30, 2, 64) for _ in "qkv"), ints([0, 9, 30]), ints([0, 21, 30]))
    want = ops.flash_attn_varlen_func(*packed, 21, 21, num_splits=0)
    # One that has no value shows that it is never read, so it neither waits for the card nor selects a variant.
    for longest in (torch.tensor(21), torch.empty((), dtype=torch.int32, device="meta"), None):
        assert torch.equal(ops.flash_attn_varlen_func(*packed, longest, longest, num_splits=0), want)


@pytest.mark.parametrize(("pages", "page"), [(65537, 16), (8193, 128)])
def test_high_page_numbers(backend, pages, page):
    torch.use_deterministic_algorithms(False)  # Of these 4 GB, only the last two pages are ever touched.
    pool = torch.empty(pages, 2, page, 8, 128, dtype=torch.bfloat16)[..., :64]
    pool[-2:] = randn(2, 2, page, 8, 64)
    q, table = randn(1, 1, 8, 64), ints([pages - 2, pages - 1])[None]
    options = {"cache_seqlens": 2 * page, "page_table": table, "num_splits": 1, "return_softmax_lse": True}
    out, lse, *_ = ops.flash_attn_with_kvcache(q, *pool.unbind(1), **options)
    assert_attention(out, lse, q, *(x.flatten(0, 1)[None] for x in pool[-2:].unbind(1)))


@pytest.mark.parametrize("d", [64, 96, 128, 192, 256])
@pytest.mark.long(but="^64")
def test_fp8_values_with_a_mean_are_summed_in_f32(d):
    """In the tensor cores' own 13 bits, these would fall 5% short."""
    q, k, v = randn(1, 16, 1, d, dtype=FP8), randn(1, 4096, 1, d, dtype=FP8), (torch.randn(1, 4096, 1, d) + 1).to(FP8)
    assert relative_error(ops.flash_attn_func(q, k, v), exact_attention(q, k, v)[0]) < 0.004
