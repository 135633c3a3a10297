import math

import pytest
import torch
from on_card.inputs import attention_inputs, randn, spread
from oracles import assert_attention

from turnout import ops

pytestmark = pytest.mark.gpu
buckets = pytest.mark.parametrize("d", [64, 96, 128, 192, 256], ids="d{}".format)
masks = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])

# Batch, queries, keys, heads, and heads of k and v. Under a causal mask, queries beyond the keys' count see nothing.
RAGGED = [(1, 1, 1, 1, 1), (1, 128, 128, 2, 2), (2, 200, 256, 2, 1), (2, 333, 777, 6, 2), (2, 500, 130, 3, 1)]


def attend(q, k, v, causal):
    return ops.flash_attn_func(q, k, v, causal=causal, pack_gqa=False, return_attn_probs=True)


def check(q, k, v, causal):
    assert_attention(*attend(q, k, v, causal), q, k, v, causal)


@buckets
@masks
def test_every_variant(dtype, d, causal, size):
    """At ragged sizes, then with many tiles to a block, again and again. One test, so that its PTX compiles once."""
    for shape in size(RAGGED, [(1, 1, 1, 1, 1)]):
        check(*attention_inputs(*shape, d, dtype=dtype), causal)
    inputs = attention_inputs(*size((3, 1500, 1400, 20, 4), (1, 40, 33, 3, 1)), d, dtype=dtype)
    first, *later = [attend(*inputs, causal) for _ in range(size(10, 3))]
    assert_attention(*first, *inputs, causal)
    assert all(torch.equal(got, want) for result in later for got, want in zip(result, first))


@pytest.mark.parametrize("d", [8, 36, 72, 104, 136, 200])
def test_head_sizes_below_their_bucket(d, size):
    check(*attention_inputs(*size((2, 333, 777, 4, 2), (1, 20, 40, 1, 1)), d), True)


@masks
def test_a_long_sequence_whose_maximum_keeps_growing(dtype, causal, size):
    q, k, v = attention_inputs(1, *size((8200, 8200), (8, 400)), 1, 1, 128, dtype=dtype)
    for eighth in range(1, 8):  # Keys are visited last to first, and the running maximum lags unless it jumps.
        k[:, : eighth * k.shape[1] // 8] *= 1.25
    check(q, k, v, causal)


def test_more_heads_than_a_grid_has_rows(size):
    heads = size(71280, 5)
    check(*attention_inputs(1, 3, 3, heads, heads, 64), False)


@pytest.mark.quick
def test_views_are_read_only_within_their_edges():
    q = randn(2, 2, 50, 40).transpose(1, 2)
    cache = randn(2, 160, 2, 1, 64).fill_(math.nan)
    check(q, cache[:, :70, 0, :, :40].normal_(), cache[:, :70, 1, :, :40].normal_(), True)


def test_keys_shared_across_a_batch_by_a_stride_of_zero():
    q, k, v = attention_inputs(2, 50, 70, 1, 1, 64)
    check(q, k[:1].expand_as(k), v[:1].expand_as(v), True)


@pytest.mark.large
def test_offsets_past_32_bits():
    q, k, v = attention_inputs(2, 50, 140, 1, 1, 64)
    assert_attention(*attend(spread(q, 0), spread(k, 1), v, True), q, k, v, True)
