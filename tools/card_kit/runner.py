"""Takes a stage's steps through pools of workers, and keeps the results."""

import dataclasses
import math
import os
import shutil
import time
from pathlib import Path
from typing import Any

from turnout.dsl.errors import DeviceError
from turnout.tools.card_kit import report
from turnout.tools.card_kit.pool import STARTING, Pool
from turnout.tools.card_kit.protocol import FAULTS, NOT_RUN, PASSED, Job, Outcome
from turnout.tools.card_kit.results import Results, StageResults
from turnout.tools.card_kit.stages import Stage, Step

MOST_WORKERS = 8
WORKER_BYTES = 6 << 30  # of the card's memory: a context, and the float64 answers of any test that is not `large`
SLOWER_ON_THE_SIMULATOR = 10  # by which a rehearsal's cases may take longer before they count as hung


class Runner:
    def __init__(self, kit: Path, description: dict[str, Any], unpacked: Path, output: Path, rehearsed: int) -> None:
        self.job = Job(
            suite="machine",
            options={},
            tests=str(kit / "tests"),
            unpacked=str(unpacked),
            quick=description["quick"],
            rehearsed=rehearsed,
        )
        self.environment = _environment(kit, unpacked, rehearsed)
        found = self._find_card()
        self.job = dataclasses.replace(self.job, branches=found["branches"])
        self.environment["TURNOUT_TEST_BRANCHES"] = ",".join(self.job.branches)
        self.workers = workers_for(found["free_bytes"], len(os.sched_getaffinity(0)))
        self.results = Results(output, description, found["machine"], rehearsal=bool(rehearsed))

    def _find_card(self) -> dict[str, Any]:
        outcomes: list[Outcome] = []
        pool = Pool(
            self.job,
            self.environment,
            wrapper=[],
            case_seconds=120,
            deadline=math.inf,
            choose=list,
            record=lambda case, outcome, inputs: outcomes.append(outcome),
        )
        pool.run(1)
        if outcomes[0].status != PASSED:
            raise DeviceError(outcomes[0].detail)
        return outcomes[0].data

    def run_stage(self, name: str, stage: Stage) -> None:
        """An unfinished stage goes on where it stopped, and a finished one starts afresh."""
        if name not in self.results.stages or self.results.stages[name].finished:
            self.results.stages[name] = StageResults()
        results, start = self.results.stages[name], time.monotonic()
        deadline = start + stage.seconds
        reached_all = True
        try:
            for step in stage.steps:
                print(f"{name}: {step.title}", flush=True)
                # The simulator's time says nothing of a card's, so a rehearsal has no limit.
                end = math.inf if self.job.rehearsed else min(deadline, time.monotonic() + step.seconds)
                reached_all &= self._run_step(step, results, end)
            results.finished = reached_all and not results.has_cases_left
        finally:
            results.seconds += round(time.monotonic() - start, 1)
            report.write(self.results)

    def _run_step(self, step: Step, results: StageResults, deadline: float) -> bool:
        """Returns whether it got as far as to learn its cases."""
        outcomes = results.steps.setdefault(step.title, {})
        outcomes.pop(STARTING, None)
        failed = {name for name, _ in results.faults}
        has_cases_left = any(outcome.status == NOT_RUN for outcome in outcomes.values())
        has_new_cases = failed - outcomes.keys() if step.repeats_faults else not outcomes
        if not (has_cases_left or has_new_cases):
            return True
        wrapper = _sanitizer(step.sanitizer) if step.sanitizer and not self.job.rehearsed else []
        if step.sanitizer and not wrapper:
            reason = "it needs a card, so its cases ran without it" if self.job.rehearsed else "it is not on the PATH"
            results.notes = [f"compute-sanitizer: {reason}"]
            if not self.job.rehearsed:
                return True
        listed = False

        def choose(cases: list[str]) -> list[str]:
            nonlocal listed
            listed = True
            for case in cases:
                if case in failed or not step.repeats_faults:
                    outcomes.setdefault(case, Outcome(NOT_RUN))
            return [case for case, outcome in outcomes.items() if outcome.status == NOT_RUN]

        def record(case: str, outcome: Outcome, inputs: list[Path]) -> None:
            outcome.inputs = self.results.keep_inputs(case, inputs)
            outcomes[case] = outcome
            report.write(self.results)
            if outcome.status in FAULTS or not step.shares_the_card:
                print(f"  {case}: {outcome.status}", flush=True)

        environment = dict(self.environment)
        if step.shares_the_card:
            environment["OMP_NUM_THREADS"] = "1"  # Each worker has one core.
        if wrapper:
            environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # Or a stray access would land in torch's pool, unseen.
        job = dataclasses.replace(self.job, suite=step.suite, options=step.options)
        case_seconds = step.case_seconds * (SLOWER_ON_THE_SIMULATOR if job.rehearsed else 1)
        pool = Pool(job, environment, wrapper, case_seconds, deadline, choose, record)
        pool.run(self.workers if step.shares_the_card or job.rehearsed else 1)
        return listed


def workers_for(free_bytes: int, cores: int) -> int:
    """How many may share the card."""
    return max(min(free_bytes // WORKER_BYTES, cores, MOST_WORKERS), 1)


def _environment(kit: Path, unpacked: Path, rehearsed: int) -> dict[str, str]:
    """The user's own settings for Turnout and pytest would change what is tested."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TURNOUT_", "PYTEST_"))}
    paths = [str(kit / "python"), str(kit / "tests/support"), os.environ.get("PYTHONPATH", "")]
    environment |= {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONFAULTHANDLER": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # Its pool of processes would start while something is being timed.
        "TURNOUT_BUNDLE": str(unpacked / "bundle"),
    }
    if rehearsed:
        environment |= {"TURNOUT_TEST_REHEARSAL": str(rehearsed), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return environment


def _sanitizer(tool: str) -> list[str]:
    """The command that runs a worker under compute-sanitizer, or none if that is not there."""
    searched = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    program = shutil.which("compute-sanitizer", path=searched)
    if not program:
        return []
    # cuda.bindings asks the driver for functions that it may lack, which is no error. All our symbols end alike.
    return [program, "--tool", tool, "--report-api-errors", "no", "--kernel-name", "kns=_cutlass_0"]
