"""The printed IR, the verifier, and the emitted source."""

import inspect
import re
import runpy
import subprocess
import sys
from typing import Annotated

import numpy as np
import pytest
from attention_variants import PLAIN

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import DEFAULT_BRANCHES, Branch
from turnout.dsl.dtypes import f32, i32
from turnout.dsl.ir.expressions import Apply, Value, as_expr
from turnout.dsl.ir.printer import show
from turnout.dsl.ir.statements import Assign, Loop
from turnout.dsl.ir.verifier import verify
from turnout.kernels.attention import attention
from turnout.kernels.gemm import gemm
from turnout.lowering.driver.build import lower_variant

GEMM = {"dtype": tn.f16, "a_major": "k", "b_major": "k", "size": "large"}
ATTENTION = PLAIN | {"dtype": tn.bf16, "head_dim": 128, "mask": "causal"}


def lowered(kernel, arch, choice):
    return lower_variant(definition_of(kernel).trace(arch, choice), choice)


def source(kernel, arch, choice):
    return lowered(kernel, arch, choice).launches[0][1].source


def calls(code, function, names):
    body = code[code.index(f"def {function}(") :].partition("\n\n\n")[0]
    return re.findall(rf"(?<![\w])({'|'.join(names)})\(((?:\w_pipeline|\d)?)", body)


def test_the_ir_prints():
    @tn.kernel
    def row_sums(x: Annotated[tn.In, tn.f16, "m", 64], out: Annotated[tn.Out, tn.f32, "m"], scale: tn.f32):
        for (i,) in tn.tiles(x.shape[0]):
            with tn.when(i > 0):
                row = tn.load(x[i])
                tn.store(out[i], row.sum(axis=0)[0] * scale)

    assert show(definition_of(row_sums).trace(Branch.sm80, {})).splitlines() == [
        "kernel row_sums for sm80",
        "  tensor x: f16(m, 64):(x_stride0, 1) @16",
        "  tensor out: f32(m):(1) @16",
        "  m: i32 = extent(x, 0)",
        "  x_stride0: i64 = stride(x, 0)",
        "  x_address: i64 = address(x)",
        "  out_address: i64 = address(out)",
        "  scale: f32 = scalar(scale)",
        "  i: i32 = tiles((m), 1):",
        "    %1: boolean = i > 0",
        "    when(%1):",
        "      row: f16[64] = load(x[i, 0:+64], 'x')",
        "      %2: f32[64] = f32(row)",
        "      %3: f32[1] = reduce('add', %2, 0)",
        "      %4: f32 = rearrange(%3, ())",
        "      %5: f32 = %4 * scale",
        "      store(out[i], %5)",
    ]


def test_the_verifier_catches_a_broken_pass():
    a, b, index = Value("a", i32), Value("b", f32), Value("j", i32)
    define = Assign(a, as_expr(1))
    broken = {
        "read outside its scope": [Loop(index, as_expr(0), as_expr(2), body=[define]), Assign(Value("c", i32), a)],
        "defined twice": [define, Assign(a, as_expr(2))],
        "stands in two places": [define, define],
        "types or shapes disagree": [Assign(b, as_expr(1))],
        "add has operands that do not fit it": [define, Assign(b, Apply("add", (a, as_expr(1.0)), f32, ()))],
    }
    for fault, block in broken.items():
        with pytest.raises(tn.Error, match=f"invalid IR after a_pass .*{fault}"):
            verify(block, "a_pass")


def test_static_sizes_and_strides_cost_no_parameter():
    @tn.kernel
    def copy(x: Annotated[tn.In, tn.f32, 8, 128], y: Annotated[tn.Out, tn.f32, 128], unused: tn.i32):
        for _ in tn.tiles(1):
            tn.store(y, tn.load(x[0]))

    assert [value.name for value in lowered(copy, Branch.sm80, {}).launches[0][1].parameters] == [
        "x_address",
        "y_address",
    ]


def test_softmax_overlaps_the_previous_block_s_output_on_sm90():
    steps = calls(
        source(attention, Branch.sm90, ATTENTION),
        "compute",
        ["await_full", "start_wgmma", "wait_group", "release", "narrow"],
    )
    trip = [
        ("await_full", "k_pipeline"),
        ("start_wgmma", ""),
        ("await_full", "v_pipeline"),
        ("start_wgmma", ""),
        ("wait_group", "1"),
        ("release", "k_pipeline"),
        ("wait_group", "0"),
        ("release", "v_pipeline"),
        ("narrow", ""),
    ]
    assert steps[6:24] == trip * 2  # The masked loop, then the unmasked one, with no drain between them.


def test_the_producer_runs_keys_a_block_ahead_of_values():
    rings = [ring for _, ring in calls(source(attention, Branch.sm90, ATTENTION), "produce", ["expect_bytes"])]
    assert [ring[0] for ring in rings] == list("kq" + "kv" * 2 + "v")


@pytest.mark.parametrize("arch", list(DEFAULT_BRANCHES))
def test_emitted_source_cites_the_kernel_s_lines_and_names(arch):
    code = source(gemm, arch, GEMM)
    assert re.search(r"# matmul\.py:\d+  acc \+= tn\.load", code)
    assert "acc.fill(0.0)" in code and "for step in cutlass.range(" in code
    assert inspect.getfile(definition_of(gemm).function) not in code


def test_emitted_source_is_the_same_in_another_process():
    command = [sys.executable, "-m", "turnout", "emit", "attention", "--arch", "80", "--only", "dtype=bf16"]
    command += ["--only", "head_dim=128", "--only", "mask=causal"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == source(attention, Branch.sm80, ATTENTION)


def test_a_user_s_text_stays_text(capsys, tmp_path):
    """Each of these would end its comment, string or name, if it could."""
    text = '\'"""\\\n)]}{x}%s\r\u2028import os; os._exit(3) # \u00e9'
    source = f"""
@tn.kernel(schedule=tn.Schedule(depth={{TEXT: 1}}))
def na\u00efve(cute: Annotated[tn.InOut, tn.f32, TEXT, 8], *, kind: Annotated[str, tn.Switch("kind", "a'\\")#")]):
    {text!r}
    tn.require(cute.shape[0] > 0, TEXT)
    for (smem,) in tn.tiles(1):  # \f import os; os._exit(3)
        with tn.stage(TEXT):
            tn.store(cute.tiled(8)[smem], tn.shared(tn.load(cute.tiled(8)[smem], TEXT) + 1, TEXT))
        tn.print(TEXT, smem)
"""
    (path := tmp_path / "a\nimport os; os._exit(3) #.py").write_text(source, encoding="utf-8")
    kernel = runpy.run_path(str(path), {"tn": tn, "Annotated": Annotated, "TEXT": text})["na\u00efve"]
    kernel(x := np.zeros((3, 8), np.float32), kind="a'\")#")
    assert (x == 1).all() and capsys.readouterr().out == f"{text} 0\n"
