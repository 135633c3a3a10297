"""The library of exported kernels that the GPU tests call. Its variants are among those of the other tests."""

import shutil
import tempfile
from pathlib import Path

from exported.building import exported_library
from on_card.variants import CAUSAL

from turnout.kernels.attention import attention
from turnout.kernels.gemm import gemm
from turnout.tools.cli import measured

LIBRARY = "exported.so"  # In a kit it lies beside the bundle's folder.
VARIANTS = {gemm: [{"dtype": "bf16", "a_major": "k", "b_major": "k", "size": "large"}], attention: [CAUSAL]}


def build(library, branches):
    with tempfile.TemporaryDirectory() as scratch:
        measured.build(Path(scratch, "bundle"), VARIANTS, branches)
        return shutil.copy(exported_library(Path(scratch, "bundle"), Path(scratch, "c"), "-O2"), library)
