"""What each pass does to the printed IR of a small kernel. The files in `changes/` are also its documentation.

After a change that is meant, `TURNOUT_TEST_UPDATE=1 pytest tests/lowering/passes` writes them again. Read the diff.
"""

import difflib
import inspect
import os
import re
from pathlib import Path

import pytest

import turnout as tn
from turnout._kernel import definition_of
from turnout.lowering.pipeline import PASSES, lower, pass_names
from turnout.lowering.reports.lowered_ir import show_launch

from .examples import EXAMPLES

CHANGES = Path(__file__).with_name("changes")
CHOOSE_LAYOUTS = ("promote_to_shared", "infer_layouts", "permute_k", "route_stores")


def traced(name):
    function, branch, schedule = EXAMPLES[name]
    return definition_of(tn.kernel(schedule=schedule)(function)).trace(branch, {})


def before_and_after(name):
    number = pass_names().index(name)
    (before,), (after,) = (lower(traced(name), PASSES[:count]) for count in (number, number + 1))
    texts = [show_launch(launch) for launch in (before, after)]
    if name not in CHOOSE_LAYOUTS:
        texts = [re.sub("  # as .*", "", text) for text in texts]
    return [text.splitlines() for text in texts]


@pytest.mark.parametrize("name", EXAMPLES)
def test_what_a_pass_changes(name):
    before, after = before_and_after(name)
    assert before != after
    _, _, _, *lines = difflib.unified_diff(before, after, n=len(before), lineterm="")
    example = EXAMPLES[name]
    text = "\n".join([inspect.getsource(example.function), f"{name}, for {example.branch}:\n", *lines, ""])
    file = CHANGES / f"{name}.diff"
    if os.environ.get("TURNOUT_TEST_UPDATE"):
        file.write_text(text)
    assert text == file.read_text()


def test_every_pass_that_changes_a_program_has_an_example():
    changing = {step.name for step in PASSES if step.leaves}
    assert changing == EXAMPLES.keys() == {file.stem for file in CHANGES.glob("*.diff")}
