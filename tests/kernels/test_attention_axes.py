"""Every pair of attention's axis values, against float64: on the simulator, and more widely in the interpreter."""

import random

import pytest
from attention_variants import covering, existing, name_of
from problems.attention import Problem

from turnout.dsl.arch import DEFAULT_BRANCHES, Branch

BRANCHES = [*DEFAULT_BRANCHES, Branch.sm89, Branch.sm120]  # A case's place in this order is its seed.
COVERING = [(arch, choice) for arch in BRANCHES for choice in covering(arch)]
# The other branches share most of their lowering with these two. They, and half of these cases, take the long run.
EVERY_RUN = [case for case in COVERING if case[0] in (Branch.sm80, Branch.sm90)][::2]
CASES = [
    pytest.param(*case, id=f"{case[0]}-{name_of(case[1])}", marks=[] if case in EVERY_RUN else [pytest.mark.long])
    for case in COVERING
]


@pytest.mark.parametrize(("target", "choice"), CASES)
def test_compiled(monkeypatch, target, choice):
    monkeypatch.setenv("TURNOUT_ARCH", str(target.value))
    Problem(choice, seed=COVERING.index((target, choice))).check()


@pytest.mark.parametrize("seed", range(20))
def test_interpreted(monkeypatch, seed):
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")
    Problem(random.Random(seed).choice(existing(Branch.sm90)), seed).check()
