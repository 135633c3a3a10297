"""Other schedules for the headline kernels. A case times one beside the kernel's own, at the benchmark's sizes."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import turnout as tn
from turnout.dsl.switches import spell
from turnout.runtime.bundle import Bundle
from turnout.runtime.manifest import Variant
from turnout.runtime.tuning import key_of
from turnout.tools.bench.problems import Attention, Gemm, Problem
from turnout.tools.bench.scale import Scale
from turnout.tools.bench.training import Backward
from turnout.tools.card_kit.protocol import FAILED, PASSED, Job, Outcome
from turnout.tools.card_kit.worker import Line, on_card
from turnout.tools.tune.candidates import described
from turnout.tools.tune.trials import watching


def serve(job: Job, line: Line) -> None:
    with on_card(job) as scale:
        cases = {}
        for bundle in map(Bundle, sorted(Path(job.unpacked, "tuning").iterdir())):
            for kernel, built in bundle.kernels.items():
                for variant in built.variants:
                    if variant.changes and str(variant.arch) == job.branches[0]:
                        cases[_name(kernel, variant)] = partial(_try, bundle, kernel, variant, scale)
        line.serve(cases)


def _name(kernel: str, variant: Variant) -> str:
    axes = [f"{axis}={spell(value)}" for axis, value in variant.choice.items() if value is not False]
    return f"{kernel} {' '.join(axes)}: {described(variant.changes)}"


def _problems(kernel: str, variant: Variant, scale: Scale) -> Iterator[Problem]:
    """Two sizes that take the variant."""
    if kernel == "gemm":
        return (Gemm(side, side, side, scale) for side in scale.squares[::2])
    kind = Backward if kernel == "attention_backward" else Attention
    d, causal = int(spell(variant.choice["head_dim"])), variant.choice["mask"] == "causal"
    return (kind(d, causal, length, scale) for length in scale.lengths[1:])


def _try(bundle: Bundle, kernel: str, variant: Variant, scale: Scale) -> Outcome:
    kernels = tn.open_bundle(bundle.folder)  # Afresh, since only a kernel's first call of some sizes is timed.
    with watching(bundle, scale.method, lambda schedule: schedule is variant) as trials:
        for problem in _problems(kernel, variant, scale):
            ours = problem.ours(kernels, str(variant.arch))
            with ours.setting():
                ours.run()
    (trial,) = trials.values()
    if trial.faults:
        return Outcome(FAILED, "\n".join(trial.faults.values()))
    return Outcome(PASSED, data={"tuned": key_of(kernel, variant.arch, variant.choice), "finding": trial.finding(1)})
