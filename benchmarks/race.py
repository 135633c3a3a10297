"""The method: check each contender against float64, then time those that pass in interleaved rounds."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from problems import Contender, Problem

ROUNDS = 3
PAUSE_S = 0.1  # before each turn, since a card slows as it draws power
PROBES, WARM_MS, TIMED_MS = 5, 3.0, 20.0
FLUSH_BYTES = 256 << 20  # several times any L2
HEAD_START_CYCLES = 500_000  # The card waits this long before a call, so that it never waits for the host within one.
TOLERANCE = {torch.bfloat16: 4e-3, torch.float32: 1e-4}  # on |got - exact| / |exact|, unless a problem has its own


@dataclass
class Result:
    rivals: tuple[str, ...]
    fault: str | None = None  # why it was not timed
    rounds: list[float] = field(default_factory=list)  # TFLOP/s, or GB/s
    target: float = 0.97

    @property
    def speed(self) -> float | None:
        return statistics.median(self.rounds) if self.rounds else None


def race(problem: Problem, contenders: Sequence[Contender]) -> dict[str, Result]:
    exact = problem.exact()
    results = {each.name: Result(each.rivals, _fault(problem, each, exact), [], each.target) for each in contenders}
    flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    for contender in [each for each in contenders if not results[each.name].fault] * ROUNDS:
        time.sleep(PAUSE_S)
        with contender.setting():
            results[contender.name].rounds.append(
                (contender.work or problem.work) / _milliseconds(contender.run, flush) / 1e9
            )
    return results


def _fault(problem: Problem, contender: Contender, exact: Sequence[torch.Tensor]) -> str | None:
    for output in problem.outputs:
        output.fill_(math.nan)
    try:
        with contender.setting():
            own = contender.run()
    except RuntimeError as error:  # A library may have no kernel for this card and size.
        return f"failed: {str(error).strip().splitlines()[0]}"
    finally:
        torch.cuda.synchronize()
    for got, want in zip(problem.outputs if own is None else [own], [] if contender.work else exact):
        off = ((got.double() - want).norm() / want.norm()).item()
        if not off < getattr(problem, "tolerance", TOLERANCE[got.dtype]):
            return f"wrong: a relative error of {off:.1e}"
    return None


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
