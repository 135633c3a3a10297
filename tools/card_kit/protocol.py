"""What the runner and its workers tell each other.

The runner writes the name of a case on a worker's standard input, and the worker answers with one marked line on its
standard output. Whatever else stands there was printed by the case, or by a program that wraps the worker.
"""

from dataclasses import dataclass, field
from typing import Any

MARK = "\x1eturnout "

PASSED, SKIPPED, NOT_RUN = "passed", "skipped", "not run"
FAILED, DIFFERS, CRASHED, HUNG = "failed", "differs from the simulator", "crashed", "hung"
FAULTS = (FAILED, DIFFERS, CRASHED, HUNG)


@dataclass
class Outcome:
    status: str
    detail: str = ""
    data: dict[str, Any] = field(default_factory=dict)  # the suite's own findings
    seconds: float = 0.0
    inputs: list[str] = field(default_factory=list)  # the names of what was kept in inputs.zip


@dataclass(frozen=True)
class Job:
    """All that a worker needs to know."""

    suite: str
    options: dict[str, Any]
    tests: str  # the folder of the kit's tests
    unpacked: str  # the folder with `bundle` and `tuning`
    quick: bool  # The kit has only some variants.
    rehearsed: int  # the capability of the card that is stood in for, or 0 on a real one
    branches: list[str] = field(default_factory=list)  # that the kit has and the card can run, its own first
    scratch: str = ""  # the worker's own folder
