"""The method: check each contender against float64, then time those that pass in interleaved rounds."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from turnout._bench.problems import Contender, Problem
from turnout._bench.timing import in_turns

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
    right = [each for each in contenders if not results[each.name].fault]
    for each, times in zip(right, in_turns([(each.run, each.setting) for each in right])):
        results[each.name].rounds = [(each.work or problem.work) / milliseconds / 1e9 for milliseconds in times]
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
