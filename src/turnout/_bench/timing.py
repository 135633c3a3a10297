"""Times calls on a card, by its own events, in turns."""

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

ROUNDS = 3
PAUSE_S = 0.1  # before each turn, since a card slows as it draws power
PROBES, WARM_MS, TIMED_MS = 5, 3.0, 20.0
FLUSH_BYTES = 256 << 20  # several times any L2
HEAD_START_CYCLES = 500_000  # The card waits this long before a call, so that it never waits for the host within one.

Setting = Callable[[], contextlib.AbstractContextManager[Any]]


def in_turns(calls: Sequence[tuple[Callable[[], object], Setting]]) -> list[list[float]]:
    """Each call's milliseconds in each round. Its setting is entered around a whole turn, and is not timed."""
    flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    rounds: list[list[float]] = [[] for _ in calls]
    for (run, setting), times in list(zip(calls, rounds)) * ROUNDS:
        time.sleep(PAUSE_S)
        with setting():
            times.append(_milliseconds(run, flush))
    return rounds


def _milliseconds(run: Callable[[], object], flush: torch.Tensor) -> float:
    """The median of as many calls as fit in `TIMED_MS`. Each follows a flush."""

    def prepare() -> None:
        flush.zero_()
        torch.cuda._sleep(HEAD_START_CYCLES)  # type: ignore[no-untyped-call]

    def call() -> None:
        prepare()
        run()

    start, end = _events()
    start.record()
    for _ in range(PROBES):
        call()
    end.record()
    torch.cuda.synchronize()
    estimate = start.elapsed_time(end) / PROBES

    pairs = [_events() for _ in range(max(int(TIMED_MS / estimate), 1))]
    for _ in range(max(int(WARM_MS / estimate), 1)):
        call()
    for start, end in pairs:
        prepare()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in pairs))


def _events() -> list[torch.cuda.Event]:
    return [torch.cuda.Event(enable_timing=True) for _ in range(2)]  # type: ignore[no-untyped-call]
