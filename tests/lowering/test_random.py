"""A sample of random kernels and schedules. The `random_*.py` scripts in `tests/support/` run more."""

import pytest
import random_programs
import random_sources
from random_kernels import check


@pytest.mark.parametrize("capability", [80, 90, 120])
@pytest.mark.long(but="^90")
def test_compiled_code_agrees_with_the_interpreter(capability):
    outcomes = [check(seed, capability) for seed in range(6)]
    assert outcomes.count("right") >= 3, outcomes


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.long) for first in (6, 12, 18))])
@pytest.mark.long
def test_graphs_under_random_schedules(first):
    outcomes = [random_programs.check(seed) for seed in range(first, first + 6)]
    assert outcomes.count("right") >= 3, outcomes


@pytest.mark.parametrize("first", [2, *(pytest.param(first, marks=pytest.mark.long) for first in (10, 18, 26))])
@pytest.mark.long
def test_sources_of_the_whole_language(first):
    outcomes = [random_sources.check(random_sources.sample(seed)) for seed in range(first, first + 8)]
    assert outcomes.count("right") >= 6, outcomes


def test_the_interpreter_agrees_with_plain_numpy():
    outcomes = [random_sources.check(random_sources.sample(seed), compiles=False) for seed in range(100, 140)]
    assert outcomes == ["right"] * 40
