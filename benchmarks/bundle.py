"""Builds a bundle of the variants that the GPU tests and the benchmarks run. It needs no GPU."""

import argparse
import sys
from pathlib import Path

from calls import blend

import turnout as tn
from turnout.cli.measured import MEASURED, Sets, build
from turnout.kernels.attention import attention
from turnout.kernels.attention_backward import attention_backward
from turnout.kernels.gemm import gemm
from turnout.kernels.mamba_chunk_scan import mamba_chunk_scan
from turnout.kernels.mamba_selective_scan import selective_scan
from turnout.kernels.mamba_state_update import selective_state_update
from turnout.kernels.norms import layer_norm, rms_norm
from turnout.kernels.rows import SHAPES
from turnout.kernels.rows_backward import norm_backward, softmax_backward
from turnout.kernels.softmax import softmax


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
    mamba = dict.fromkeys(("dtype", "skip_dtype", "bias_dtype"), "bf16")
    single = {"skip_dtype": "f32", "bias_dtype": "f32", "dtype": "bf16", "mixer_dtype": "bf16"}
    more: dict[tn.Kernel, Sets] = {
        gemm: [{}],
        blend: [{}],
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
        mamba_chunk_scan: [mamba | {"dt_dtype": "bf16", "state_dim": (64, 128, 256), "packed": (False, True)}],
        selective_scan: [single | {"strided": (False, True)}],
        selective_state_update: [
            mamba | {"dt_dtype": "bf16", "mixer_dtype": "bf16", "state_dtype": ("bf16", "f32"), "state_dim": (16, 128)}
        ],
    }
    return {kernel: [*more.get(kernel, ()), *MEASURED.get(kernel, ())] for kernel in MEASURED | more}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    build(parser.parse_args().folder, tested())


if __name__ == "__main__":
    main()
