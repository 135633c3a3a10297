"""A bound never passes a time that was measured on a card. benchmarks/measured_times.py has them all."""

import runpy

import pytest
from checkout import ROOT

SCRIPT = runpy.run_path(str(ROOT / "benchmarks/measured_times.py"))
CASES = {f"{case.family} {case.title}": case for case in SCRIPT["measured"]()}


@pytest.mark.parametrize("name", ["GEMM 4096x4096x4096", "forward d=128 causal 1024"])
def test_the_bound_lies_below_the_time_and_not_far(name):
    assert 0.4 < SCRIPT["bound_of"](CASES[name]) / CASES[name].microseconds < 1
