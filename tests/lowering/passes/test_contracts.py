"""The passes' contracts fit together, and the verifier notices a pass that breaks one."""

from dataclasses import replace

import pytest

import turnout as tn
from turnout.lowering.passes.properties import ONE_LOOP_OF_WORK, PRODUCTS_STAND_ALONE
from turnout.lowering.pipeline import PASSES, lower, pass_names

from .examples import EXAMPLES
from .test_changes import traced

# These promise that what they did is safe. That is also true of a program that they leave alone.
ONLY_PROMISE_SAFETY = {"route_stores", "stage_additions", "ping_pong"}


def test_each_pass_comes_after_those_that_leave_what_it_needs():
    established = {ONE_LOOP_OF_WORK, PRODUCTS_STAND_ALONE}  # The tracer leaves these.
    for step in PASSES:
        assert established.issuperset(step.needs), step.name
        established.update(step.leaves)


@pytest.mark.parametrize("name", sorted(EXAMPLES.keys() - ONLY_PROMISE_SAFETY))
def test_a_pass_that_does_nothing_breaks_its_promise(name):
    def idle(launch):
        pass

    number = pass_names().index(name)
    with pytest.raises(tn.CompilerError, match=r"idle promises that .*, but this is left"):
        lower(traced(name), [*PASSES[:number], replace(PASSES[number], run=idle)])


def test_a_pass_out_of_its_place_is_named():
    with pytest.raises(tn.CompilerError, match=r"expand_matmuls needs that every matmul has an atom.*= matmul\("):
        lower(traced("expand_matmuls"), [PASSES[pass_names().index("expand_matmuls")]])
