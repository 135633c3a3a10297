import pytest
import torch
from attention_variants import covering, name_of, sample
from on_card.inputs import BRANCHES, DEVICE, ints, randn
from oracles import assert_attention, exact_attention, relative_error
from problems.attention import Problem, bits

from turnout import ops
from turnout.dsl.arch import Branch

pytestmark = pytest.mark.gpu


def covering_cases():
    for name in BRANCHES:
        for choice in covering(Branch[name]):
            marks = [pytest.mark.quick] if choice is sample(Branch[name]) else []
            yield pytest.param(name, choice, id=f"{name}-{name_of(choice)}", marks=marks)


@pytest.mark.parametrize(("branch", "choice"), list(covering_cases()), indirect=["branch"])
def test_every_pair_of_axis_values(choice, size):
    """A torch function is run in full twice, the second time while it is watched, and from then on it is replayed."""
    for seed, scale in size([(0, 1), (1, 1), (2, 7)], [(0, 1)]):
        first = Problem(choice, seed, DEVICE, scale).check()
        for _ in range(3):
            again, _ = Problem(choice, seed, DEVICE, scale).run()
            assert all(torch.equal(bits(got), bits(want)) for got, want in zip(again, first, strict=True))


def test_automatic_splits_as_a_paged_cache_grows(size):
    keys, values, table = randn(1, 600, 1, 128), randn(1, 600, 1, 128), ints([2, 0, 1])[None]
    caches = [randn(3, 256, 1, 128).fill_(torch.nan) for _ in "kv"]
    for step in range(size(600, 4)):
        randn(1 << 18).fill_(torch.nan)  # The allocator hands this memory to the parts.
        q, new = randn(1, 1, 4, 128), (keys[:, step, None], values[:, step, None])
        out = ops.flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=ints([step]), page_table=table)
        assert relative_error(out, exact_attention(q, keys[:, : step + 1], values[:, : step + 1])[0]) < 4e-3


@pytest.mark.large
def test_more_sequences_than_a_grid_has_rows(size):
    count = size(80000, 5)
    q, k, v = (randn(count, 16, 1, 128) for _ in "qkv")
    starts = ints(range(0, 16 * count + 1, 16))
    out, lse = ops.flash_attn_varlen_func(
        *(x.flatten(0, 1) for x in (q, k, v)), starts, starts, 16, 16, return_attn_probs=True
    )
    assert_attention(out.view_as(q), lse.view(count, 1, 16), q, k, v)
