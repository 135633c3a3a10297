"""Random kernels of the whole language: the survey of many items at once finds what the interpreter does."""

import numpy as np
import pytest
import random_sources

import turnout as tn
from turnout._kernel import definition_of
from turnout.dsl.arch import Branch
from turnout.providers.interface import describe_interface
from turnout.tools.check.variant import Checker
from turnout.tools.profile import calls, profiling
from turnout.tools.profile.survey.one_by_one import survey_one_by_one


def as_declared(kernel, branch):
    """Its inputs, with the strides that it asks for."""
    definition = definition_of(kernel)
    checker = Checker(definition, describe_interface(definition), definition.trace(branch, {}), {}, seed=0)
    return {name: held.array for name, held in checker.expected[0].before.items()}


def touches(survey):
    """Each statement's boxes and their times, in a fixed order."""
    rows = {}
    for some in survey.boxes:
        rows.setdefault(some.access, []).extend(np.vstack([some.items, some.clock, some.low, some.high]).T.tolist())
    return {access: sorted(np.round(found, 3).tolist()) for access, found in rows.items() if found}


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 100))])
@pytest.mark.long(but="^1$")
def test_a_random_kernel_under_the_profiler(seed, monkeypatch):
    survey_in_step = calls.survey_in_step

    def both_ways(work, tensors):
        quick, plain = survey_in_step(work, tensors), survey_one_by_one(work, tensors, in_full=True)
        np.testing.assert_allclose(quick.amounts, plain.amounts)
        assert touches(quick) == touches(plain)
        return quick

    monkeypatch.setattr(calls, "survey_in_step", both_ways)
    sample = random_sources.sample(seed)
    kernel = random_sources.kernel_of(sample)
    card = {80: "a100", 86: "a10", 89: "l4", 90: "h100", 120: "rtx5090"}[sample.capability]
    try:
        arrays = as_declared(kernel, Branch(sample.capability))
        with profiling(card, lines=False) as launches:
            kernel(**arrays, seed=random_sources.SEED)
    except tn.KernelError as refusal:
        pytest.skip(str(refusal))

    (launch,) = launches
    assert launch.ran_in_full and 0 < launch.busy <= 1 and 0 < launch.sector_use <= 1
    for name, wanted in random_sources.in_numpy(sample).items():
        np.testing.assert_array_equal(arrays[name].astype(float), wanted.astype(float), name)
