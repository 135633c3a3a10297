"""`turnout explain`, and the count of bank conflicts behind it."""

import re

import numpy as np
import pytest
from bundles.building import command

from turnout.lowering.analysis.bank_conflicts import ways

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


def test_ampere_s_default_layouts_have_no_conflict():
    notes = explained("gemm --arch sm80 --only b_major=n")
    for note in ("cp.async of 16 bytes, no bank", "ldmatrix.trans, no bank", "wait: at a barrier"):
        assert note in under(notes, "acc +=")
    assert "-way" not in "".join(notes.values())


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
