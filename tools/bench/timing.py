"""Times calls on a card, by its own events, in turns."""

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

HEAD_START_CYCLES = 500_000  # The card waits this long before a call, so that it never waits for the host within one.

Setting = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclass(frozen=True)
class Method:
    device: str = "cuda"
    rounds: int = 3
    pause_s: float = 0.1  # before each turn, since a card slows as it draws power
    probes: int = 5  # calls that show how many fit in a turn
    warm_ms: float = 3.0
    timed_ms: float = 20.0
    flush_bytes: int = 256 << 20  # twice the largest L2


def in_turns(calls: Sequence[tuple[Callable[[], object], Setting]], method: Method) -> list[list[float]]:
    """Each call's milliseconds in each round. Its setting is entered around a whole turn, and is not timed."""
    flush = torch.zeros(method.flush_bytes // 4, dtype=torch.float32, device=method.device)
    rounds: list[list[float]] = [[] for _ in calls]
    for _ in range(method.rounds):
        for (run, setting), times in zip(calls, rounds):
            time.sleep(method.pause_s)
            with setting():
                times.append(_milliseconds(run, flush, method))
    return rounds


def _milliseconds(run: Callable[[], object], flush: torch.Tensor, method: Method) -> float:
    """The median of as many calls as fit in a turn. Each follows a flush."""

    def prepare() -> None:
        flush.sum()  # Writing would fill L2 with dirty lines, and the call would pay for their way back to memory.
        torch.cuda._sleep(HEAD_START_CYCLES)  # type: ignore[no-untyped-call]

    def call() -> None:
        prepare()
        run()

    start, end = _events()
    start.record()
    for _ in range(method.probes):
        call()
    end.record()
    torch.cuda.synchronize()
    estimate = start.elapsed_time(end) / method.probes

    pairs = [_events() for _ in range(max(int(method.timed_ms / estimate), 1))]
    for _ in range(max(int(method.warm_ms / estimate), 1)):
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
