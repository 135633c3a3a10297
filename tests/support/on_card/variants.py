"""The variants that the GPU tests run, for the card kit's bundle.

An axis that a set leaves out is off, and a set that names no `arch` is for every branch that the kit has.
"""

from attention_variants import covering, sample
from problems import flex
from problems.fp8_product import fp8_product
from problems.rows import ON_CARDS

from turnout.dsl.arch import DEFAULT_BRANCHES, Branch
from turnout.kernels.attention import attention
from turnout.kernels.attention.alibi import attention_backward_sloped, attention_sloped
from turnout.kernels.attention.backward import attention_backward
from turnout.kernels.attention.biased import attention_biased
from turnout.kernels.attention.biased_backward import attention_backward_biased_learned
from turnout.kernels.attention.combine import attention_combine
from turnout.kernels.conv.backward import causal_conv1d_backward
from turnout.kernels.conv.forward import causal_conv1d
from turnout.kernels.conv.update import causal_conv1d_update
from turnout.kernels.gemm import gemm
from turnout.kernels.gemm.batched import batched_gemm
from turnout.kernels.gemm.sizes import STEPS_OF_32
from turnout.kernels.mamba.chunk_backward.kernel import mamba_chunk_scan_backward
from turnout.kernels.mamba.chunk_scan import mamba_chunk_scan
from turnout.kernels.mamba.selective_backward import selective_scan_backward
from turnout.kernels.mamba.selective_scan import selective_scan
from turnout.kernels.mamba.state_update import selective_state_update
from turnout.kernels.rows.axes import picked
from turnout.kernels.rows.backward import norm_backward, softmax_backward
from turnout.kernels.rows.gated import gated_norm
from turnout.kernels.rows.gated_backward import gated_norm_backward
from turnout.kernels.rows.norms import layer_norm, rms_norm
from turnout.kernels.rows.softmax import softmax
from turnout.tools.cli.measured import WITH_FP8

CAUSAL = {"dtype": "bf16", "head_dim": 128, "mask": "causal"}
RAGGED = {"dtype": "bf16", "head_dim": 128, "varlen": True}
MODEL = CAUSAL | {"head_dim": 64}
DROPPING = {"dtype": "bf16", "head_dim": 128, "dropout": 8}
WITH_DROPOUT = [MODEL | {"dropout": 8}, CAUSAL | {"dropout": 16}]
SPARSE = {"dtype": "bf16", "head_dim": 128, "sparse": True}
ROW = {"dtype": "bf16", "align": 16, "width": 4096}
VOCABULARY = ROW | {"width": 131072}
NORM = ROW | {"weight_dtype": "bf16", "residual_dtype": "none"}
MAMBA = dict.fromkeys(("dtype", "dt_dtype", "skip_dtype", "bias_dtype"), "bf16")
SCAN = {"dtype": "bf16", "mixer_dtype": "bf16", "skip_dtype": "f32", "bias_dtype": "f32"}
UPDATE = MAMBA | {"mixer_dtype": "bf16"}
CONV = {"dtype": "bf16", "weight_dtype": "bf16", "width": 4}
MAMBA2_CONV = CONV | {"major": "channels", "align": 16}
CONVS = [MAMBA2_CONV, MAMBA2_CONV | {"packed": True}, CONV | {"major": "time", "align": 2, "stateful": True}]
GATED = {"dtype": "bf16", "weight_dtype": "bf16", "align": 16, "width": 1024, "gate": "before"}


def quick():
    """Those of the tests that are marked `first` or `quick`. Some calls take a fallback here."""
    return {
        gemm: [{"dtype": "bf16", "a_major": "k", "b_major": "k", "size": ("large", "medium", "small", "split")}],
        attention: [
            CAUSAL,
            MODEL,
            MODEL | {"pack_gqa": True, "split": True},
            MODEL | {"arch": "sm90", "short": True, "pack_gqa": True, "split": (False, True)},
            {"arch": WITH_FP8, "dtype": "e4m3", "head_dim": 128},
            *({"arch": arch, **sample(arch)} for arch in DEFAULT_BRANCHES),
        ],
        attention_backward: [CAUSAL],
        attention_biased: [{"dtype": "bf16", "head_dim": 128, "bias_dtype": "bf16"}],
        attention_combine: [{"dtype": "f32"}],
        softmax: [ROW | {"warps": 4}],
        rms_norm: [NORM | {"warps": 4}],
        layer_norm: [NORM | {"warps": 4}],
        softmax_backward: [ROW],
        causal_conv1d: [MAMBA2_CONV],
        gated_norm: [GATED],
        norm_backward: [NORM],
        mamba_chunk_scan: [MAMBA | {"state_dim": 128}],
        selective_scan: [SCAN],
        selective_state_update: [UPDATE | {"state_dtype": "f32", "state_dim": 128}],
        fp8_product: [{"arch": WITH_FP8, "promoted": True}, {"arch": WITH_FP8, "columns": 128}],
    }


def others():
    """What the rest of the tests need as well."""
    rows = [
        {"arch": arch, "dtype": dtype, "align": 2 if odd else 16, **picked(Branch[arch].arch, 1024, width)}
        for arch, width, odd, dtype in ON_CARDS
    ]
    norms = [row | dict.fromkeys(("weight_dtype", "residual_dtype"), row["dtype"]) for row in rows]
    with_residual = NORM | {"residual_dtype": "bf16"}
    return {
        gemm: [
            {"size": ("large", "medium", "small", "split")},
            {"dtype": "bf16", "size": "stream"},
            {"arch": "sm90", "dtype": "bf16", "a_major": "k", "b_major": "k"},
            {"arch": "sm90", "dtype": "bf16", "a_major": "m", "b_major": "n", "size": STEPS_OF_32},
        ],
        attention: [
            {"dtype": ("f16", "bf16"), "mask": ("none", "causal")},
            {"arch": WITH_FP8, "dtype": "e4m3"},
            RAGGED | {"mask": ("none", "causal")},
            RAGGED | {"paged_kv": "boxes", "append_kv": True, "pack_gqa": True, "split": (False, True)},
            MODEL | {"arch": "sm90", "short": True, "split": (False, True)},
            *({"arch": arch, **choice} for arch in Branch for choice in covering(arch)),
            *WITH_DROPOUT,
        ],
        attention_backward: [
            {"dtype": "bf16", "head_dim": (64, 128, 256), "mask": ("none", "causal")},
            RAGGED | {"mask": "causal"},
            CAUSAL | {"deterministic": "turns"},
            CAUSAL | {"head_dim": 192, "v_head_dim": 128},
            CAUSAL | {"head_dim": 64, "v_head_dim": 256},
            CAUSAL | {"head_dim": 512, "deterministic": True},
            *WITH_DROPOUT,
        ],
        softmax: [
            *rows,
            VOCABULARY | {"arch": "sm90", "warps": 4},
            VOCABULARY | {"arch": "sm80", "warps": 16, "split": True},
        ],
        attention_backward_biased_learned: [
            {"dtype": "bf16", "head_dim": 128, "bias_dtype": "bf16", "learns_bias": True}
        ],
        attention_sloped: [DROPPING],
        attention_backward_sloped: [DROPPING],
        flex.FORWARD: [SPARSE | {"split": (False, True)}],
        flex.BACKWARD: [SPARSE],
        batched_gemm: [{"dtype": "bf16", "a_major": "k", "b_major": "k", "size": ("large", "small")}],
        causal_conv1d: CONVS,
        causal_conv1d_backward: CONVS,
        causal_conv1d_update: [CONV | {"state_dtype": "bf16", "state_major": "time"}],
        gated_norm_backward: [GATED],
        rms_norm: norms,
        layer_norm: [*norms, with_residual | {"warps": 4}],
        norm_backward: [with_residual | {"centred": True}],
        mamba_chunk_scan: [MAMBA | {"state_dim": (64, 128, 256), "packed": (False, True)}],
        mamba_chunk_scan_backward: [
            MAMBA | {"state_dim": 128},
            MAMBA | {"state_dim": 64, "packed": True, "gated": True},
            MAMBA | {"arch": ("sm80", "sm90"), "state_dim": 256},
        ],
        selective_scan: [SCAN | {"strided": True}],
        selective_scan_backward: [SCAN | {"state_dim": 32}],
        selective_state_update: [UPDATE | {"state_dtype": "bf16", "state_dim": 16}],
    }
