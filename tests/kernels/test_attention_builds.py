"""Which of attention's variants exist, which a build makes, and which serves a call when the best is missing."""

import itertools
import re
from unittest import mock

import pytest
import torch
from attention_variants import AXES, CROSSED, FEATURES, covering, existing, exists, name_of, pairs_of
from bundles.building import command
from checkout import ROOT
from hollow import hollow
from problems.attention import FP8, ints

import turnout as tn
from turnout import ops
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.dsl.selection import Selection
from turnout.dsl.switches import spell
from turnout.kernels.attention import attention
from turnout.ops.attention import call as attention_call


def built(**options):
    """The selected variants that exist, as sets of axis=value."""
    selected = Selection(**options).variants(AXES, definition_of(attention).default_sets)
    variants = [(arch, choice) for arch, choice in selected if exists(arch, choice)]
    return [
        {f"arch={arch}", *(f"{axis}={spell(value)}" for axis, value in choice.items())} for arch, choice in variants
    ]


def test_the_manual_lists_every_pair_that_cannot_exist():
    page = (ROOT / "docs/attention.md").read_text()
    table = page[page.index("| This value | Cannot go with |") :].split("\n\n")[0].splitlines()[2:]
    rows = [[re.findall("`(.*?)`", cell) for cell in row.split("|")[1:3]] for row in table]
    listed = {frozenset((value, other)) for (value,), others in rows for other in others}
    values = {"arch": list(Branch)} | {name: axis.values for name, axis in CROSSED.items()}
    every = {
        frozenset((f"{a}={spell(x)}", f"{b}={spell(y)}"))
        for a, b in itertools.combinations(values, 2)
        for x, y in itertools.product(values[a], values[b])
    }

    def held(variants):
        choices = ({"arch": arch, **choice} for arch in Branch for choice in variants(arch))
        pairs = set(itertools.chain.from_iterable(map(pairs_of, choices)))
        return {frozenset(map("=".join, pair)) for pair in pairs}

    assert every - held(existing) == listed
    assert held(covering) == held(existing)


@pytest.mark.parametrize(
    ("flag", "gone"),
    [
        ("SPLIT", "split=true split=tall"),
        ("PAGEDKV", "paged_kv=rows paged_kv=boxes"),
        ("APPENDKV", "append_kv=true"),
        ("LOCAL", "mask=local"),
        ("SOFTCAP", "softcap=true"),
        ("PACKGQA", "pack_gqa=true split=tall"),
        ("VARLEN", "varlen=true append_kv=true split=tall"),
        ("FP16", "dtype=f16"),
        ("FP8", "dtype=e4m3"),
        ("SM8x", "arch=sm80 arch=sm86"),
        ("HDIM64", "head_dim=64 v_head_dim=512 has_qv=true short=true"),
        ("HDIM192", "head_dim=192 v_head_dim=128"),
        *((f"HDIM{size}", f"head_dim={size}") for size in (96, 128, 256, 512)),
        ("HDIMDIFF64", "v_head_dim=512 has_qv=true"),
        ("HDIMDIFF192", "v_head_dim=128"),
    ],
)
def test_each_disable_flag_of_flash_attention(flag, gone):
    before, after = set().union(*built()), set().union(*built(disable=[flag]))
    assert (before - after, after - before) == (set(gone.split()), set())
    # Where a local mask served every call, the other two take its place.
    assert len(built(disable=[flag])) <= len(built()) * (1.1 if flag == "LOCAL" else 1)


def test_the_default_build_stays_under_500_variants():
    assert len(built()) < 500


def test_cluster_and_v_colmajor_are_built_when_asked_for():
    for axis, typed in (("cluster", "CLUSTER"), ("v_colmajor", "VCOLMAJOR")):
        assert built(disable=[typed]) == built()
        assert [variant for variant in built(enable=[typed]) if f"{axis}=true" not in variant] == built()
        assert any(f"{axis}=true" in variant for variant in built(enable=[typed]))


def test_with_every_feature_disabled_the_plain_variants_remain():
    assert len(built(disable=[*FEATURES, "fp8"])) == 3 * 2 * (5 * 3 + 1)  # Heads of 512 have one mask.


@pytest.mark.long
def test_a_build_says_what_it_leaves_out():
    status, out, _ = command("compile attention --arch sm80 --only dtype=bf16,fp8 --only head_dim=64 --dry-run")
    assert status == 0
    assert "  cluster: false (left out: true)" in out and "ruled out: dtype e4m3 (FP8) needs sm89, sm90 or sm120" in out
    assert "    mask=local softcap=true varlen=true paged_kv=false,rows\n" in out
    count, ruled_out, others = (
        sum(map(int, re.findall(rf"(\d+) {what}", out.replace(",", "")))) for what in ("variants", "ruled", "other")
    )
    assert count == out.count("\nsm80 ") and count + ruled_out + others == 2 * 3**4 * 2**7


def served(folder, **options):
    """Calls a function of `ops` through a bundle, and names the variant that ran."""
    select = hollow(attention, folder, arch=["sm90"], **options)

    def call(function, *arguments, **keywords):
        chosen = []
        with mock.patch.object(
            attention_call, "attention", lambda *given, **axes: chosen.append(select(*given, **axes))
        ):
            function(*arguments, **keywords)
        return name_of({axis: chosen[0][axis] for axis in AXES})

    return call


def tensors(queries, keys, d=128, group=4, dtype=torch.bfloat16):
    return torch.empty(2, queries, 2 * group, d, dtype=dtype), *torch.empty(2, 2, keys, 2, d, dtype=dtype)


@pytest.mark.long
def test_the_default_build_serves_the_usual_calls(tmp_path):
    call, dense, cached = served(tmp_path, only=["dtype=bf16"]), ops.flash_attn_func, ops.flash_attn_with_kvcache
    lengths, table = {"cache_seqlens": 5}, {"page_table": ints(range(128)).view(2, 64)}
    assert call(dense, *tensors(512, 512, 96), causal=True) == "bf16-96-causal"
    assert call(dense, *tensors(512, 512, 64), softcap=9.0) == "bf16-128-local-softcap-varlen"
    assert call(cached, *tensors(1, 8192), **lengths) == "bf16-128-varlen-pack_gqa-split"
    assert call(cached, *tensors(20, 8192), **lengths, causal=True) == "bf16-128-causal-varlen-pack_gqa-tall"
    assert call(cached, *tensors(20, 8192), **lengths) == "bf16-128-varlen-pack_gqa-split"
    assert call(cached, *tensors(1, 8192, 64, group=1)) == "bf16-128-varlen-pack_gqa-split"
    assert call(cached, *tensors(1, 256), **lengths, **table) == "bf16-128-varlen-boxes-pack_gqa-split"
    assert call(cached, *tensors(1, 256, 192), **lengths, **table) == "bf16-256-local-varlen-rows-pack_gqa-split"
    assert call(cached, *tensors(1, 16), *tensors(0, 1)[1:], **lengths) == "bf16-128-varlen-append_kv-pack_gqa"
    assert call(cached, *tensors(1, 16), **table, softcap=9.0) == "bf16-128-local-softcap-varlen-rows"
    q, k, v = tensors(512, 512, 192, group=1)
    assert call(dense, q, k, v[..., :128], causal=True) == "bf16-192-128-causal"
    assert call(dense, *tensors(512, 512, 512), causal=True) == "bf16-512-local-varlen-pack_gqa"
    (q, k, _), (qv, _, v) = tensors(1, 256, 64), tensors(1, 256, 512)
    assert call(cached, q, k, v, qv=qv, **lengths, **table) == "bf16-64-512-has_qv-local-varlen-boxes-pack_gqa-split"
    with pytest.raises(tn.Error, match=r"needs append_kv=true .* has only append_kv=false"):
        call(cached, *tensors(1, 16), *tensors(0, 1)[1:], **lengths, softcap=9.0)


def test_what_only_costs_speed_falls_back_and_what_was_asked_for_raises(tmp_path):
    call = served(tmp_path, only=["dtype=bf16,e4m3", "mask=none"], disable=[*FEATURES, "hdim96", "hdim256"])
    assert call(ops.flash_attn_func, *tensors(1, 8192, 96), num_splits=0) == "bf16-128"
    for options, axis in [
        ({"num_splits": 2}, "split=true"),
        ({"pack_gqa": True}, "pack_gqa=true"),
        ({"causal": True}, "mask=causal"),
        ({"window_size": (4, 4)}, "mask=local"),
        ({"softcap": 1.0}, "softcap=true"),
    ]:
        with pytest.raises(tn.Error, match=f"this call needs {axis} "):
            call(ops.flash_attn_func, *tensors(1, 8192), **options)
    with pytest.raises(tn.Error, match="needs head_dim=256"):
        call(ops.flash_attn_func, *tensors(1, 16, 200))
    q, k, v = tensors(1, 16, dtype=FP8)
    with pytest.raises(tn.Error, match="build with --enable v_colmajor"):
        call(ops.flash_attn_func, q, k, v.transpose(1, 3).contiguous().transpose(1, 3))
