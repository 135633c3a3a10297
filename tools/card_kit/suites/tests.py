"""The GPU tests, through pytest.

Options: `marks` and `keywords` select tests, as pytest's -m and -k do. `own_branch` leaves the other branches out.
`compared` runs each small call on the simulator as well.
"""

import contextlib
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from turnout.tools.card_kit.comparison import beside_the_simulator
from turnout.tools.card_kit.protocol import DIFFERS, FAILED, PASSED, SKIPPED, Job, Outcome
from turnout.tools.card_kit.worker import Line


def serve(job: Job, line: Line) -> None:
    marks = job.options.get("marks", "gpu")
    if job.quick:
        marks = f"({marks}) and (first or quick)"
    selection = ["-m", marks, "-k", job.options.get("keywords", "")]
    status = pytest.main([str(Path(job.tests, "gpu")), *selection], plugins=[_OneAtATime(job, line)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
        sys.exit(status)


class _OneAtATime:
    """Takes the place of pytest's own loop over the tests."""

    def __init__(self, job: Job, line: Line) -> None:
        self.job, self.line = job, line
        self.outcome = Outcome(PASSED)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if session.testsfailed:
            raise session.Interrupted("the tests cannot be collected")
        branches = self.job.branches[:1] if self.job.options.get("own_branch") else self.job.branches
        items = [item for branch in branches for item in session.items if _branch_of(item) == branch]
        self.line.serve({item.nodeid: partial(self.run, item) for item in items})
        return True

    def run(self, item: pytest.Item) -> Outcome:
        self.outcome = Outcome(PASSED)
        with contextlib.ExitStack() as stack:
            calls = []
            if self.job.options.get("compared"):
                calls = stack.enter_context(beside_the_simulator(Path(self.job.scratch, "inputs")))
            # With the session for the next item, its fixtures outlive this test, as they would between two.
            item.ihook.pytest_runtest_protocol(item=item, nextitem=item.session)
        outcome = self.outcome
        outcome.data["compared"] = [call._asdict() for call in calls]
        if differences := [f"{call.variant}: {call.difference}" for call in calls if call.difference]:
            outcome.status, outcome.detail = DIFFERS, "\n".join([*differences, outcome.detail])
        return outcome

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        """The first of a test's phases that does not pass decides."""
        if call.excinfo is None or self.outcome.status != PASSED:
            return
        if call.excinfo.errisinstance(pytest.skip.Exception):
            self.outcome = Outcome(SKIPPED, str(call.excinfo.value))
        elif call.excinfo.errisinstance(torch.OutOfMemoryError):
            self.outcome = Outcome(SKIPPED, "it needs more memory than the card has free")
        else:
            self.outcome = Outcome(FAILED, str(item.repr_failure(call.excinfo)))


def _branch_of(item: pytest.Item) -> object:
    return item.callspec.params["branch"]  # type: ignore[attr-defined]
