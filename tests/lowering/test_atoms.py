"""The rows of the atoms' tables are CuTe's, and they are all that the passes know of the hardware."""

import json
import re

import numpy as np
import pytest
from checkout import ROOT

from turnout.dsl.arch import Branch
from turnout.dsl.core.notation import evaluate
from turnout.dsl.dtypes import DTYPES
from turnout.lowering.targets import mma_atoms
from turnout.lowering.targets.archs import TARGETS

LINES = (ROOT / "tests/sim/data/atoms.jsonl").read_text().splitlines()
CUTE = {row["name"]: row for row in map(json.loads, LINES)}


def first_warp(layout, rows, columns):
    """The row and the column of each value that each of the first 32 threads holds."""
    indices = layout(*np.indices((32, layout[1].size), sparse=True))
    return np.unravel_index(indices, (rows, columns), order="F")


@pytest.mark.parametrize(
    ("atom", "name"),
    [
        (mma_atoms.MMA_SYNC, "SM80_16x8x16_F32F16F16F32_TN"),
        (mma_atoms.WGMMA, "SM90_64x64x16_F32F16F16_RS"),
        (mma_atoms.WGMMA_FP8, "SM90_64x64x32_F32E4M3E4M3_RS_TN"),
    ],
    ids=repr,
)
def test_an_atom_s_layouts_are_cute_s(atom, name):
    m, n, k = atom.shape
    stated_m, stated_n, stated_k = map(int, re.findall(r"\d+", CUTE[name]["Shape_MNK"]))
    assert (stated_m, stated_k) == (m, k) and stated_n in range(n, atom.most_columns + 1, n)
    matrices = ((atom.a, "ALayout", (m, k)), (atom.b, "BLayout", (stated_n, k)), (atom.c, "CLayout", (m, stated_n)))
    for ours, key, shape in matrices:
        if ours:
            # A wider instruction repeats the same layout across its columns.
            theirs = np.array(first_warp(evaluate(CUTE[name][key]), *shape))[..., : ours.layout[1].size]
            np.testing.assert_array_equal(first_warp(ours.layout, *ours.shape), theirs)


@pytest.mark.parametrize("branch", Branch)
def test_a_target_s_atoms_agree_with_its_features(branch):
    target = TARGETS[branch]
    found = {
        "fp8": any(atom.takes(DTYPES["e4m3"]) for atom in target.mma_atoms),
        "wgmma": any(atom.asynchronous for atom in target.mma_atoms),
        "tma": bool(target.tma_load and target.tma_store),
        "stmatrix": bool(target.copy_atom("registers", "shared", "warp")),
    }
    assert found == {feature: branch.has(feature) for feature in found}


def test_no_pass_knows_a_card_or_a_dtype_s_name():
    files = [
        file
        for folder in ("passes", "layouts", "analysis", "ir")
        for file in (ROOT / "lowering" / folder).rglob("*.py")
    ]
    assert len(files) > 50
    narrow = "|".join(name for name, dtype in DTYPES.items() if dtype.is_narrow)
    for file in files:
        assert not re.search(rf"\bsm\d|\b({narrow})\b", file.read_text()), file
