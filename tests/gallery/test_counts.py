"""`benchmarks/gallery.py` counts what it says, and the kernels that memory bounds stay as short as Triton's."""

import runpy
import subprocess
import sys

import pytest
from checkout import ROOT

SCRIPT = ROOT / "benchmarks/gallery.py"
WIDE_LOAD, WIDE_STORE = "LDG.E.128 R4, [R2]", "STG.E.128 [R2], R4"
WITH_AN_EDGE = [
    "BRA 0x30 @P0",
    WIDE_LOAD,
    "BRA 0x50",
    "LDG.E.64 R4, [R2]",
    "LDG.E.64 R6, [R2+0x8]",
    "EXIT @P1",
    WIDE_STORE,
    "EXIT",
]


@pytest.mark.parametrize(("loaded", "stored", "length"), [(16, 0, 4), (16, 16, 6)])
def test_the_shortest_way_skips_no_access_that_it_must_make(loaded, stored, length, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    code = {16 * n: text for n, text in enumerate(WITH_AN_EDGE)}
    way = runpy.run_path(str(SCRIPT))["_shortest_way"](code, [range(0, 16 * len(code), 16)], loaded, stored)
    assert len(way) == length and (WIDE_STORE in way) == bool(stored)


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["cross_entropy", "dropout", "embedding_gradient", "histogram", "rotary", "top_p", "transpose_fp8"]
)
def test_no_more_instructions_than_triton_and_no_spill(name):
    done = subprocess.run([sys.executable, SCRIPT, name], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count(" ok\n") >= 2, done.stdout + done.stderr


@pytest.mark.long
def test_on_sm90_gemm_and_attention_have_no_more_instructions_than_in_triton():
    done = subprocess.run([sys.executable, SCRIPT.with_name("loops.py")], capture_output=True, text=True)
    verdicts = [line.split()[-1] for line in done.stdout.splitlines() if " sm90 " in line]
    assert verdicts == ["ok"] * 6, done.stdout + done.stderr
