"""Selection against the C++ switch macros. Where they fall through, or drop a feature in silence, Turnout raises."""

import json
import warnings
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
from hollow import hollow, touch

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import select_arch
from turnout.dsl.errors import DeviceError, VariantError
from turnout.dsl.switches import spell
from turnout.runtime.branches import branches_for

TABLE = (Path(__file__).parent / "data" / "switch.tsv").read_text().splitlines()
GROUPS = [line.split("\t") for line in TABLE if not line.startswith("#")]
DISABLED = ("APPENDKV", "CLUSTER", "LOCAL", "PACKGQA", "PAGEDKV", "SM8x", "SOFTCAP", "SPLIT", "VARLEN")
ALL_FLAGS = [*(f"DISABLE_{name}" for name in DISABLED), "ENABLE_VCOLMAJOR"]
AXES = {
    "BOOL_SWITCH": "plain",
    "SOFTCAP_SWITCH": "softcap",
    "PAGEDKV_SWITCH": "paged_kv",
    "SPLIT_SWITCH": "split",
    "APPENDKV_SWITCH": "append_kv",
    "PACKGQA_SWITCH": "pack_gqa",
    "VARLEN_SWITCH": "varlen",
    "CLUSTER_SWITCH": "cluster",
    "VCOLMAJOR_SWITCH": "v_colmajor",
    "FP16_SWITCH": "dtype",
    "CAUSAL_LOCAL_SWITCH": "mask",
    "HEADDIM_SWITCH": "head_dim",
    "NUM_WARP_SWITCH": "warps",
}
SPELLINGS = {
    "__half": "f16",
    "__nv_bfloat16": "bf16",
    "false,false": "none",
    "true,false": "causal",
    "false,true": "local",
}

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16, pick=lambda a: {tn.bf16: a, tn.f16: True})
MASK = tn.Switch("mask", "none", "causal", "local", pick=lambda a, b: {"causal": a, "local": b, "none": True})
HEAD_DIM = tn.Switch("head_dim", 64, 96, 128, 256, pick=lambda a: a, exact=True)
WARPS = tn.Switch("warps", 1, 2, 4, 8, 16, 32, pick=lambda a: tn.minimum(a, 32))


@tn.kernel
def macros(
    x: Annotated[tn.Out, tn.f32, 1],
    a: tn.i32,
    b: tn.i32 = 0,
    *,
    plain: Annotated[bool, tn.Flag("plain", pick=lambda a: a)],
    softcap: Annotated[bool, tn.Flag("softcap", pick=lambda a: a)],
    paged_kv: Annotated[bool, tn.Flag("paged_kv", pick=lambda a: a)],
    split: Annotated[bool, tn.Flag("split", pick=lambda a: a)],
    append_kv: Annotated[bool, tn.Flag("append_kv", pick=lambda a: a)],
    pack_gqa: Annotated[bool, tn.Flag("pack_gqa", pick=lambda a: a)],
    varlen: Annotated[bool, tn.Flag("varlen", pick=lambda a: a)],
    cluster: Annotated[bool, tn.Flag("cluster", pick=lambda a: a)],
    v_colmajor: Annotated[bool, tn.Flag("v_colmajor", pick=lambda a: a, opt_in=True)],
    dtype: Annotated[object, DTYPE],
    mask: Annotated[str, MASK],
    head_dim: Annotated[int, HEAD_DIM],
    warps: Annotated[int, WARPS],
):
    touch(x)


def groups(*, arch):
    chosen = [group for group in GROUPS if (group[1] == "ARCH_SWITCH") == arch]
    return [pytest.param(*group[1:], id="-".join(group[:3])) for group in chosen]


def rows(cases):
    return [(json.loads(f"[{case.split('>')[0]}]"), case.split(">")[1]) for case in cases.split()]


def build(folder, axis, flags):
    """Each C++ flag becomes the option of its own name. Axes that are not under test stay at their first value."""
    flags = ALL_FLAGS if flags == "all" else flags.strip("-").split()
    disable, enable = ([f.split("_")[1] for f in flags if f.startswith(verb)] for verb in ("DISABLE", "ENABLE"))
    axes = definition_of(macros).signature.axes
    others = {name: switch.values[0] for name, switch in axes.items() if name != axis}
    only = [f"{name}={value}" for name, value in others.items() if not axes[name].opt_in]
    selected = hollow(macros, folder, only=only, disable=disable, enable=enable)
    return lambda *args: selected(np.zeros(1, np.float32), *args, **others)[axis]


def test_the_table_is_whole():
    assert sum(len(rows(group[3])) for group in GROUPS) == 181


@pytest.mark.parametrize(("macro", "flags", "cases"), groups(arch=False))
def test_macro(macro, flags, cases, tmp_path):
    axis = AXES[macro]
    selected = build(tmp_path, axis, flags)
    for args, result in rows(cases):
        expected = SPELLINGS.get(result, result)
        asked = "local" if args == [False, True] else "true" if args == [True] else None
        if result == "none":
            with pytest.raises(VariantError, match=f"axis head_dim has no value {args[0]}: .* 64, 96, 128, 256"):
                selected(*args)
        elif asked and expected in ("false", "none"):
            built = "none, causal" if axis == "mask" else "false"
            with pytest.raises(VariantError, match=f"needs {axis}={asked} .* has only {axis}={built} for it"):
                selected(*args)
        else:
            assert spell(selected(*args)) == expected, args


@pytest.mark.parametrize(("macro", "flags", "cases"), groups(arch=True))
def test_arch_switch(macro, flags, cases, tmp_path, monkeypatch):
    selected = build(tmp_path, "arch", flags)
    for (capability,), result in rows(cases):
        monkeypatch.setenv("TURNOUT_ARCH", str(capability))
        if flags == "-":
            assert select_arch(capability).value == int(result)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Turnout has no branch")
            if capability < 80:
                with pytest.raises(DeviceError, match=r"needs compute capability 8\.0"):
                    branches_for(capability, capability)
            elif flags != "-" and capability != 90:
                with pytest.raises(VariantError, match=r"needs arch=sm8[06] .* only arch=sm90 .* --disable SM8x"):
                    selected(0)
            else:
                assert selected(0).value == (86 if capability > 90 else int(result))
