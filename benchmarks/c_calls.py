"""Measures the host's CPU time for a call of an exported kernel, against a driver that does no work.

A time includes filling in the tensors and the options, and leaves out what a real driver takes to encode and to launch.
Exits with 1 if a warm call misses its target.
"""

import argparse
import importlib.metadata
import platform
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.kernels.attention import attention
from turnout.kernels.gemm import gemm
from turnout.kernels.rows.norms import rms_norm
from turnout.runtime.bundle import Bundle
from turnout.tools.cli import measured
from turnout.tools.export.folder import export

HERE = Path(__file__).parent
TARGET_S = 1e-6
WAYS = {"same": "the same tensors", "addresses": "new addresses", "sizes": "new sizes, which is no warm call"}
_PAGED = {"varlen": True, "paged_kv": "boxes", "pack_gqa": True}
_ROW = {"align": 16, "width": 4096, "warps": 4}
VARIANTS: dict[tn.Kernel, measured.Sets] = {
    rms_norm: [{"dtype": "bf16", "weight_dtype": "bf16", "residual_dtype": "none", **_ROW}],
    gemm: [{"dtype": "bf16", "a_major": "k", "b_major": "k", "size": "large"}],
    attention: [{"dtype": "bf16", "head_dim": 128, "mask": "causal", **_PAGED}],
}


def build(folder: Path) -> Path:
    measured.build(folder / "bundle", VARIANTS, [Branch.sm90])
    export(Bundle(folder / "bundle"), folder)
    package = importlib.metadata.distribution("nvidia-cuda-runtime-cu12")
    headers = str(package.locate_file("nvidia/cuda_runtime/include"))
    driver, program = folder / "libcuda.so.1", folder / "c_calls"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", HERE / "null_driver.c", "-o", driver], check=True)
    sources = [HERE / "c_calls.c", *folder.glob("*.c"), driver]
    subprocess.run(["cc", "-O2", "-I", folder, "-I", headers, *sources, "-lm", "-pthread", "-o", program], check=True)
    return program


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        printed = subprocess.run([build(Path(folder))], check=True, stdout=subprocess.PIPE, text=True).stdout
    print(f"{platform.machine()}, the median of each call's rounds")
    missed = False
    for kernel, way, *rounds in (line.split("\t") for line in printed.splitlines()):
        seconds = statistics.median(map(float, rounds))
        verdict = "" if way == "sizes" else f"{'OVER' if seconds > TARGET_S else 'within'} {TARGET_S * 1e6:.0f} us"
        missed |= verdict.startswith("OVER")
        print(f"{seconds * 1e6:5.2f} us {verdict:<12} {kernel}, on {WAYS[way]}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
