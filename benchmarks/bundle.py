"""Builds the bundle that speed.py needs, and with --tests the one that `pytest -m gpu` needs too. It needs no GPU."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from calls import blend

import turnout as tn
from turnout._interface import describe_interface
from turnout._kernel import definition_of, is_shipped
from turnout.cli.jobs import compile_all
from turnout.dsl.selection import Selection, read_sets
from turnout.kernels.attention import attention
from turnout.kernels.attention_backward import attention_backward
from turnout.kernels.gemm import gemm
from turnout.kernels.mamba_chunk_scan import mamba_chunk_scan
from turnout.kernels.mamba_selective_scan import selective_scan
from turnout.kernels.mamba_state_update import selective_state_update
from turnout.kernels.norms import layer_norm, rms_norm
from turnout.kernels.rows import PICKED, SHAPES
from turnout.kernels.rows_backward import norm_backward, softmax_backward
from turnout.kernels.softmax import softmax
from turnout.lowering.toolchain import TOOLCHAIN
from turnout.runtime.manifest import Built
from turnout.runtime.writing import write_bundle

Sets = list[dict[str, Any]]

_HOPPER: dict[str, Any] = {"arch": "sm90", "dtype": "bf16", "head_dim": 128}
_FEATURES: Sets = [
    {"mask": "local"},
    {"paged_kv": ("boxes", "rows")},
    {"varlen": True, "append_kv": (False, True)},
    *({axis: True} for axis in ("softcap", "split", "pack_gqa", "cluster")),
    {"dtype": "e4m3", "head_dim": (128, 256), "v_colmajor": (False, True)},
    {"varlen": True, "pack_gqa": True, "split": (False, True), "paged_kv": (False, "boxes", "rows")},
]
_ROWS: Sets = [shape | {"arch": "sm90", "dtype": "bf16", "align": 16} for shape in PICKED]
_NORMS: Sets = [shape | {"weight_dtype": "bf16", "residual_dtype": "none"} for shape in _ROWS]
_MAMBA = dict.fromkeys(("dtype", "skip_dtype", "bias_dtype"), "bf16")
MEASURED: dict[tn.Kernel, Sets] = {
    gemm: [{"dtype": "bf16", "a_major": "k", "b_major": "k"}],
    attention: [{"dtype": "bf16", "head_dim": (64, 128, 256), "mask": ("none", "causal")}]
    + [_HOPPER | feature for feature in _FEATURES],
    attention_backward: [{"dtype": "bf16", "head_dim": (64, 128), "mask": ("none", "causal")}],
    blend: [{}],
    softmax: _ROWS,
    rms_norm: _NORMS,
    layer_norm: _NORMS,
    mamba_chunk_scan: [_MAMBA | {"arch": "sm90", "dt_dtype": "bf16", "state_dim": 128}],
}


def tested() -> dict[tn.Kernel, Sets]:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from attention_variants import covering  # type: ignore[import-not-found]
    from row_problems import ON_CARDS  # type: ignore[import-not-found]

    pairs = [{"arch": arch, **choice} for arch in tn.Arch for choice in covering(arch)]
    plain = {"dtype": ("f16", "bf16"), "mask": ("none", "causal")}
    ragged = {"dtype": "bf16", "head_dim": 128, "varlen": True}
    growing = ragged | {"paged_kv": "boxes", "append_kv": True, "pack_gqa": True, "split": True}
    rows = [
        {"arch": arch, "dtype": dtype, "align": 2 if odd else 16, "width": width, "warps": SHAPES[width][0]}
        for arch, width, odd, dtype in ON_CARDS
    ]
    norms = [row | dict.fromkeys(("weight_dtype", "residual_dtype"), row["dtype"]) for row in rows]
    trained = {"dtype": "bf16", "align": 16, "width": 4096}
    weighted = trained | {"weight_dtype": "bf16", "residual_dtype": ("none", "bf16")}
    single = {"skip_dtype": "f32", "bias_dtype": "f32", "dtype": "bf16", "mixer_dtype": "bf16"}
    more: dict[tn.Kernel, Sets] = {
        gemm: [{}],
        attention: [plain, ragged, ragged | {"mask": "causal"}, growing, *pairs],
        attention_backward: [
            {"dtype": "bf16", "head_dim": (64, 128, 256), "mask": ("none", "causal")},
            ragged | {"mask": "causal"},
            {"dtype": "bf16", "head_dim": 128, "mask": "causal", "deterministic": True},
        ],
        softmax: [*rows, trained | {"warps": 4}],
        rms_norm: [*norms, weighted | {"warps": 4}],
        layer_norm: [*norms, weighted | {"warps": 4}],
        softmax_backward: [trained],
        norm_backward: [weighted | {"centred": (False, True)}],
        mamba_chunk_scan: [_MAMBA | {"dt_dtype": "bf16", "state_dim": (64, 128, 256), "packed": (False, True)}],
        selective_scan: [single | {"strided": (False, True)}],
        selective_state_update: [
            _MAMBA | {"dt_dtype": "bf16", "mixer_dtype": "bf16", "state_dtype": ("bf16", "f32"), "state_dim": (16, 128)}
        ],
    }
    return {kernel: [*more.get(kernel, ()), *MEASURED.get(kernel, ())] for kernel in MEASURED | more}


def variants(kernel: tn.Kernel, sets: Sets) -> list[Any]:
    """Just these, where `turnout compile` would build every combination of their values."""
    definition = definition_of(kernel)
    assert definition is not None
    axes = definition.signature.axes
    found = []
    for product in read_sets(sets, axes):
        only = [f"{name}={','.join(map(str, values))}" for name, values in product.items()]
        found += [variant for variant in Selection(only=only).variants(axes) if variant not in found]
    return [(definition.trace(arch, choice), choice) for arch, choice in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tests", action="store_true")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for kernel, sets in (tested() if options.tests else MEASURED).items():
        definition = definition_of(kernel)
        assert definition is not None
        compiled, _ = compile_all(variants(kernel, sets), min(os.cpu_count() or 1, 16))
        built = Built(
            describe_interface(definition),
            is_shipped(definition),
            [],
            [each.variant for each in compiled],
            {},
            TOOLCHAIN,
        )
        write_bundle(options.folder, built, [each.files for each in compiled])


if __name__ == "__main__":
    main()
