"""`turnout explain`, and the count of bank conflicts behind it."""

import re
from typing import Annotated

import numpy as np
import pytest
from attention_variants import PLAIN, covering, name_of
from bundles.building import command
from rescheduled import rescheduled

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.kernels.attention import attention
from turnout.lowering.analysis.bank_conflicts import ways
from turnout.lowering.pipeline import lower
from turnout.lowering.reports.waste import accumulator_copies, idle_lags

KERNEL = """
from typing import Annotated
import turnout as tn

BY_ROWS = tn.Layout((32, 32), (1, 32))  # Thread t holds row t.

@tn.kernel(schedule=tn.Schedule(warps=(1, 1), layouts={"held": %s}, register_layouts={"rows": BY_ROWS}))
def stage(x: Annotated[tn.In, tn.f32, 32, 32], y: Annotated[tn.Out, tn.f32, 32, 32]):
    for _ in tn.tiles(1):
        rows = tn.load(x)
        held = tn.shared(rows, name="held")
        tn.store(y, held)
"""


def explained(line, *paths):
    """The notes under each quoted line, and those of the whole launch under ''."""
    status, out, err = command(f"explain {line}", *paths)
    assert status == 0, err
    _, totals, *lines = out.split("\n\n")
    return {"": totals} | {re.match(r"\S+:\d+  (.*)", part)[1]: part for part in lines}


def under(notes, code):
    (found,) = (text for line, text in notes.items() if code in line)
    return found


@pytest.mark.parametrize(
    ("stride", "size", "expected"),
    [(4, 4, 1), (0, 4, 1), (2, 2, 1), (8, 4, 2), (128, 4, 32), (132, 4, 1), (8, 8, 1), (16, 16, 1), (128, 16, 8)],
)
def test_ways_of_a_strided_access(stride, size, expected):
    assert ways(np.arange(64) * stride, size) == expected


@pytest.mark.parametrize(
    ("layout", "store"),
    [
        ("tn.Layout((32, 32), (32, 1))", "16 bytes, 8-way bank conflict"),
        ("tn.Layout((32, 32), (36, 1))", "16 bytes, no bank conflict"),
        ("tn.Layout((32, 32), (34, 1))", "8 bytes, no bank conflict"),
        ("tn.Swizzle(3, 2, 3) @ tn.Layout((32, 32), (32, 1))", "16 bytes, no bank conflict"),
        ("tn.Swizzle(2, 2, 3) @ tn.Layout((32, 32), (32, 1))", "16 bytes, 2-way bank conflict"),
    ],
)
def test_stated_layouts_show_at_their_lines_with_their_conflicts(tmp_path, layout, store):
    (tmp_path / "mine.py").write_text(KERNEL % layout)
    notes = explained("{} --arch sm80", tmp_path / "mine.py")
    assert "registers: rows, f32 (32, 32), 32 a thread, layout (_32,_32):(_1,_32)" in under(notes, "tn.load(x)")
    assert f"move: shared store of {store}" in under(notes, "tn.shared(")
    assert "shared: held, f32" in under(notes, "tn.shared(")


def test_hopper_s_roles_and_waits():
    notes = explained("gemm --arch sm90")
    assert "producer: thread 0, up to 24 registers\n  compute: threads 128 to 383, up to 240" in notes[""]
    assert "shared: 229,440 of 232,448 bytes" in notes[""]
    for note in ("shared: b, f16, 4 x 32,768 bytes", "producer wait: until", "TMA load of a", "matmul: wgmma"):
        assert note in under(notes, "acc +=")
    assert "wait: for every wgmma" in under(notes, "tn.store")
    assert "warning" not in notes[""]


def test_ampere_s_default_layouts_have_no_conflict():
    notes = explained("gemm --arch sm80 --only b_major=n")
    for note in ("cp.async of 16 bytes, no bank", "ldmatrix.trans, no bank", "wait: at a barrier"):
        assert note in under(notes, "acc +=")
    assert "-way" not in "".join(notes.values())
    assert "warning" not in notes[""]


@pytest.mark.parametrize(
    ("arch", "tensor_cores", "shared_bytes"),
    [
        # Each warpgroup reads its half of a, and all of b. TMA writes both.
        ("sm90", 4096, 2 * 64 * (2 * (64 + 256) + 128 + 256)),
        # Each of eight warps reads 64 rows of each.
        ("sm80", 2048, 2 * 64 * (8 * (64 + 64) + 128 + 256)),
    ],
)
def test_the_estimate_for_a_main_loop(arch, tensor_cores, shared_bytes):
    _, out, _ = command(f"explain gemm --arch {arch} --only dtype=bf16,a_major=k,b_major=k,size=large")
    count = int(re.search(r"main loop: (\d+) instructions", out)[1])
    cycles = f"tensor cores {2 * 128 * 256 * 64 // tensor_cores:,}, special functions 0, issue slots {2 * count}"
    assert f"estimate, in cycles a trip: {cycles}, shared memory {shared_bytes // 128:,}; bound by tensor cores" in out


STAGED = """
from typing import Annotated
import turnout as tn

Tiles = Annotated[tn.In, tn.f16, "n", 64]

@tn.kernel(schedule=tn.Schedule(depth=2, order=%s))
def staged(k: Tiles, v: Tiles, out: Annotated[tn.Out, tn.f32, 64, 64]):
    for _ in tn.tiles(1):
        q, acc = tn.load(k.tiled(64, 64)[0, 0]), tn.var(tn.zeros((64, 64)))
        for j in tn.loop(tn.cdiv(k.shape[0], 64)):
            with tn.stage("scores"):
                scores = q @ tn.load(k.tiled(64, 64)[j, 0]).T
            with tn.stage("weights"):
                weights = tn.exp2(scores)
            with tn.stage("narrow"):
                narrow = weights.to(tn.f16)
            with tn.stage("output"):
                acc += narrow @ tn.load(v.tiled(64, 64)[j, 0])
        tn.store(out, acc)
"""


@pytest.mark.parametrize(
    ("order", "warning"),
    [
        ('"scores", tn.lag("output"), "weights", "narrow"', None),
        ('tn.lag("output"), "scores", "weights", "narrow"', r"the lagged stage 'output' overlaps nothing .*mine.py:11"),
        ('"scores", tn.lag("weights"), tn.lag("narrow"), tn.lag("output")', "each trip copies 32 registers of accumul"),
    ],
    ids=["overlapped", "waited for with the scores", "scores kept for a trip"],
)
def test_warnings_about_an_order_of_stages(tmp_path, order, warning):
    (tmp_path / "mine.py").write_text(STAGED % f"({order})")
    warnings = re.findall("warning: (.*)", explained("{} --arch sm90", tmp_path / "mine.py")[""])
    assert len(warnings) == bool(warning)
    assert all(re.match(warning, text) for text in warnings)


def idle_stages(kernel, branch, choice):
    return [lag.stage for launch in lower(definition_of(kernel).trace(branch, choice)) for lag in idle_lags(launch)]


@pytest.mark.long
@pytest.mark.parametrize("choice", covering(Branch.sm90), ids=name_of)
def test_the_shipped_attention_s_lags_all_overlap(choice):
    assert idle_stages(attention, Branch.sm90, choice) == []


@pytest.mark.parametrize(("branch", "idle"), [(Branch.sm90, ["output"]), (Branch.sm80, [])], ids=str)
def test_only_a_wait_for_wgmma_keeps_a_matmul_from_the_work_after_it(branch, idle):
    order = ("scores", "peak", "weights", tn.lag("output"), "narrow", "rescale")
    kernel = rescheduled(attention, tile=(64, 32), warps=(4, 1), turns=(), order=order)
    assert idle_stages(kernel, branch, PLAIN | {"dtype": tn.f16}) == idle


@pytest.mark.parametrize(
    ("order", "idle"), [(("load", tn.lag("add")), []), ((tn.lag("add"), "load"), ["add"])], ids=["before", "after"]
)
def test_a_load_overlaps_a_lagged_stage_that_follows_it(order, idle):
    @tn.kernel(schedule=tn.Schedule(order=order))
    def total(x: Annotated[tn.In, tn.f32, "m", 128], y: Annotated[tn.Out, tn.f32, 128]):
        for _ in tn.tiles(1):
            acc = tn.var(tn.zeros(128))
            for j in tn.loop(x.shape[0]):
                with tn.stage("load"):
                    row = tn.load(x[j])
                with tn.stage("add"):
                    acc += tn.exp(row)
            tn.store(y, acc)

    assert idle_stages(total, Branch.sm80, {}) == idle


@pytest.mark.parametrize(
    ("loop", "copies"),
    [
        (["HMMA.16816.F32 R8, R4, R2, R12", "MOV R12, R8", "IMAD.MOV.U32 R13, RZ, RZ, R9", "MOV R20, R4"], 2),
        (["MOV.64 R8, R20", "HMMA.16816.F32 R8, R4, R2, R8"], 2),
        (["HMMA.16816.F32 R8, R4, R2, RZ", "LDS.128 R8, [R0]", "MOV R20, R11", "MOV R8, R21"], 0),
        (["MOV R55, R60", "HGMMA.64x64x16.F32 R24, gdesc[UR4], R24, gsb0", "MOV R56, R61"], 1),
        (["MOV R55, R60", "HGMMA.64x64x16.F32 R24, gdesc[UR4], RZ, !UPT, gsb0"], 0),
    ],
    ids=["out of a result", "into a sum", "registers used again", "wgmma's last", "wgmma from zero"],
)
def test_only_moves_of_what_an_accumulator_holds_are_copies(loop, copies):
    assert accumulator_copies(loop) == copies


def test_slots_that_were_given_up_are_mentioned(tmp_path):
    (tmp_path / "mine.py").write_text(
        """
from typing import Annotated
import turnout as tn

@tn.kernel(schedule=tn.Schedule(depth=16))
def total(x: Annotated[tn.In, tn.f32, "m", 128], y: Annotated[tn.Out, tn.f32, 16, 128]):
    for _ in tn.tiles(1):
        acc = tn.var(tn.zeros((16, 128)))
        for j in tn.loop(x.shape[0] // 16):
            acc += tn.load(x.tiled(16, 128)[j, 0])
        tn.store(y, acc)
"""
    )
    notes = explained("{} --arch sm86", tmp_path / "mine.py")
    assert "given up, to fit: slots in shared memory for loads that no matmul reads" in notes[""]
    assert "registers: x_ahead" in under(notes, "acc +=")
