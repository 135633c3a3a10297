"""Every pair of attention's axis values, against float64: on the simulator, and more widely in the interpreter."""

import random

import pytest
from attention_variants import covering, existing, name_of
from problems.attention import Problem

from turnout.dsl.arch import DEFAULT_BRANCHES, Branch

COVERING = [(arch, choice) for arch in DEFAULT_BRANCHES for choice in covering(arch)]
# sm86 is lowered as sm80 is, under other limits.
CASES = [
    pytest.param(arch, choice, id=f"{arch}-{name_of(choice)}", marks=[pytest.mark.long] * (arch is Branch.sm86))
    for arch, choice in COVERING
]


@pytest.mark.parametrize(("target", "choice"), CASES)
def test_compiled(monkeypatch, target, choice):
    monkeypatch.setenv("TURNOUT_ARCH", str(target.value))
    Problem(choice, seed=COVERING.index((target, choice))).check()


@pytest.mark.parametrize("seed", range(20))
def test_interpreted(monkeypatch, seed):
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")
    Problem(random.Random(seed).choice(existing(Branch.sm90)), seed).check()
