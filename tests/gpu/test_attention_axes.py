import pytest
import torch
from attention_problems import Problem, bits, ints
from attention_variants import covering
from gpu.inputs import randn
from oracles import assert_attention, exact_attention, relative_error

import turnout as tn
from turnout import ops

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("number", range(max(len(covering(arch)) for arch in tn.Arch)))
def test_every_pair_of_axis_values(branch, number, size):
    choices = covering(tn.Arch[branch])
    if number >= len(choices):
        pytest.skip(f"{branch} needs only {len(choices)} variants")
    for seed, scale in size([(0, 1), (1, 1), (2, 7)], [(0, 1)]):
        runs = [Problem(choices[number], seed, "cuda", scale).check() for _ in range(size(3, 1))]
        assert all(torch.equal(bits(got), bits(want)) for run in runs for got, want in zip(run, runs[0]))


def test_automatic_splits_as_a_paged_cache_grows(size):
    keys, values, table = randn(1, 600, 1, 128), randn(1, 600, 1, 128), on_card([2, 0, 1])[None]
    caches = [randn(3, 256, 1, 128).fill_(torch.nan) for _ in "kv"]
    for step in range(size(600, 2)):
        randn(1 << 18).fill_(torch.nan)  # The allocator hands this memory to the parts.
        q, new = randn(1, 1, 4, 128), (keys[:, step, None], values[:, step, None])
        out = ops.flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=on_card([step]), page_table=table)
        assert relative_error(out, exact_attention(q, keys[:, : step + 1], values[:, : step + 1])[0]) < 4e-3


def test_more_sequences_than_a_grid_has_rows(size):
    count = size(80000, 5)
    q, k, v = (randn(count, 16, 1, 128) for _ in "qkv")
    starts = on_card(range(0, 16 * count + 1, 16))
    out, lse = ops.flash_attn_varlen_func(
        *(x.flatten(0, 1) for x in (q, k, v)), starts, starts, 16, 16, return_attn_probs=True
    )
    assert_attention(out.view_as(q), lse.view(count, 1, 16), q, k, v)


def on_card(values):
    return torch.zeros(len(values), dtype=torch.int32, device="cuda").copy_(ints(values))
