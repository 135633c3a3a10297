"""The variants that `turnout bench` runs, and a bundle of just those."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import DEFAULT_BRANCHES, Branch
from turnout.dsl.selection import Selection, read_sets
from turnout.kernels.attention import attention
from turnout.kernels.attention.alibi import attention_backward_sloped, attention_sloped
from turnout.kernels.attention.backward import attention_backward
from turnout.kernels.attention.biased import attention_biased
from turnout.kernels.attention.biased_backward import attention_backward_biased_learned
from turnout.kernels.attention.combine import attention_combine
from turnout.kernels.gemm import gemm
from turnout.kernels.gemm.schedules import EVERYWHERE
from turnout.kernels.mamba.chunk_scan import mamba_chunk_scan
from turnout.kernels.mamba.selective_scan import selective_scan
from turnout.kernels.mamba.state_update import selective_state_update
from turnout.kernels.rows.axes import picked
from turnout.kernels.rows.backward import norm_backward, softmax_backward
from turnout.kernels.rows.norms import layer_norm, rms_norm
from turnout.kernels.rows.softmax import softmax
from turnout.providers.interface import describe_interface
from turnout.tools.bench import hooked, hooked_backward
from turnout.tools.bench.dropout_mask import attention_dropout_mask
from turnout.tools.cli.destination import Destination
from turnout.tools.cli.jobs import compile_all, job_count
from turnout.tools.cli.targets import where_defined

if TYPE_CHECKING:
    from turnout.tools.bench.contenders import Contender
    from turnout.tools.bench.scale import Scale

Sets = list[dict[str, Any]]
"""Each maps an axis to one value or to several. A set that names no `arch` is for every branch that is built."""

WITH_FP8 = tuple(branch for branch in Branch if branch.has("fp8"))

_GEMM: dict[str, Any] = {"dtype": "bf16", "a_major": "k", "b_major": "k"}
_HOPPER: dict[str, Any] = {"arch": "sm90", "dtype": "bf16", "head_dim": 128}
_FEATURES: Sets = [
    {"mask": "local"},
    {"paged_kv": ("boxes", "rows")},
    {"varlen": True, "append_kv": (False, True)},
    *({axis: True} for axis in ("softcap", "split", "pack_gqa", "cluster")),
    {"varlen": True, "pack_gqa": True, "split": (False, True), "paged_kv": (False, "boxes", "rows")},
]
_BIASED = _HOPPER | {"head_dim": 64, "bias_dtype": "bf16"}
_DROPPING = _HOPPER | {"head_dim": (64, 128), "mask": ("none", "causal"), "dropout": 8}
_ROW_LENGTHS = (64, 256, 1024, 4096, 5120, 16384, 32768, 65536, 262144)  # those of the table `rows`
_ROWS: Sets = [picked(tn.sm90, 1024, n) | {"arch": "sm90", "dtype": "bf16", "align": 16} for n in _ROW_LENGTHS]
_NORMS: Sets = [shape | {"weight_dtype": "bf16", "residual_dtype": "none"} for shape in _ROWS]
_MAMBA = dict.fromkeys(("dtype", "skip_dtype", "bias_dtype"), "bf16")
_WIDE = {"arch": "sm90", "dtype": "bf16", "align": 16, "width": 4096}
_BARE = {"arch": "sm90", "dtype": "bf16", "mixer_dtype": "bf16", "skip_dtype": "none", "bias_dtype": "none"}
MEASURED: dict[tn.Kernel, Sets] = {
    gemm: [_GEMM | {"size": EVERYWHERE}, _GEMM | {"arch": "sm90"}],
    attention: [{"dtype": "bf16", "head_dim": (64, 128, 256), "mask": ("none", "causal")}]
    + [_HOPPER | {"head_dim": 64, "mask": "causal", "short": True}]
    + [{"arch": WITH_FP8, "dtype": "e4m3", "head_dim": (128, 256), "v_colmajor": (False, True)}]
    + [_HOPPER | feature for feature in _FEATURES]
    + [_DROPPING],
    attention_backward: [{"dtype": "bf16", "head_dim": (64, 128), "mask": ("none", "causal")}, _DROPPING],
    attention_sloped: [_HOPPER | {"mask": "causal"}],
    attention_backward_sloped: [_HOPPER | {"mask": "causal"}],
    attention_biased: [_BIASED],
    attention_backward_biased_learned: [_BIASED | {"learns_bias": True}],
    attention_dropout_mask: [{"arch": "sm90", "dropout": 8}],
    hooked.with_alibi: [_HOPPER | {"head_dim": (64, 128), "mask": "causal"}],
    hooked.with_prefix: [_HOPPER | {"head_dim": (64, 128)}],
    hooked.with_blocks: [_HOPPER | {"head_dim": (64, 128), "sparse": True}],
    hooked.with_alibi_and_blocks: [_HOPPER | {"head_dim": (64, 128), "sparse": True}],
    hooked_backward.backward_with_alibi: [_HOPPER | {"head_dim": (64, 128), "mask": "causal"}],
    hooked_backward.backward_with_prefix: [_HOPPER | {"head_dim": (64, 128)}],
    hooked_backward.backward_in_prefix: [_HOPPER | {"head_dim": (64, 128), "sparse": True}],
    attention_combine: [{"arch": "sm90", "dtype": "f32"}],
    softmax_backward: [_WIDE],
    norm_backward: [_WIDE | {"weight_dtype": "none", "residual_dtype": "none"}],
    selective_scan: [_BARE],
    selective_state_update: [_BARE | {"dt_dtype": "bf16", "state_dtype": "bf16", "state_dim": 128}],
    softmax: _ROWS,
    rms_norm: _NORMS,
    layer_norm: _NORMS,
    mamba_chunk_scan: [_MAMBA | {"arch": "sm90", "dt_dtype": "bf16", "state_dim": 128}],
}


def of_the_gallery() -> dict[tn.Kernel, Sets]:
    """Its problems state their variants, and they need torch."""
    from turnout.tools.bench.gallery.table import exhibits

    wanted: dict[tn.Kernel, Sets] = {}
    for exhibit in exhibits():
        for kernel, choice in exhibit.variants.items():
            wanted.setdefault(kernel, []).append(choice | {"arch": tuple(exhibit.branches())})
    return wanted


def of_the_models(scale: "Scale", quick: bool = False) -> dict[tn.Kernel, Sets]:
    """What their problems' calls take on an H100. They need torch."""
    from turnout.tools.bench.catalogue import from_source
    from turnout.tools.bench.models.tables import MODEL_TABLES

    entries = (entry for table in MODEL_TABLES.values() for entry in table.entries(scale, quick))
    return joined(taken_by(entry.make().ours(from_source(), "sm90"), "sm90") for entry in entries)


def taken_by(contender: "Contender", branch: str) -> dict[tn.Kernel, Sets]:
    """The variants that one of the benchmark's calls takes. It needs torch."""
    from turnout.tools.bench.catalogue import from_source, variants_taken

    return joined({from_source()[name]: [{**choice, "arch": branch}]} for name, choice in variants_taken(contender))


def joined(lists: Iterable[dict[tn.Kernel, Sets]]) -> dict[tn.Kernel, Sets]:
    wanted: dict[tn.Kernel, Sets] = {}
    for each in lists:
        for kernel, sets in each.items():
            held = wanted.setdefault(kernel, [])
            held += [one for one in sets if one not in held]
    return wanted


def variants(kernel: tn.Kernel, sets: Sets, branches: Sequence[Branch] = DEFAULT_BRANCHES) -> list[Any]:
    """Just these, where `turnout compile` would build every combination of their values."""
    definition = definition_of(kernel)
    assert definition is not None
    axes = definition.signature.axes
    found = []
    for product in read_sets([{"arch": tuple(Branch)} | each for each in sets], axes):
        only = [f"{name}={','.join(map(str, values))}" for name, values in product.items()]
        found += [variant for variant in Selection(only=only).variants(axes) if variant not in found]
    return [(definition.trace(arch, choice), choice) for arch, choice in found if arch in branches]


def build(folder: Path, wanted: dict[tn.Kernel, Sets], branches: Sequence[Branch]) -> None:
    """Adds those variants of each kernel to the bundle in a folder."""
    for kernel, sets in wanted.items():
        definition = definition_of(kernel)
        assert definition is not None
        destination = Destination(folder, where_defined(definition), describe_interface(definition))
        if traced := variants(kernel, sets, branches):
            compiled, _ = compile_all(traced, job_count(None))
            destination.add(compiled, [], {})
