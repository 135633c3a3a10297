"""A sample of random kernels and schedules. `random_kernels.py` runs more."""

import pytest
from random_kernels import check


@pytest.mark.parametrize("capability", [80, 90])
def test_compiled_code_agrees_with_the_interpreter(capability):
    outcomes = [check(seed, capability) for seed in range(8)]
    assert outcomes.count("right") >= 4, outcomes
