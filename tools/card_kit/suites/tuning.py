"""The rivals of `rivals.py`. A case times one schedule on its problems, or an option's values on one problem."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

from turnout.dsl.switches import spell
from turnout.runtime.bundle import Bundle
from turnout.runtime.manifest import Variant
from turnout.runtime.tuning import key_of
from turnout.tools.bench.catalogue import from_source, matching
from turnout.tools.bench.problems import Entry
from turnout.tools.bench.race import race
from turnout.tools.bench.scale import Scale
from turnout.tools.card_kit.options import unseen_setting, with_option
from turnout.tools.card_kit.protocol import FAILED, PASSED, SKIPPED, Job, Outcome
from turnout.tools.card_kit.rivals import Option, Schedules, rivals_of
from turnout.tools.card_kit.worker import Line, on_card
from turnout.tools.tune.candidates import described
from turnout.tools.tune.trials import watching

Case = tuple[str, Callable[[], Outcome]]


def serve(job: Job, line: Line) -> None:
    branch = job.branches[0]
    with on_card(job) as scale:
        options: list[Case] = []
        schedules: list[Case] = []
        for number, rival in enumerate(rivals_of(job.quick)):
            if branch not in rival.branches:
                continue
            if isinstance(rival, Schedules):
                schedules += _schedule_cases(Bundle(Path(job.unpacked, "tuning", f"{number:02}")), rival, branch, scale)
            else:
                for name, entry in matching(rival.problems, scale).items():
                    options.append((f"{name}: {rival.name}", partial(race_option, rival, entry, branch, scale)))
        line.serve(dict(options + schedules))  # The options are few, so they come first.


def _schedule_cases(bundle: Bundle, rival: Schedules, branch: str, scale: Scale) -> Iterator[Case]:
    for variant in bundle.kernels[rival.kernel].variants:
        if variant.changes and str(variant.arch) == branch:
            axes = [f"{axis}={spell(value)}" for axis, value in variant.choice.items() if value is not False]
            name = f"{rival.kernel} {' '.join(axes)}: {described(variant.changes)}"
            yield name, partial(_try_schedule, bundle, rival, variant, scale)


def _try_schedule(bundle: Bundle, rival: Schedules, variant: Variant, scale: Scale) -> Outcome:
    with (
        mock.patch.dict(os.environ, unseen_setting(str(bundle.folder))),  # Only a first call of some sizes is timed.
        watching(bundle, scale.method, lambda schedule: schedule is variant) as trials,
    ):
        for entry in matching(rival.problems, scale).values():
            ours = entry.make().ours(from_source(), str(variant.arch))
            with ours.setting():
                ours.run()
    if not trials:
        return Outcome(SKIPPED, "at these sizes and on this card, its problems take another variant")
    (trial,) = trials.values()
    if trial.faults:
        return Outcome(FAILED, "\n".join(trial.faults.values()))
    tuned = key_of(rival.kernel, variant.arch, variant.choice)
    return Outcome(PASSED, data={"tuned": tuned, "finding": trial.finding(1)})


def race_option(option: Option, entry: Entry, branch: str, scale: Scale) -> Outcome:
    problem = entry.make()
    own = problem.ours(from_source(), branch)
    results = race(problem, [own, *(with_option(own, option, value) for value in option.values)], scale.method)
    faults = {name: result.fault for name, result in results.items() if result.fault}
    if scale.is_small and faults and all(fault.startswith("failed: ArgumentError") for fault in faults.values()):
        return Outcome(SKIPPED, "a value does not suit the rehearsal's sizes")
    own_speed = results.pop(own.name).speed
    speedups = {name: result.speed / own_speed for name, result in results.items() if result.speed and own_speed}
    detail = "\n".join(f"{name} {fault}" for name, fault in faults.items())
    return Outcome(FAILED if faults else PASSED, detail, {"speedups": speedups})
