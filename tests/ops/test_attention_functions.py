"""What FlashAttention-3's callers pass and get back. Where no compiled code is at stake, the interpreter runs it."""

import inspect
import math
from unittest import mock

import numpy as np
import pytest
import torch
from oracles import assert_attention, exact_attention, relative_error, rotated
from problems.attention import FP8, bits, ints

import turnout as tn
from turnout import ops
from turnout.runtime.launcher import Prepared

OPTIONS = (
    "softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None, window_size=(-1, -1), "
    "attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False, sm_margin=0, "
    "return_attn_probs=False"
)
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {OPTIONS}",
    "flash_attn_varlen_func": "q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, "
    f"seqused_k=None, {OPTIONS}",
    "flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None, "
    "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, page_table=None, cu_seqlens_q=None, "
    "cu_seqlens_k_new=None, max_seqlen_q=None, rotary_seqlens=None, q_descale=None, k_descale=None, v_descale=None, "
    "softmax_scale=None, causal=False, window_size=(-1, -1), attention_chunk=0, softcap=0.0, rotary_interleaved=True, "
    "scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0, return_softmax_lse=False",
    "flash_attn_combine": "out_partial, lse_partial, out=None, out_dtype=None",
}


@pytest.fixture(autouse=True)
def in_numpy(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")


@pytest.fixture(params=["80", "90"])
def compiled(request, in_numpy, monkeypatch):
    monkeypatch.delenv("TURNOUT_BACKEND")
    monkeypatch.setenv("TURNOUT_ARCH", request.param)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def qkv(seq_q, seq_k, d=64, batch=1, heads=2, kv_heads=1, dtype=torch.bfloat16):
    return randn(batch, seq_q, heads, d, dtype=dtype), *(randn(batch, seq_k, kv_heads, d, dtype=dtype) for _ in "kv")


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(getattr(ops, name)).parameters.values()
    assert (
        ", ".join(p.name if p.default is p.empty else f"{p.name}={p.default}" for p in parameters) == SIGNATURES[name]
    )


@pytest.mark.parametrize(("seq_q", "seq_k"), [(1, 300), (140, 140), (290, 130)])
def test_windows_and_chunks_of_every_kind(seq_q, seq_k):
    q, k, v = qkv(seq_q, seq_k, heads=1)
    windows = [(0, 0), (0, -1), (-1, 1), (127, 0), (128, 128), (2**31 - 1, 2**31 - 1), (5, 10**12)]
    masks = [{"window_size": window} for window in windows] + [{"attention_chunk": n} for n in (1, 128, 129, 2**31 - 1)]
    masks += [{"attention_chunk": 50, "causal": True}, {"attention_chunk": 64, "window_size": (9, 70)}]
    for mask in masks:
        assert_attention(*ops.flash_attn_func(q, k, v, return_attn_probs=True, **mask), q, k, v, **mask)


def test_options_as_callers_spell_them():
    q, k, v = qkv(9, 11)
    want = ops.flash_attn_func(q, k, v, window_size=(3, 0), softcap=2.0)
    for window in ([3, 0], torch.tensor([3, 0]), np.array([3, 0]), (torch.tensor(3), np.int32(0))):
        assert torch.equal(ops.flash_attn_func(q, k, v, window_size=window, softcap=torch.tensor(2)), want)
    assert torch.equal(ops.flash_attn_func(q, k, v, causal=True, window_size=(3, 7), softcap=2), want)
    plain = ops.flash_attn_func(q, k, v)
    offs = [{"window_size": None}, {"window_size": (None, -5)}, {"softcap": None}, {"softcap": math.inf}]
    for off in [*offs, {"softcap": -1.0}]:
        assert torch.equal(ops.flash_attn_func(q, k, v, **off), plain)


@pytest.mark.long(but="^(?!80)")
def test_blocks_outside_the_mask_are_never_loaded(compiled):
    """A weight of 0 times NaN is NaN. Each mask starts and ends on a multiple of every tile's size."""
    q, k, v = qkv(128, 640, 128, heads=1)
    spoiled = [torch.cat([x[:, :384] * math.nan, x[:, 384:]], 1) for x in (k, v)]
    for mask in ({"window_size": (128, 0)}, {"attention_chunk": 384}):
        assert_attention(*ops.flash_attn_func(q, *spoiled, return_attn_probs=True, **mask), q, k, v, **mask)
    q, k, v = qkv(384, 256, 128, heads=1)  # The first 128 rows see no key, and the next only the first block.
    for first, clean in ((0, 128), (128, 256)):
        spoiled = [torch.cat([x[:, :first], x[:, first:] * math.nan], 1) for x in (k, v)]
        assert ops.flash_attn_func(q, *spoiled, causal=True)[:, :clean].isfinite().all()


def test_many_short_sequences():
    lengths = torch.randint(0, 4, (70,))
    starts = ints([0, *lengths.cumsum(0)])
    q, k, v = (x[0] for x in qkv(int(starts[-1]), int(starts[-1]), heads=1))
    out = ops.flash_attn_varlen_func(q, k, v, starts, starts, 3, 3)
    want = [exact_attention(*parts)[0] for parts in zip(*(x[None].split(lengths.tolist(), 1) for x in (q, k, v)))]
    assert relative_error(out, torch.cat(want, 1)[0]) < 4e-3


def test_padded_batches_with_only_seqused():
    q, k, v = qkv(20, 30, batch=2)
    out, lse = ops.flash_attn_varlen_func(
        q, k, v, None, None, None, None, ints([20, 5]), ints([7, 30]), causal=True, return_attn_probs=True
    )
    for b, (n, m) in enumerate([(20, 7), (5, 30)]):
        assert_attention(out[b, None, :n], lse[b, None, :, :n], q[b, None, :n], k[b, None, :m], v[b, None, :m], True)


@pytest.mark.parametrize(
    "lengths", [9, np.int64(9), torch.tensor(9, dtype=torch.int32), ints([9, 0, 9])[::2]], ids=repr
)
def test_appending_a_batch_at_one_length(lengths):
    (q, k, v), (_, new_k, new_v) = qkv(3, 16, batch=2), qkv(0, 3, batch=2)
    cos, sin = randn(12, 16), randn(12, 16)
    want_k, want_v, at = k.clone(), v.clone(), torch.arange(9, 12)
    want_k[:, 9:12], want_v[:, 9:12] = torch.stack([rotated(x, cos, sin, at, False) for x in new_k]), new_v
    options = {"cache_seqlens": lengths, "rotary_interleaved": False, "causal": True, "return_softmax_lse": True}
    out, lse, *parts = ops.flash_attn_with_kvcache(q, k, v, new_k, new_v, None, cos, sin, **options)
    assert torch.equal(k, want_k) and torch.equal(v, want_v) and [part.numel() for part in parts] == [0, 0]
    assert_attention(out, lse, torch.stack([rotated(x, cos, sin, at, False) for x in q]), k[:, :12], v[:, :12], True)


def test_appending_with_no_queries_and_past_the_room():
    (q, k, v), (_, new_k, new_v) = qkv(0, 8, batch=2), qkv(0, 3, batch=2)
    want = k.clone()
    want[0, 6:], want[1, 1:4] = new_k[0, :2], new_k[1]
    assert ops.flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=ints([6, 1])).shape == q.shape
    assert torch.equal(k, want)


def test_a_position_past_the_rotary_tables_gives_nan():
    (q, k, v), tables = qkv(1, 8), {"rotary_cos": randn(4, 8), "rotary_sin": randn(4, 8)}
    assert ops.flash_attn_with_kvcache(q, k, v, *qkv(0, 1)[1:], cache_seqlens=4, **tables).isnan().all()


@pytest.mark.parametrize("packed", [False, True])
def test_the_splits_that_a_cache_call_returns_merge_to_its_result(packed):
    q, k, v = qkv(3, 400, batch=2)
    ragged = {"cu_seqlens_q": ints([0, 3, 6])} if packed else {}
    out, lse, parts, levels = ops.flash_attn_with_kvcache(
        q.flatten(0, 1) if packed else q, k, v, num_splits=3, return_softmax_lse=True, **ragged
    )
    assert (lse.shape, parts.shape) == (((2, 6), (3, 2, 6, 64)) if packed else ((2, 2, 3), (3, 2, 2, 3, 64)))
    parts, levels = ((x[:, None] if packed else x).transpose(2, 3) for x in (parts, levels))
    merged, merged_lse = ops.flash_attn_combine(parts, levels, out_dtype=torch.bfloat16)
    assert torch.equal(merged.view_as(out), out) and torch.equal(merged_lse.mT.reshape_as(lse), lse)


@pytest.mark.parametrize(("splits", "d"), [(0, 8), (1, 5), (17, 200), (300, 64)])
def test_combine(compiled, splits, d):
    parts, levels = torch.randn(splits, 2, 1, 2, d), 30 * torch.randn(splits, 2, 2, 1).mT
    parts[1::3], levels[1::3] = math.nan, -math.inf
    want = (parts.double().nan_to_num() * levels.double().softmax(0)[..., None]).sum(0)
    given = torch.empty(2, 1, 2, d)
    for out, lse in (ops.flash_attn_combine(parts, levels), ops.flash_attn_combine(parts, levels, given)):
        torch.testing.assert_close(out, want.float(), atol=2e-5, rtol=2e-5)
        torch.testing.assert_close(lse, levels.logsumexp(0))
    assert out is given


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.long(but="^(?!80)")
def test_a_nan_spoils_its_rows_however_the_keys_are_split(compiled, splits):
    q, k, v = qkv(1, 400, 128, batch=3, heads=4)
    k[0, 5] = q[1, 0, 2] = math.nan
    options = {"cache_seqlens": 400, "num_splits": splits, "return_softmax_lse": True}
    out, lse, *_ = ops.flash_attn_with_kvcache(q, k, v, **options)
    spoiled = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 0], [0, 0, 0, 0]]).bool()
    assert torch.equal(out.isnan().all(-1)[:, 0], spoiled) and torch.equal(lse[..., 0].isnan(), spoiled)


def test_autograd_sees_results_and_caches_as_torch_s_own():
    (q, k, v), starts = qkv(4, 4), ints([0, 4])
    ops.flash_attn_varlen_func(q[0].requires_grad_(), k[0], v[0], starts, starts, 4, 4).mul_(2)
    earlier = (k * torch.ones(1, requires_grad=True)).sum()
    ops.flash_attn_with_kvcache(q, k, v, *qkv(0, 1)[1:], cache_seqlens=2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()
    with torch.inference_mode():
        assert ops.flash_attn_with_kvcache(*qkv(1, 4), *qkv(0, 1)[1:], cache_seqlens=2).isfinite().all()


def test_packed_qkv():
    together = randn(2, 20, 3, 2, 32)
    assert torch.equal(
        ops.flash_attn_qkvpacked_func(together, causal=True), ops.flash_attn_func(*together.unbind(2), causal=True)
    )
    grouped = together.flatten(2, 3)
    out, lse = ops.flash_attn_qkvpacked_func(grouped, num_heads_q=4, window_size=(4, 2), return_attn_probs=True)
    assert_attention(out, lse, *grouped.split([4, 1, 1], 2), window_size=(4, 2))
    for heads in (None, 3, 6):
        with pytest.raises(ValueError, match=rf"it is \(2, 20, 6, 32\) and num_heads_q is {heads}"):
            ops.flash_attn_qkvpacked_func(grouped, num_heads_q=heads)
    with pytest.raises(ValueError, match="num_heads_q is 4"):
        ops.flash_attn_qkvpacked_func(together, num_heads_q=4)


def test_scheduler_metadata_changes_nothing():
    (q, k, v), lengths = qkv(1, 20), ints([9])
    metadata = ops.get_scheduler_metadata(1, 1, 20, 2, 1, 64, lengths, causal=True)
    got = ops.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, scheduler_metadata=metadata)
    assert metadata.dtype is torch.int32 and torch.equal(got, ops.flash_attn_func(q, k[:, :9], v[:, :9]))


def test_fp8_with_an_odd_head_size_a_negative_scale_and_values_by_column():
    q, k, v = qkv(20, 48, 40, dtype=FP8)
    for values in (v, bits(v).transpose(1, 3).contiguous().transpose(1, 3).view(FP8)):
        out = ops.flash_attn_func(q, k, values, -0.2, v_descale=torch.full((1, 1), 3.0))
        assert out.dtype is torch.bfloat16 and relative_error(out, 3 * exact_attention(q, k, v, scale=-0.2)[0]) < 0.03


@pytest.mark.parametrize("capability", ["89", "120"])
def test_fp8_on_the_cards_that_have_it_without_wgmma(monkeypatch, capability):
    monkeypatch.delenv("TURNOUT_BACKEND")
    monkeypatch.setenv("TURNOUT_ARCH", capability)
    q, k, v = qkv(20, 150, 64, dtype=FP8)
    out = ops.flash_attn_func(q, k, v, causal=True, v_descale=torch.full((1, 1), 3.0))
    assert out.dtype is torch.bfloat16 and relative_error(out, 3 * exact_attention(q, k, v, causal=True)[0]) < 0.03


@pytest.mark.parametrize("capability", ["80", "86"])
def test_fp8_is_refused_by_name_on_cards_without_it(monkeypatch, capability):
    monkeypatch.delenv("TURNOUT_BACKEND")
    monkeypatch.setenv("TURNOUT_ARCH", capability)
    with pytest.raises(tn.Error, match=r"e4m3 \(FP8\) needs sm89, sm90 or sm120"):
        ops.flash_attn_func(*qkv(4, 4, dtype=FP8))


def test_sm_margin_leaves_multiprocessors_free(monkeypatch):
    monkeypatch.delenv("TURNOUT_BACKEND")
    (q, k, v), grids = qkv(8, 8, heads=5, kv_heads=5), []
    with mock.patch.object(Prepared, "run", autospec=True, side_effect=Prepared.run) as run:
        for margin in (0, 1, 1000):
            assert_attention(*ops.flash_attn_func(q, k, v, sm_margin=margin, return_attn_probs=True), q, k, v)
            grids.append(run.call_args.args[0].packers[0].grid[0])
    assert grids == [grids[0], grids[0] - 1, 1]


NEW = {"k": randn(2, 1, 1, 64), "v": randn(2, 1, 1, 64), "cache_seqlens": 3}
TABLES = {"rotary_cos": randn(9, 16), "rotary_sin": randn(9, 16)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": torch.tensor([1, 2])}, "cache_seqlens has dtype torch.int64, but must be int32"),
        ({"cache_seqlens": ints([1, 2, 3])}, r"cache_seqlens has shape \(3,\), but must be \(batch = 2\)"),
        ({"cache_seqlens": [1, 2]}, "cache_seqlens must be an integer"),
        ({"cache_seqlens": -1}, "cache_seqlens must not be negative"),
        ({"cache_seqlens": ints([1, 2]).to("meta")}, "one device.*cache_seqlens is on meta"),
        (NEW | {"cache_seqlens": 8}, "room for 8 tokens, but cache_seqlens is 8 and k adds 1"),
        (NEW | {"cache_seqlens": None}, "k needs cache_seqlens too"),
        (NEW | {"v": None}, "k needs v too"),
        (NEW | {"k": randn(2, 1, 2, 64)}, r"k has shape \(2, 1, 2, 64\).*kv_heads = 1"),
        (NEW | {"v": randn(2, 1, 1, 64).half()}, "v has dtype torch.float16, but must be bfloat16"),
        (TABLES, "rotary_cos needs k too"),
        (NEW | {"rotary_seqlens": ints([1, 2])}, "rotary_seqlens needs rotary_cos too"),
        ({"k_descale": torch.ones(2, 1)}, "k_descale is for float8_e4m3fn, and q is torch.bfloat16; pass None"),
        (NEW | {"cache_seqlens": ints([0, 0]), "page_table": ints([[], []])}, "the cache has no room for k"),
        (NEW | TABLES | {"rotary_sin": None}, "rotary_cos needs rotary_sin too"),
        (NEW | TABLES | {"rotary_cos": torch.ones(9, 16)}, "rotary_cos has dtype torch.float32"),
        (NEW | dict.fromkeys(TABLES, randn(9, 64)), "turns 128 elements of 64"),
        ({"page_table": ints([0, 1])}, r"page_table has shape \(2,\), but must be \(batch = 2, pages\)"),
        ({"k_cache": randn(3, 8, 1, 64), "v_cache": randn(3, 8, 1, 64)}, "q and k_cache must agree in batch"),
        ({"v_cache": randn(2, 8, 1, 128)[..., ::2]}, "a cache is never copied"),
        ({"cu_seqlens_q": ints([0, 1, 2])}, r"\(tokens, heads, head size\) for a q that has cu_seqlens"),
        ({"num_splits": 257}, "num_splits must be at most 256"),
        ({"window_size": 5}, r"window_size must be \(left, right\), not 5"),
        ({"window_size": (1.5, 0)}, "window_size must be an integer, not 1.5"),
        ({"attention_chunk": -4}, "attention_chunk must not be negative"),
        ({"softcap": math.nan}, "softcap must be a number"),
        ({"softcap": 1e-42}, "softcap must be a number from 1e-20 up"),
        ({"causal": 0.125}, "causal must be True or False, not 0.125. FlashAttention-3 has no dropout_p"),
        ({"qv": randn(2, 1, 2, 32)}, r"qv has shape \(2, 1, 2, 32\), but must be .* dv = 64\)"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_bad_arguments_are_named_and_change_no_cache(changes, message):
    arguments = dict(zip(("q", "k_cache", "v_cache"), qkv(1, 8, batch=2))) | changes
    before = arguments["k_cache"].clone()
    with pytest.raises(tn.Error, match=f"flash_attn_with_kvcache: .*{message}"):
        ops.flash_attn_with_kvcache(**arguments)
    assert torch.equal(arguments["k_cache"], before)


def test_bad_descales_and_starts():
    q, k, v = qkv(4, 4, dtype=FP8)
    with pytest.raises(ValueError, match=r"q_descale has shape \(1, 2\), but must be \(batch = 1, kv_heads = 1\)"):
        ops.flash_attn_func(q, k, v, q_descale=torch.ones(1, 2))
    with pytest.raises(ValueError, match=r"cu_seqlens_k has shape \(3,\), but must be \(batch \+ 1 = 2\)"):
        ops.flash_attn_varlen_func(q[0], k[0], v[0], ints([0, 4]), ints([0, 2, 4]), 4, 4)
