"""Every pair of attention's axis values, against float64: on the simulator, and more widely in the interpreter."""

import random

import pytest
import torch
from attention_variants import LATENT, PLAIN, covering, existing, name_of
from listening import variants_that_run
from oracles import exact_attention, relative_error
from problems.attention import Problem, ints

import turnout as tn
from turnout import ops
from turnout.dsl.arch import DEFAULT_BRANCHES, Branch
from turnout.kernels.attention import attention

BRANCHES = [*DEFAULT_BRANCHES, Branch.sm89, Branch.sm120]  # A case's place in this order is its seed.
COVERING = [(arch, choice) for arch in BRANCHES for choice in covering(arch)]
# The other branches share most of their lowering with these two. They, and most of these cases, take the long run.
SAMPLED = [(arch, choice) for arch, choice in COVERING if arch in (Branch.sm80, Branch.sm90)][::4]
# Parts of 512 channels are slow to merge on the simulator. The test of a latent cache does that at a small size.
EVERY_RUN = [(arch, c) for arch, c in SAMPLED if not (c["split"] and 512 in (c["head_dim"], c["v_head_dim"]))]
CASES = [
    pytest.param(*case, id=f"{case[0]}-{name_of(case[1])}", marks=[] if case in EVERY_RUN else [pytest.mark.long])
    for case in COVERING
]


@pytest.mark.parametrize(("target", "choice"), CASES)
@pytest.mark.long(but="^sm90-(bf16-192|e4m3-v_colmajor)")
def test_compiled(monkeypatch, target, choice):
    monkeypatch.setenv("TURNOUT_ARCH", str(target.value))
    Problem(choice, seed=COVERING.index((target, choice))).check()


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.long(but=r"^\d$")
def test_interpreted(monkeypatch, seed):
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")
    Problem(random.Random(seed).choice(existing(Branch.sm90)), seed).check()


@pytest.mark.parametrize("target", [90, *(pytest.param(other, marks=pytest.mark.long) for other in (80, 86, 120))])
def test_decoding_from_a_paged_latent_cache(monkeypatch, target):
    """DeepSeek-V3's sizes. The first sequence is split and ends inside a page, whose other slots hold NaN."""
    monkeypatch.setenv("TURNOUT_ARCH", str(target))
    torch.manual_seed(0)
    lengths, pages = [200, 64], ints([3, 0, 4, 1, 2, -1, -1, -1]).view(2, 4)
    queries, cache = torch.randn(2, 1, 16, 576).bfloat16(), torch.randn(5, 64, 1, 576).bfloat16()
    cache[1, 8:] = torch.nan
    (qv, q), (v, k) = queries.split([512, 64], -1), cache.split([512, 64], -1)
    with variants_that_run() as variants:
        out = ops.flash_attn_with_kvcache(q, k, v, qv=qv, cache_seqlens=ints(lengths), page_table=pages, num_splits=2)
    assert variants == [("attention", PLAIN | LATENT)]
    for b, length in enumerate(lengths):
        keys = cache[pages[b]].flatten(0, 1)[None, :length]
        want, _ = exact_attention(queries[b, None], keys, keys[..., :512])
        assert relative_error(out[b, None], want) < 4e-3


@pytest.mark.parametrize(
    ("d", "dv", "has_qv", "sizes"),
    [
        (192, 128, False, (192, 128)),
        (136, 8, False, (192, 128)),
        (192, 136, False, (192, False)),
        (64, 128, False, (128, False)),
        (32, 136, False, (64, 256)),
        (64, 264, False, (64, 512)),
        (72, 264, False, (512, False)),
        (264, 64, False, (512, False)),
        (64, 64, True, (64, 256)),
    ],
)
def test_any_pair_of_head_sizes_runs_in_the_least_variant_that_holds_it(reference, d, dv, has_qv, sizes):
    torch.manual_seed(0)
    q, k, v, qv = (torch.randn(1, tokens, 1, size).half() for tokens, size in [(3, d), (70, d), (70, dv), (3, dv)])
    out, lse = torch.empty_like(qv), torch.empty(1, 1, 3)
    with variants_that_run() as variants:
        attention(q, k, v, out, lse, 0.1, qv=qv if has_qv else None)
    ((_, choice),) = variants
    assert (choice["head_dim"], choice["v_head_dim"]) == sizes

    scores = q[0, :, 0].double() @ k[0, :, 0].double().T + has_qv * qv[0, :, 0].double() @ v[0, :, 0].double().T
    assert relative_error(out[0, :, 0], (0.1 * scores).softmax(-1) @ v[0, :, 0].double()) < 1e-3


@pytest.mark.parametrize(
    ("d", "dv", "keywords", "message"),
    [
        (64, 520, {}, "v's head size must be at most v_head_dim, 512"),
        (128, 520, {}, "axis head_dim has no value that holds 520"),
        (128, 512, {"qv": ...}, "qv needs 16 bits, and a head size of at most 64"),
        (64, 512, {"qv": ..., "has_qv": False}, "qv would be ignored"),
        (64, 512, {"qv": ..., "dropout": 8}, "dropout is for training"),
        (128, 128, {"v_head_dim": 256}, "256 or 512 needs head_dim=64"),
    ],
)
def test_head_sizes_that_no_variant_holds_are_refused(reference, d, dv, keywords, message):
    q, k, v, qv, out = (torch.zeros(1, 2, 1, size).half() for size in (d, d, dv, dv, dv))
    with pytest.raises(tn.Error, match=message):
        attention(q, k, v, out, torch.empty(1, 1, 2), 0.1, **keywords | {"qv": qv if "qv" in keywords else None})
