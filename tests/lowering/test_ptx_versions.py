"""PTX has the lowest version that its text needs, as the assembler of CUDA 12.8 judges. Triton comes with that."""

import importlib.metadata
import re
import subprocess

import pytest
from attention_variants import PLAIN
from backward_variants import PLAIN_BACKWARD

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.kernels.attention import attention
from turnout.kernels.attention.backward import attention_backward
from turnout.kernels.gemm import gemm
from turnout.kernels.rows.softmax import softmax
from turnout.lowering.driver.build import lower_variant
from turnout.lowering.driver.ptx_versions import OLDEST, with_lowest_version

PTXAS = importlib.metadata.distribution("triton").locate_file("triton/backends/nvidia/bin/ptxas")
VERSIONS = ["7.8", "8.0", "8.1", "8.2", "8.3", "8.4", "8.5", "8.6", "8.7"]
GEMM = {"dtype": tn.bf16, "a_major": "k", "b_major": "k", "size": "large"}
BACKWARD = PLAIN_BACKWARD | {"mask": "causal"}


def assembles(ptx, version, folder):
    target = re.search(r"\.target (\w+)", ptx)[1]
    (folder / "kernel.ptx").write_text(re.sub(r"\.version \S+", f".version {version}", ptx))
    command = [PTXAS, "-O0", "-arch", target, "kernel.ptx"]
    return subprocess.run(command, cwd=folder, capture_output=True).returncode == 0


def assert_lowest(ptx, folder):
    version = re.search(r"\.version (\S+)", ptx)[1]
    assert assembles(ptx, version, folder)
    assert version == "{}.{}".format(*OLDEST) or not assembles(ptx, VERSIONS[VERSIONS.index(version) - 1], folder)
    return version


@pytest.mark.parametrize(
    ("kernel", "arch", "choice", "versions"),
    [
        (gemm, Branch.sm80, GEMM, ["7.8"]),
        (attention, Branch.sm86, PLAIN, ["7.8"]),
        (attention_backward, Branch.sm86, BACKWARD, ["7.8"] * 4),
        (softmax, Branch.sm90, {"dtype": tn.bf16, "align": 16, "width": 65536, "warps": 16, "split": False}, ["8.0"]),
        (gemm, Branch.sm90, GEMM, ["8.6"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_shipped_kernels(kernel, arch, choice, versions, tmp_path):
    compiled = lower_variant(definition_of(kernel).trace(arch, choice), choice).compile()
    assert [assert_lowest(files["ptx"].decode(), tmp_path) for files in compiled.files] == versions


@pytest.mark.parametrize(
    ("parameter_bytes", "body", "version"),
    [
        (8, "red.global.add.v4.f32 [a], {f, f, f, f};", "8.1"),
        (4352, "", "8.0"),
        (4360, "", "8.1"),
        (8, ".reg .b128 wide; ld.global.b128 wide, [a];", "8.3"),
    ],
)
def test_rarer_features(parameter_bytes, body, version, tmp_path):
    entry = f".entry test(.param .align 8 .b8 p[{parameter_bytes}]) {{ .reg .b64 a; .reg .f32 f; {body} }}"
    ptx = f".version 8.8\n.target sm_90a\n.address_size 64\n{entry}\n"
    assert assert_lowest(with_lowest_version(ptx, parameter_bytes), tmp_path) == version
