"""A process that runs one suite's cases, one at a time, as the runner hands them out."""

import contextlib
import dataclasses
import importlib
import json
import os
import queue
import shutil
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from turnout.tools.card_kit.protocol import FAILED, MARK, SKIPPED, Job, Outcome


class Line:
    """The worker's end of the line to the runner. It is opened first, since pytest takes over the standard streams."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
        self.requests: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=[os.dup(sys.stdin.fileno())], daemon=True).start()

    def _listen(self, descriptor: int) -> None:
        for line in os.fdopen(descriptor):
            request = json.loads(line)
            self.requests.put(request)
            if request is None:
                return
        os._exit(1)  # The runner was killed. A kernel that hangs must not keep the card.

    def _send(self, message: dict[str, Any]) -> None:
        print(f"\n{MARK}{json.dumps(message)}", file=self.replies, flush=True)

    def serve(self, cases: Mapping[str, Callable[[], Outcome]]) -> None:
        self._send({"cases": list(cases)})
        for name in iter(self.requests.get, None):
            outcome = self._run(cases[name])
            self._send({"outcome": dataclasses.asdict(outcome), "usable": _card_is_usable()})

    def _run(self, case: Callable[[], Outcome]) -> Outcome:
        import torch

        try:
            outcome = case()
        except torch.OutOfMemoryError:
            outcome = Outcome(SKIPPED, "it needs more memory than the card has free")
        except Exception:
            outcome = Outcome(FAILED, traceback.format_exc())
        cache = Path(os.environ["TURNOUT_CACHE"])
        if cache.exists():  # This machine happens to have the compiler.
            shutil.rmtree(cache)
            return Outcome(FAILED, "it compiled a variant that the kit's bundle lacks")
        return outcome


def _card_is_usable() -> bool:
    """After a bad access, every later call of the process fails."""
    import torch

    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # Other workers share the card's memory.
    except Exception:
        return False
    return True


@contextlib.contextmanager
def on_card(job: Job) -> Iterator[Any]:
    """Gives the benchmark's sizes for the job's card, and stands that card in if this is a rehearsal."""
    from turnout.tools.bench.scale import FULL, SMALL

    if not job.rehearsed:
        yield FULL
        return
    from driver.rehearsal import rehearsal

    with rehearsal(job.rehearsed, [path.parent for path in Path(job.unpacked).rglob("manifest.json")]):
        yield SMALL


def main() -> None:
    job = Job(**json.loads(sys.argv[1]))
    line = Line(job)
    importlib.import_module(f"turnout.tools.card_kit.suites.{job.suite}").serve(job, line)


if __name__ == "__main__":
    main()
