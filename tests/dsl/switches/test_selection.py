"""The build options, as people type them."""

import shlex

import pytest

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.dsl.errors import VariantError
from turnout.dsl.selection import Selection, read_sets
from turnout.dsl.switches import spell_all

AXES = {
    switch.name: switch
    for switch in (
        tn.Switch("dtype", tn.f16, tn.bf16),
        tn.Switch("head_dim", 64, 96, 128),
        tn.Switch("mask", "none", "causal", "local"),
        tn.Switch("paged_kv", "off", "boxes", "rows"),
        tn.Flag("softcap"),
        tn.Flag("v_colmajor", opt_in=True),
    )
}


def selection(command):
    words = shlex.split(command)
    flags = ("arch", "only", "disable", "enable")
    return Selection(*([text for flag, text in zip(words[::2], words[1::2]) if flag == f"--{f}"] for f in flags))


def changes(command):
    default = Selection().values(AXES)
    return {name: spell_all(kept) for name, kept in selection(command).values(AXES).items() if kept != default[name]}


def test_by_default_all_is_built_but_what_is_opt_in():
    variants = Selection().variants(AXES)
    assert len({(arch, *choice.values()) for arch, choice in variants}) == len(variants) == 3 * 2 * 3 * 3 * 3 * 2
    assert not any(choice["v_colmajor"] for _, choice in variants)


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ([f"--arch {a}" for a in ("sm90", "sm_90", "90", "9.0", "SM_90a", "compute_90", "9.0+PTX")], {"arch": "sm90"}),
        (["--disable sm8x", "--disable SM8x", "--disable sm_80,86", "--only arch=90"], {"arch": "sm90"}),
        (["--arch '8.0;8.6'", "--arch '86, 80,'", "--arch 80 --arch 86", "--arch sm8x"], {"arch": "sm80, sm86"}),
        (["--arch sm89", "--arch 8.9", "--only arch=sm_89", "--arch sm8x,89 --disable sm8x"], {"arch": "sm89"}),
        ([f"--arch {a}" for a in ("sm120", "120", "12.0", "sm_120a", "compute_120", "12.0+PTX")], {"arch": "sm120"}),
        (["--arch 120,sm8x,90", "--arch sm8x --only arch=9.0,12.0"], {"arch": "sm80, sm86, sm90, sm120"}),
        (["--disable sm89", "--disable 8.9,120", "--arch 80,86,89,90 --disable 89", "--enable arch"], {}),
        ([f"--only dtype={d}" for d in ("f16", "fp16", "FP16", "float16", "half", "torch.float16")], {"dtype": "f16"}),
        (["--only dtype=bfloat16", "--only 'dtype = bf16'", "--disable fp16"], {"dtype": "bf16"}),
        (["--only head_dim=128,64", "--only head-dim=64 --only HEADDIM=128", "--disable 96"], {"head_dim": "64, 128"}),
        (["--only softcap=True", "--only softcap=1", "--only softcap=on", "--disable softcap=no"], {"softcap": "true"}),
        (["--disable softcap", "--disable SOFTCAP", "--only softcap=False"], {"softcap": "false"}),
        (["--disable local", "--disable mask=local"], {"mask": "none, causal"}),
        (["--disable mask", "--only mask=off", "--disable local,causal"], {"mask": "none"}),
        (["--disable paged_kv", "--disable PAGEDKV"], {"paged_kv": "off"}),
        (["--enable v_colmajor", "--enable v-colmajor", "--only v_colmajor=0,1"], {"v_colmajor": "false, true"}),
        (["--only v_colmajor=true"], {"v_colmajor": "true"}),
        (["--enable softcap", "--disable v_colmajor"], {}),
        (
            ["--only head_dim=64,96,mask=none", "--only 'head_dim=64,96 mask=none'", "--disable mask,128"],
            {"head_dim": "64, 96", "mask": "none"},
        ),
    ],
)
def test_spellings(commands, expected):
    assert {command: changes(command) for command in commands} == dict.fromkeys(commands, expected)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--arch h100", "'h100' is not an architecture"),
        ("--arch sm75", "axis arch has no value 'sm75': its values are sm80, sm86, sm89, sm90, sm120$"),
        ("--arch sm87", "such a card runs the sm80 branch"),
        ("--arch sm_121", "such a card runs the sm86 branch"),
        ("--arch ''", "--arch needs a value"),
        ("--only dtype", r"--only takes AXIS=VALUE\[,VALUE\], not 'dtype'"),
        ("--only dtype=", "axis dtype has no value ''"),
        ("--only type=f16", r"there is no axis 'type'. The axes are arch \(sm80, .*\); dtype \(f16, bf16\)"),
        ("--only head_dim=80", "axis head_dim has no value '80': its values are 64, 96, 128"),
        ("--disable dtype", "no off value, .* --only dtype=f16"),
        ("--disable true", "'true' is a value of softcap, v_colmajor; write --disable softcap=true"),
        ("--disable window", "--disable window names no axis and no value"),
        ("--enable local", "there is no axis 'local'"),
        ("--arch 80 --disable sm8x", "--arch 80 --disable sm8x leaves axis arch with none of sm80$"),
        ("--enable v_colmajor --disable v_colmajor", "both enables axis v_colmajor and leaves it off"),
    ],
)
def test_refusals(command, message):
    with pytest.raises(VariantError, match=message):
        changes(command)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("", {"none": "sm80, sm86, sm90", "causal": "sm86", "local": "sm120"}),
        ("--arch sm89,sm120", dict.fromkeys(["none", "causal", "local"], "sm89, sm120")),
    ],
)
def test_the_default_sets_serve_the_branches_that_are_asked_for(command, expected):
    axes = {"mask": AXES["mask"]}
    sets = read_sets([{}, {"arch": "sm86", "mask": "causal"}, {"arch": "sm120", "mask": "local"}], axes)
    variants = selection(command).variants(axes, sets)
    assert {mask: spell_all(b for b, choice in variants if choice["mask"] == mask) for mask in expected} == expected


def test_a_number_is_an_axis_value_before_it_is_a_branch_on_request():
    axes = {"width": tn.Switch("width", 60, 120)}
    assert selection("--arch 120 --disable 120").values(axes) == {"arch": [Branch.sm120], "width": [60]}


def test_axes_that_differ_only_in_case_stay_apart():
    axes = {"n": tn.Switch("n", 1, 2), "N": tn.Switch("N", 1, 2)}
    assert selection("--arch 90 --only N=2").values(axes) == {"arch": [Branch.sm90], "n": [1, 2], "N": [2]}


def test_too_many_variants_are_refused_before_any_is_listed():
    with pytest.raises(VariantError, match="the limit is 100,000; narrow it with --only"):
        Selection().variants({f"f{n}": tn.Flag(f"f{n}") for n in range(60)})
