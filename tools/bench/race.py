"""The method: check each contender against float64, then time those that pass in interleaved rounds."""

import math
from collections.abc import Sequence

import torch

from turnout.dsl.errors import VariantError
from turnout.tools.bench.contenders import Contender
from turnout.tools.bench.problems import Problem
from turnout.tools.bench.report import Result
from turnout.tools.bench.timing import Method, in_turns

TOLERANCE = {torch.bfloat16: 4e-3, torch.float32: 1e-4}  # on |got - exact| / |exact|, unless a problem has its own


def race(problem: Problem, contenders: Sequence[Contender], method: Method) -> dict[str, Result]:
    exact = problem.exact()
    results = {each.name: Result(each.rivals, target=each.target, absent=each.absent) for each in contenders}
    present = [each for each in contenders if not each.absent]
    for each in present:
        results[each.name].fault = _fault(problem, each, exact)
    right = [each for each in present if not results[each.name].fault]
    for each, times in zip(right, in_turns([(each.run, each.setting) for each in right], method)):
        results[each.name].rounds = [(each.work or problem.work) / milliseconds / 1e9 for milliseconds in times]
    return results


def spoil(outputs: Sequence[torch.Tensor]) -> None:
    """So that no contender passes on what another wrote."""
    for output in outputs:
        output.fill_(math.nan if output.is_floating_point() else torch.iinfo(output.dtype).max)


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.detach().double() - want).norm() / want.norm())


def _fault(problem: Problem, contender: Contender, exact: Sequence[torch.Tensor]) -> str | None:
    """Runs a contender once, and says why it must not be timed, if there is a reason."""
    spoil(problem.outputs)
    try:
        with contender.setting():
            own = contender.run()
    except (VariantError, torch.OutOfMemoryError):  # The bundle or the card falls short, and not the contender.
        raise
    except Exception as error:  # A library may fail in any way, and that must lose only its own figure.
        first_line, *_ = str(error).strip().splitlines() or [""]
        return f"failed: {type(error).__name__}: {first_line}"
    finally:
        torch.cuda.synchronize()
    if contender.work:  # A yardstick does other work, so there is nothing to compare.
        return None
    results = [own] if isinstance(own, torch.Tensor) else own or problem.outputs
    for got, want in zip(results, exact):
        off = relative_error(got, want)
        if not off < (getattr(problem, "tolerance", None) or TOLERANCE[got.dtype]):
            return f"wrong: a relative error of {off:.1e}"
    return None
