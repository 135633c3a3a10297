"""The compiled code in a kit: one bundle for the tests and the benchmarks, and several of schedules to try."""

from pathlib import Path
from typing import NamedTuple

from on_card import variants as tested

import turnout as tn
from turnout.dsl.arch import DEFAULT_BRANCHES, Branch
from turnout.kernels.attention import attention
from turnout.kernels.attention.backward import attention_backward
from turnout.tools.bench.hooked import with_alibi
from turnout.tools.cli import measured
from turnout.tools.cli.measured import MEASURED, Sets
from turnout.tools.cli.tune import build as build_schedules

_PLAIN = ["softcap,varlen,paged_kv,append_kv,pack_gqa,split,short"]
_LEFT_OUT = {"attention": _PLAIN, "attention_backward": ["softcap,varlen,deterministic"], "gemm": []}
_GEMM = "dtype=bf16,a_major=k,b_major=k,size=large"


_BOTH_MASKS = {"dtype": "bf16", "mask": ("none", "causal")}
_HOPPER = {"arch": "sm90", "dtype": "bf16", "head_dim": 128}
_DECODING = {"varlen": True, "pack_gqa": True, "split": (False, True), "paged_kv": (False, "boxes", "rows")}

# What the quick benchmarks need, beside the variants of the quick tests.
MEASURED_QUICKLY: dict[tn.Kernel, Sets] = {
    attention: [
        _BOTH_MASKS | {"head_dim": 128},
        _BOTH_MASKS | {"arch": "sm90", "head_dim": (64, 256)},
        _HOPPER | {"softcap": True},
        _HOPPER | _DECODING,
    ],
    attention_backward: [_BOTH_MASKS | {"head_dim": 128}, _BOTH_MASKS | {"arch": "sm90", "head_dim": 64}],
    with_alibi: [_HOPPER | {"mask": "causal"}],
}


class Candidates(NamedTuple):
    """The arguments of `turnout tune build`. With no `tries`, it takes the neighbours of the kernel's own schedule."""

    kernel: str
    arch: str
    only: str
    tries: tuple[str, ...] = ()


QUICK_CANDIDATES = [
    Candidates("attention", "sm90", "dtype=bf16,head_dim=128,mask=causal", ("turns=none",)),
    Candidates("gemm", "sm80,sm86,sm90", _GEMM, ("group=8",)),
]
CANDIDATES = [
    # The tile that FlashAttention-3 chose on real cards, and those between it and ours.
    Candidates("attention", "sm90", "dtype=bf16,head_dim=128,mask=none,causal", ("tile=128x144,128x160,128x176",)),
    Candidates("gemm", "sm80,sm86,sm89,sm90,sm120", _GEMM),
    Candidates("attention", "sm90", "dtype=bf16,head_dim=64,128,256,mask=none,causal"),
    Candidates("attention_backward", "sm90", "dtype=bf16,head_dim=128,mask=causal"),
    Candidates("attention", "sm80,sm86,sm89,sm120", "dtype=bf16,head_dim=128,mask=causal"),
]


def variants_of(quick: bool) -> dict[tn.Kernel, Sets]:
    lists = [tested.quick()]
    lists += [MEASURED_QUICKLY] if quick else [tested.others(), MEASURED, measured.of_the_gallery()]
    joined: dict[tn.Kernel, Sets] = {}
    for each in lists:
        for kernel, sets in each.items():
            joined.setdefault(kernel, []).extend(sets)
    return joined


def build_bundles(folder: Path, quick: bool) -> None:
    # To build in time, the quick kit leaves out the branches that are built only on request.
    measured.build(folder / "bundle", variants_of(quick), DEFAULT_BRANCHES if quick else list(Branch))
    for number, each in enumerate(QUICK_CANDIDATES if quick else CANDIDATES):
        output = str(folder / "tuning" / f"{number:02}")
        build_schedules(each.kernel, output, [each.arch], [each.only], _LEFT_OUT[each.kernel], tries=list(each.tries))
