"""The unmasked main loops are as tight as those of hand-written CuTe schedules, at the same tiles."""

import runpy

import pytest
from attention_variants import LATENT, PLAIN
from backward_variants import PLAIN_BACKWARD
from checkout import ROOT
from rescheduled import rescheduled

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.kernels.attention import attention
from turnout.kernels.attention.backward import attention_backward
from turnout.kernels.gemm import gemm
from turnout.kernels.mamba.chunk_scan import mamba_chunk_scan
from turnout.lowering.driver.build import lower_variant
from turnout.lowering.reports.main_loops import main_loops, opcodes

HMMA = "HMMA.16816.F32.BF16"


def hgmma(columns):
    return f"HGMMA.64x{columns}x16.F32.BF16"


# The hand-written loop's SASS instructions, its kernel's spilled bytes, and its matrix instructions.
GEMMS = [
    (Branch.sm90, (128, 256, 64), (1, 1), 70, 0, {hgmma(256): 4}),
    (Branch.sm90, (128, 256, 64), (2, 1), 109, 0, {hgmma(256): 4}),
    (Branch.sm80, (128, 256, 64), (1, 1), 257, 0, {HMMA: 128}),
    (Branch.sm86, (128, 128, 64), (1, 1), 268, 0, {HMMA: 128}),
]
ATTENTIONS = [
    (Branch.sm90, 64, "none", (192, 128), 430, 0, {hgmma(128): 4, hgmma(64): 8}),
    (Branch.sm90, 64, "causal", (192, 128), 421, 0, {hgmma(128): 4, hgmma(64): 8}),
    (Branch.sm90, 128, "none", (128, 128), 490, 0, {hgmma(128): 16}),
    (Branch.sm90, 128, "causal", (128, 128), 496, 0, {hgmma(128): 16}),
    (Branch.sm90, 256, "none", (128, 64), 442, 0, {hgmma(64): 16, hgmma(256): 4}),
    (Branch.sm90, 256, "causal", (128, 64), 457, 0, {hgmma(64): 16, hgmma(256): 4}),
    (Branch.sm80, 64, "none", (128, 128), 1146, 48, {HMMA: 256}),
    (Branch.sm80, 64, "causal", (128, 128), 1156, 40, {HMMA: 256}),
    (Branch.sm80, 128, "none", (128, 64), 993, 56, {HMMA: 256}),
    (Branch.sm80, 128, "causal", (128, 64), 982, 56, {HMMA: 256}),
    (Branch.sm86, 128, "none", (128, 128), 826, 0, {HMMA: 256}),
    (Branch.sm86, 128, "causal", (128, 128), 826, 0, {HMMA: 256}),
]
# The same loops, compiled from a source that has no other axes. An axis that is off must cost nothing.
# On sm80, two or three of these test v's own head size, which is a run-time value even with `v_head_dim` off.
WITH_NO_OTHER_AXES = [420, 422, 472, 474, 419, 423, 1178, 1178, 945, 947, 844, 844]


def assert_tight(kernel, arch, choice, tile, instructions, spilled, matrix, number=0):
    program = definition_of(kernel).trace(arch, {"dtype": tn.bf16, **choice})
    compiled = lower_variant(program, choice).compile()
    launch, files = compiled.variant.launches[number], compiled.files[number]
    loop = opcodes(min(main_loops(files["cubin"]), key=len))
    print(f"{program.name} {arch} {choice}: {loop.total()} instructions, {launch.spilled_bytes} bytes spilled")
    assert program.schedule.tile == tile
    assert {opcode: count for opcode, count in loop.items() if "MMA" in opcode} == matrix
    assert loop.total() <= instructions + max(0.05 * instructions, 16)
    assert launch.spilled_bytes <= spilled
    assert launch.notices == []
    return loop.total()


@pytest.mark.parametrize("row", GEMMS, ids=lambda row: f"{row[0]}-cluster{row[2][0]}")
def test_gemm(row):
    arch, tile, cluster, *reference = row
    assert_tight(
        rescheduled(gemm, cluster=cluster),
        arch,
        {"a_major": "k", "b_major": "k", "size": "large"},
        tile,
        *reference,
    )


@pytest.mark.parametrize("row", ATTENTIONS, ids=lambda row: "-".join(map(str, row[:3])))
def test_attention(row):
    arch, head_dim, mask, *reference = row
    count = assert_tight(attention, arch, PLAIN | {"head_dim": head_dim, "mask": mask}, *reference)
    assert count <= WITH_NO_OTHER_AXES[ATTENTIONS.index(row)]


@pytest.mark.parametrize(
    ("axes", "extra"),
    [({"mask": "local"}, 0), ({"varlen": True}, 0), ({"dtype": tn.e4m3}, 0), ({"softcap": True}, 2 * 64)],
    ids=["local", "varlen", "fp8", "softcap"],
)
def test_an_axis_adds_only_its_own_arithmetic(axes, extra):
    """A thread holds 64 scores, and a cap is a product and a tanh for each."""
    matrix = {"QGMMA.64x128x32.F32.E4M3.E4M3": 8} if "dtype" in axes else {hgmma(128): 16}
    assert_tight(attention, Branch.sm90, PLAIN | axes, (128, 128), 490 + extra, 0, matrix)


@pytest.mark.parametrize(("head_dim", "unpromoted"), [(64, 403), (96, 419), (192, 489), (256, 530)])
def test_adding_fp8_sums_into_f32_costs_attention_almost_no_instructions(head_dim, unpromoted):
    """Each addition takes the place of a rescale's product. Only at 256 does the output go in slices."""
    choice = PLAIN | {"dtype": tn.e4m3, "head_dim": head_dim}
    compiled = lower_variant(definition_of(attention).trace(Branch.sm90, choice), choice).compile()
    (launch,), loop = compiled.variant.launches, min(main_loops(compiled.files[0]["cubin"]), key=len)
    print(f"attention in FP8, head size {head_dim}: {len(loop)} instructions")
    assert len(loop) <= unpromoted + 8
    assert (launch.spilled_bytes, launch.notices) == (0, [])


@pytest.mark.parametrize("head_dim", [96, 192])
@pytest.mark.parametrize("mask", ["none", "causal"])
@pytest.mark.long
def test_the_other_head_sizes_neither_spill_nor_serialise_on_sm90(head_dim, mask):
    choice = PLAIN | {"dtype": tn.f16, "head_dim": head_dim, "mask": mask}
    (launch,) = lower_variant(definition_of(attention).trace(Branch.sm90, choice), choice).compile().variant.launches
    assert (launch.spilled_bytes, launch.notices) == (0, [])


@pytest.mark.parametrize(
    ("axes", "tile", "instructions", "matrix"),
    [
        ({"head_dim": 192, "v_head_dim": 128, "mask": "causal"}, (128, 128), 485, {hgmma(128): 20}),
        ({"head_dim": 512, "mask": "causal"}, (64, 64), 397, {hgmma(32): 32, hgmma(256): 4}),
        (LATENT, (64, 64), 460, {hgmma(32): 36, hgmma(256): 4}),
    ],
    ids=["192-with-128", "512", "latent"],
)
@pytest.mark.long(but="192")
def test_the_loops_of_wide_heads_do_not_grow(axes, tile, instructions, matrix):
    main_launch = 1 if axes.get("split") else 0  # The launch that weighs the sequences comes first.
    assert_tight(attention, Branch.sm90, PLAIN | axes, tile, instructions, 0, matrix, main_launch)


def test_a_user_s_own_attention_is_as_tight():
    example = runpy.run_path(str(ROOT / "examples/flash_attention.py"))["attention"]
    choice = {"head_dim": 128, "causal": True}
    assert_tight(example, Branch.sm90, choice, (128, 128), 496, 0, {hgmma(128): 16})


@pytest.mark.parametrize(("mask", "instructions"), [("none", 416), ("causal", 423)])
def test_attention_s_backward_pass(mask, instructions):
    choice = PLAIN_BACKWARD | {"mask": mask}
    matrix = {hgmma(64): 24, hgmma(128): 8}
    assert_tight(attention_backward, Branch.sm90, choice, (128, 64), instructions, 0, matrix, number=1)


@pytest.mark.long
@pytest.mark.parametrize(
    ("arch", "axes"),
    [
        (Branch.sm90, {"mask": "local", "softcap": True, "varlen": True}),
        (Branch.sm90, {"mask": "causal", "deterministic": "turns"}),
        (Branch.sm80, {"mask": "causal"}),
        (Branch.sm80, {"head_dim": 64}),
        (Branch.sm86, {"head_dim": 96}),
        (Branch.sm86, {"head_dim": 192}),
    ],
    ids=str,
)
def test_the_backward_loops_do_not_spill(arch, axes):
    choice = PLAIN_BACKWARD | axes
    program = definition_of(attention_backward).trace(arch, {"dtype": tn.bf16, **choice})
    loops = main_loops(lower_variant(program, choice).compile().files[1]["cubin"])
    assert loops and not any({"LDL", "STL"} & opcodes(loop).keys() for loop in loops)


QMMA = "QMMA.16832.F32.E4M3.E4M3"


@pytest.mark.parametrize(
    ("kernel", "arch", "choice", "tile", "instructions", "spilled", "matrix"),
    [
        (attention, Branch.sm89, PLAIN | {"dtype": tn.e4m3}, (128, 64), 530, 0, {QMMA: 64}),
        (attention, Branch.sm120, PLAIN | {"dtype": tn.e4m3}, (128, 128), 803, 0, {QMMA: 128}),
        (attention, Branch.sm120, PLAIN, (128, 128), 1026, 32, {HMMA: 256}),
        (gemm, Branch.sm120, {"a_major": "k", "b_major": "k", "size": "large"}, (128, 128, 64), 168, 0, {HMMA: 64}),
    ],
    ids=["sm89-fp8", "sm120-fp8", "sm120", "sm120-gemm"],
)
@pytest.mark.long(but="gemm")
def test_the_later_cards_loops_do_not_grow(kernel, arch, choice, tile, instructions, spilled, matrix):
    """There is no hand-written loop to hold these against, so the counts are their own."""
    assert_tight(kernel, arch, choice, tile, instructions, spilled, matrix)


@pytest.mark.parametrize(
    ("arch", "state_dim", "packed", "instructions"),
    [(Branch.sm90, 128, False, 1000), (Branch.sm90, 128, True, 1100)]
    + [
        pytest.param(*row, marks=pytest.mark.long)
        for row in [(Branch.sm90, 256, False, 1250), (Branch.sm80, 128, True, 1650)]
    ],
)
def test_the_chunk_scan_s_loops_neither_grow_nor_spill(arch, state_dim, packed, instructions):
    choice = dict.fromkeys(("dtype", "dt_dtype", "skip_dtype", "bias_dtype"), tn.bf16)
    choice |= {"state_dim": state_dim, "packed": packed}
    compiled = lower_variant(definition_of(mamba_chunk_scan).trace(arch, choice), choice).compile()
    summary, scan = (opcodes(loop) for files in compiled.files for loop in main_loops(files["cubin"]))
    print(f"chunk scan {arch} {state_dim} packed={packed}: {summary.total()} and {scan.total()} instructions")
    assert summary.total() <= instructions / 4
    assert scan.total() <= instructions
    assert not any(loop["LDL"] or loop["STL"] for loop in (summary, scan))
    assert not any(launch.notices for launch in compiled.variant.launches)
