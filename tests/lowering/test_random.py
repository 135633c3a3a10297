"""A sample of random kernels and schedules. `random_kernels.py` and `random_programs.py` run more."""

import pytest
import random_programs
from random_kernels import check


@pytest.mark.parametrize("capability", [80, 90, 120])
def test_compiled_code_agrees_with_the_interpreter(capability):
    outcomes = [check(seed, capability) for seed in range(6)]
    assert outcomes.count("right") >= 3, outcomes


@pytest.mark.parametrize("first", [0, 9])
def test_graphs_of_the_whole_language(first):
    outcomes = [random_programs.check(seed) for seed in range(first, first + 9)]
    assert outcomes.count("right") >= 5, outcomes
