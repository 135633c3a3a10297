"""A small variant of every shipped kernel passes `turnout check` on the branches that are built only on request."""

import itertools

import pytest
from bundles.building import command

from turnout.dsl.arch import DEFAULT_BRANCHES, Branch
from turnout.dsl.switches import spell
from turnout.tools.cli.targets import find_target, shipped_kernels

LATER_BRANCHES = [branch for branch in Branch if branch not in DEFAULT_BRANCHES]
ROWS = {"width": 1024, "warps": 4}
# An axis that a sample does not name is off, or has its first value.
SAMPLES = {
    "gemm": {"size": "small"},
    "gemm, transposed": {"a_major": "m", "b_major": "n"},
    "gemm, split": {"size": "split"},
    "batched_gemm": {"size": "small"},
    "causal_conv1d": {"width": 4, "stateful": True},
    "causal_conv1d_backward": {"width": 4, "packed": True},
    "causal_conv1d_update": {"width": 4},
    "gated_norm": {"width": 1024, "gate": "before"},
    "gated_norm_backward": {"width": 1024, "gate": "before"},
    "attention": {"mask": "causal"},
    "attention, FP8": {"dtype": "e4m3"},
    "attention, FP8 with V in columns": {"dtype": "e4m3", "v_colmajor": True, "head_dim": 128, "mask": "causal"},
    "attention, a cache": {"varlen": True, "paged_kv": "boxes", "append_kv": True, "pack_gqa": True, "split": True},
    "attention_backward": {"mask": "causal"},
    "attention_backward, packed": {"dtype": "bf16", "varlen": True},
    "attention_biased": {},
    "attention_backward_biased_learned": {"learns_bias": True},
    "attention_sloped": {"dropout": 8},
    "attention_backward_sloped": {"dropout": 16},
    "attention_combine": {},
    "mamba_chunk_scan": {"state_dim": 64},
    "mamba_chunk_scan_backward": {"state_dim": 64},
    "selective_scan": {},
    "selective_scan_backward": {},
    "selective_state_update": {},
    "softmax": ROWS,
    "softmax_backward": {"width": 1024},
    "rms_norm": ROWS,
    "layer_norm": ROWS,
    "norm_backward": {"width": 1024},
}
IN_EVERY_RUN = [("gemm", Branch.sm120)]


def kernel_of(sample):
    return sample.partition(",")[0]


def cases():
    for sample, branch in itertools.product(SAMPLES, LATER_BRANCHES):
        marks = [] if (sample, branch) in IN_EVERY_RUN else [pytest.mark.long]
        yield pytest.param(sample, branch, id=f"{branch}-{sample}", marks=marks)


def test_each_shipped_kernel_has_a_sample():
    assert set(map(kernel_of, SAMPLES)) == shipped_kernels().keys()


@pytest.mark.parametrize(("sample", "branch"), list(cases()))
def test_no_fault_is_found(sample, branch):
    axes = find_target(kernel_of(sample)).signature.axes
    plain = {name: axis.values[0] if axis.off is None else axis.off for name, axis in axes.items()}
    only = ",".join(f"{name}={spell(value)}" for name, value in (plain | SAMPLES[sample]).items())
    status, out, err = command(f"check {kernel_of(sample)} --arch {branch} --only {only} -j 1")
    assert status == 0 and "1 variant\n" in out and "cases pass" in out, out + err
