"""The guesses that only a card can settle. The kit's tuning stage times each rival beside what Turnout does today.

A problem is named by its table and its title in `turnout bench`, and `*` stands for any text. The variants to build
are found from the problems' calls. `python -m turnout.tools.bench.catalogue` lists the names.

    Schedules("gemm", ("depth=3,5",), ("gemm 4096x4096x4096",))            as `turnout tune build --try` takes them
    Axis("gemm", "size", ("medium", "small"), ("gemm 2048x2048x2048",))    each call of the kernel takes that value
    Keyword("num_splits", (4, 16), ("decoding 8x32768",))                  given to the problem's function or kernel
    Constant("turnout.ops.MODULE.NAME", (256, 1024), ("rows softmax *",))  replaced while the problem runs

A `Constant` is replaced where it is named, so name the module that reads it. A function that caches its results keeps
them, so replace that function instead. A schedule costs the kit about 100 KB for each variant that its problems take,
and any rival costs the stage about a second for each problem.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

HOPPER = ("sm90",)


class Schedules(NamedTuple):
    """Changes to the schedule of each variant that the problems take. With no `tries`, its neighbours."""

    kernel: str
    tries: Sequence[str]
    problems: Sequence[str]
    branches: Sequence[str] = HOPPER


class Axis(NamedTuple):
    """Other values of a kernel's axis than the one that the call picks."""

    kernel: str
    name: str
    values: Sequence[Any]
    problems: Sequence[str]
    branches: Sequence[str] = HOPPER


class Keyword(NamedTuple):
    """Values for a keyword argument of the problem's own call."""

    name: str
    values: Sequence[Any]
    problems: Sequence[str]
    branches: Sequence[str] = HOPPER


class Constant(NamedTuple):
    """Other values of a threshold, or of anything else in a module, by its dotted name."""

    name: str
    values: Sequence[Any]
    problems: Sequence[str]
    branches: Sequence[str] = HOPPER


Option = Axis | Keyword | Constant
Rival = Schedules | Option

_LARGE_GEMMS = ("gemm 4096x4096x4096", "gemm 8192x4096x4096")  # They take one variant on every branch.
_NINE_ROWS_OF_TILES = "model-gemm llama3-8b out 1152x*"
_MANY_WAVES = "model-gemm llama3-70b up 384x*"
_LONG_CAUSAL = ("attention d=128 causal 4096", "attention d=128 causal 16384")
_SHORT_CALLS = (
    "decoding 1x4096",
    "decoding 8x32768",
    "backward d=128 causal 1024",
    "model-scan mamba2-130m 1x1152",
    "others rms_norm backward",
    "skinny 1x4096x4096",
    "attention d=128 causal 1024",
)


def turned_on() -> bool:
    return True


# The stage takes them in this order, so put what matters most first in each part.
RIVALS: list[Rival] = [
    # Attention's forward pass. The first has the tile that FlashAttention-3 chose, and those between it and ours.
    Schedules("attention", ("tile=128x144,128x160,128x176",), ("attention d=128 * 4096", "attention d=128 * 16384")),
    Schedules("attention", ("tile=128x80",), ("attention d=256 * 4096", "attention d=256 * 16384")),
    Schedules("attention", ("tile=128x160",), ("fp8 d=128 *",)),
    Schedules("attention", ("tile=128x96",), ("fp8 d=256 *",)),
    Schedules("attention", (), ("attention * 4096", "attention * 16384")),
    Schedules("attention", (), _LONG_CAUSAL, ("sm80", "sm86", "sm89", "sm120")),
    #
    # Decoding
    Keyword("num_splits", (2, 4, 8, 16), ("decoding 1x32768", "decoding 8x32768")),
    # These skip the launch that weighs the sequences, and so show what it costs and what it gains.
    Keyword("num_splits", (1, 2, 8), ("decoding 8x4096", "model-decoding llama3-8b * mixed")),
    #
    # GEMM
    Schedules("gemm", (), _LARGE_GEMMS, ("sm80", "sm86", "sm89", "sm90", "sm120")),
    # The pick goes by the rates in kernels/gemm/estimates.py. These test it on widths, stream-K, few rows and splits.
    Axis("gemm", "size", ("large", "128x160", "128x192"), ("model-gemm llama3-8b qkv 1152x*", _NINE_ROWS_OF_TILES)),
    Axis("gemm", "size", ("large", "128x144", "128x192"), ("model-gemm llama3-8b down *x4096x14336", _MANY_WAVES)),
    Axis("gemm", "size", ("small", "64x64", "64x128", "large"), ("skinny 1x*", "skinny 64x*")),
    Axis("gemm", "size", ("small", "64x64"), ("model-skinny llama3-70b/8 qkv *", "model-skinny qwen3-30b out *")),
    Schedules("gemm", ("cluster=1x2,2x1",), (_NINE_ROWS_OF_TILES, "model-gemm llama3-8b out 384x*")),
    Schedules("gemm", ("cluster=1x2",), ("skinny 64x4096x4096", "skinny 64x6144x4096")),
    #
    # Attention's backward pass
    Schedules("attention_backward", (), ("backward d=128 causal 4096", "backward d=128 causal 16384")),
    Schedules("attention_backward", (), ("model-backward gemma3-12b 1x8192",)),
    Schedules("attention_backward", ("tile=128x64",), ("backward d=64 * 4096",), ("sm80", "sm90")),
    Schedules("attention_backward", ("frugal=false",), ("backward d=* causal 4096",), ("sm80", "sm86")),
    Schedules("attention_backward", ("tile=64x64,128x32", "warps=4x1,8x1"), ("backward d=* causal 4096",), ("sm86",)),
    # With less, each query head has its own items. With more, groups stay whole, and more of them start together.
    Constant("turnout.ops.attention.working_memory.L2_BYTES", (12 << 20, 192 << 20), ("model-backward llama3-* *",)),
    Keyword("interleave", (1, 4, 16), ("backward d=128 * 1024", "backward d=128 * 4096")),
    Keyword("deterministic", (True,), ("model-backward llama3-8b *",)),
    #
    # Softmax and the norms. The first two settle the clusters for many rows and for few, and the third reads twice.
    Axis("softmax", "warps", (4, 16, 32), ("rows softmax 8192x32768", "model-rows * softmax 2048x1?????")),
    Axis("softmax", "warps", (8, 16), ("model-rows * softmax 1x128256", "model-rows * softmax 1x50288")),
    Axis("softmax", "width", (2**31 - 1,), ("model-rows * softmax 2048x262208",)),
    Axis("rms_norm", "width", (8192,), ("rows rms_norm *x5120",)),
    Axis("rms_norm", "warps", (2, 8), ("model-rows * rms_norm 64x4096", "model-rows * rms_norm 32768x4096")),
    Schedules("norm_backward", ("depth=2,4",), ("model-rows llama3-* rms_norm backward *",)),
    Constant("turnout.ops.rows.gradients.ROWS_FOR_A_PART", (1000,), ("model-rows * rms_norm backward *",)),
    #
    # Mamba. FULL=0 never cuts a row, and ALONE moves the choice between one block on a multiprocessor and two.
    Constant("turnout.ops.mamba.cuts.FULL", (0.0,), ("model-scan mamba2-2.7b *", "model-scan * 1x1152")),
    Constant("turnout.ops.mamba.cuts.ALONE", (1.0, 1.7), ("model-scan * 1x8192", "model-scan * 8 mixed")),
    Schedules("mamba_chunk_scan", ("summary_depth=2,3", "stretch=8"), ("model-scan * 1x8192",)),
    #
    # The gallery's mixture of experts
    Axis("experts", "few", (False,), ("model-experts * 1x*", "model-experts * 64x*")),
    Schedules("experts", ("tile=64x128x64,64x128x128",), ("model-experts * 1x*", "model-experts * 16x*")),
    #
    # Programmatic dependent launch, on calls of several launches and of one
    Constant("turnout.runtime.settings.wants_dependent_launch", (turned_on,), _SHORT_CALLS),
]

# The quick kit's, which CI rehearses. They take variants that it has anyway.
QUICK_RIVALS: list[Rival] = [
    Schedules("attention", ("turns=none",), ("attention d=128 causal 4096",)),
    Schedules("gemm", ("group=8",), _LARGE_GEMMS[:1], ("sm80", "sm86", "sm90")),
    Keyword("num_splits", (2,), ("decoding 8x32768",)),
]


def rivals_of(quick: bool) -> list[Rival]:
    return QUICK_RIVALS if quick else RIVALS
