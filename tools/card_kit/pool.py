"""Runs a step's cases in worker processes. A worker that faults, crashes or hangs loses its case, and is replaced."""

import contextlib
import dataclasses
import json
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turnout.tools.card_kit.protocol import CRASHED, FAILED, FAULTS, HUNG, MARK, Job, Outcome

STARTING = "starting a worker"  # what a failure is listed as, if no case can be blamed for it
START_SECONDS, EXIT_SECONDS, POLL_SECONDS = 300, 10, 0.1
KEPT_LINES = 60  # of what a case printed

# compute-sanitizer marks its lines so. All but these three tell of something that it found.
_SANITIZER_FINDING = re.compile(r"={9} (?!COMPUTE-SANITIZER|ERROR SUMMARY|RACECHECK SUMMARY)\S")


class Silent(Exception):
    """A worker did not answer. The argument is the outcome of what it was doing."""


class OutOfTime(Exception):
    """The step's time is over, or the run was interrupted."""


@dataclass
class Pool:
    job: Job
    environment: Mapping[str, str]
    wrapper: Sequence[str]  # a program that starts each worker, with its arguments
    case_seconds: float
    deadline: float  # by `time.monotonic`
    choose: Callable[[list[str]], list[str]]  # is told of all the cases, once, and gives those to run
    record: Callable[[str, Outcome, list[Path]], None]  # is told of each outcome, and of the inputs that were kept

    def run(self, workers: int) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[str] | None = None
        with ThreadPoolExecutor(workers) as threads:
            try:
                for slot in [threads.submit(self._keep_one_working) for _ in range(workers)]:
                    slot.result()
            finally:
                self.deadline = 0  # After Ctrl-C, this stops the other threads.

    def _keep_one_working(self) -> None:
        with contextlib.suppress(OutOfTime):
            while self._waiting is None or self._waiting:
                with tempfile.TemporaryDirectory() as scratch, contextlib.closing(_Worker(self, scratch)) as worker:
                    try:
                        cases = worker.answer(START_SECONDS)["cases"]
                    except Silent as silence:  # Another would fare no better.
                        return self._record(STARTING, silence.args[0], worker)
                    with self._lock:
                        if self._waiting is None:
                            self._waiting = deque(self.choose(cases))
                    self._work(worker, self._waiting)

    def _work(self, worker: "_Worker", waiting: deque[str]) -> None:
        """Until no case is left, or the worker is of no more use."""
        while True:
            try:
                name = waiting.popleft()
            except IndexError:
                return worker.dismiss()
            start = time.monotonic()
            outcome, usable = worker.run(name)
            outcome.seconds = round(time.monotonic() - start, 1)
            self._record(name, outcome, worker)
            if not usable:
                return None

    def _record(self, name: str, outcome: Outcome, worker: "_Worker") -> None:
        inputs = sorted(worker.scratch.glob("inputs/*"))
        with self._lock:
            self.record(name, outcome, inputs)
        for file in inputs:
            file.unlink()


class _Worker:
    def __init__(self, pool: Pool, scratch: str) -> None:
        self.pool, self.scratch = pool, Path(scratch)
        job = json.dumps(dataclasses.asdict(dataclasses.replace(pool.job, scratch=scratch)))
        self.process = subprocess.Popen(
            [*pool.wrapper, sys.executable, "-P", "-m", "turnout.tools.card_kit.worker", job],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            cwd=scratch,
            env={**pool.environment, "TURNOUT_CACHE": str(self.scratch / "cache")},
            process_group=0,  # so that its wrapper and its children can be killed with it
        )
        self.answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self.printed: list[str] = []
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _read(self) -> None:
        assert self.process.stdout
        with self.process.stdout as output:
            for line in output:
                if line.startswith(MARK):
                    self.answers.put(json.loads(line.removeprefix(MARK)))
                elif line.strip():
                    self.printed.append(line.rstrip())

    def _send(self, request: str | None) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # Waiting for the answer shows that it has ended.
            print(json.dumps(request), file=self.process.stdin, flush=True)

    def answer(self, seconds: float) -> dict[str, Any]:
        limit = time.monotonic() + seconds
        while time.monotonic() < self.pool.deadline:
            with contextlib.suppress(queue.Empty):
                return self.answers.get(timeout=POLL_SECONDS)
            status = self.process.poll()
            if status is not None:
                self.reader.join(1)  # for its last words
                raise Silent(self._with_printed(CRASHED, f"its process ended with status {status}"))
            if time.monotonic() > limit:
                raise Silent(self._with_printed(HUNG, f"it gave no answer in {seconds:.0f} s"))
        raise OutOfTime

    def _with_printed(self, status: str, reason: str) -> Outcome:
        return Outcome(status, "\n".join([reason, *self.printed[-KEPT_LINES:]]))

    def run(self, name: str) -> tuple[Outcome, bool]:
        """A case's outcome, and whether the worker can take another."""
        self.printed.clear()
        self._send(name)
        try:
            answer = self.answer(self.pool.case_seconds)
        except Silent as silence:
            return silence.args[0], False
        outcome = Outcome(**answer["outcome"])
        if findings := [line for line in self.printed if _SANITIZER_FINDING.match(line)]:
            first = self.printed.index(findings[0])
            outcome.status = outcome.status if outcome.status in FAULTS else FAILED
            outcome.detail = "\n".join([*self.printed[first : first + KEPT_LINES], outcome.detail])
        return outcome, answer["usable"]

    def dismiss(self) -> None:
        self._send(None)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(EXIT_SECONDS)

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # A driver may take long to let go of a hung kernel.
            self.process.wait(EXIT_SECONDS)
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
