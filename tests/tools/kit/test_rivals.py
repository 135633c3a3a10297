"""The table of rivals names real problems, and a rival changes the call that it is timed on."""

import pkgutil

import pytest

from turnout.dsl.errors import ArgumentError
from turnout.tools.bench.catalogue import from_source, matching, variants_taken
from turnout.tools.bench.scale import HOLLOW
from turnout.tools.card_kit import bundles
from turnout.tools.card_kit.options import with_option
from turnout.tools.card_kit.rivals import QUICK_RIVALS, RIVALS, Axis, Constant, Keyword, Schedules


def own_call(name):
    (entry,) = matching([name], HOLLOW).values()
    return entry.make().ours(from_source(), "sm90")


def test_every_rival_names_things_that_exist():
    for rival in RIVALS + QUICK_RIVALS:
        for name, entry in matching(rival.problems, HOLLOW).items():
            assert set(rival.branches) <= set(entry.branches), name
        if isinstance(rival, Schedules | Axis):
            assert rival.kernel in from_source()
        if isinstance(rival, Constant):
            pkgutil.resolve_name(rival.name)


@pytest.mark.long
@pytest.mark.parametrize("rival", RIVALS, ids=lambda rival: f"{rival[0]} {rival.problems[0]}")
def test_every_rival_s_calls_are_taken(rival):
    assert bundles.taken_for(rival)
    assert not isinstance(rival, Schedules) or bundles.variants_to_tune(rival)


def test_a_misspelt_problem_is_refused():
    with pytest.raises(ArgumentError, match="no problem is named like 'gemm 4095x\\*'"):
        matching(["gemm 4096x*", "gemm 4095x*"], HOLLOW)


def test_schedules_for_a_kernel_that_no_problem_calls_are_refused():
    with pytest.raises(ArgumentError, match="softmax has rival schedules, but none of"):
        bundles.variants_to_tune(Schedules("softmax", (), ("gemm 4096x4096x4096",)))


@pytest.mark.parametrize(
    ("option", "axis", "wanted"),
    [
        (Keyword("size", ("small",), ("gemm 4096x4096x4096",)), "size", "small"),
        (Axis("softmax", "align", (2,), ("rows softmax 256x4096",)), "align", 2),
    ],
)
def test_an_option_changes_the_call_only_while_it_is_timed(option, axis, wanted):
    own = own_call(*option.problems)
    calls = (own, with_option(own, option, *option.values), own)
    before, during, after = (variants_taken(call)[0][1][axis] for call in calls)
    assert during == wanted != before == after


def test_a_constant_is_replaced_only_while_it_is_timed():
    own = own_call("rows rms_norm 256x4096")
    rival = with_option(own, Constant("turnout.tools.bench.streaming.EPS", ["tiny"], ()), "tiny")
    assert variants_taken(own)
    with pytest.raises(TypeError, match="eps must be a number"):
        variants_taken(rival)
    assert variants_taken(own)
