"""Times a bundle's schedules on the calls that a user's program makes, with that program's own tensors."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from turnout.dsl.errors import ArgumentError
from turnout.dsl.labels import label
from turnout.runtime import dispatch
from turnout.runtime.arguments import listed
from turnout.runtime.bundle import Bundle
from turnout.runtime.launcher import Loaded, Prepared
from turnout.runtime.manifest import Json, Variant
from turnout.tools.bench.timing import Method, in_turns
from turnout.tools.tune.candidates import LEAST_GAIN, described

MOST_CALLS = 8  # that are timed, for one variant
TOLERANCE = 0.02  # on the norm of the difference, over that of the result


@dataclass
class Trial:
    """The schedules of one variant. The first is the kernel's own."""

    kernel: str
    schedules: list[Variant]
    card: str
    calls: list[str] = field(default_factory=list)
    times: dict[int, list[float]] = field(default_factory=dict)  # by schedule: milliseconds for each call
    faults: dict[int, str] = field(default_factory=dict)

    @property
    def speedups(self) -> dict[int, float]:
        """The geometric mean over the calls, for each schedule that was right in all."""
        means = {n: statistics.geometric_mean(times) for n, times in self.times.items() if n not in self.faults}
        return {n: means[0] / mean for n, mean in means.items()}

    @property
    def best(self) -> int:
        """The fastest schedule, or the kernel's own if none beats that by more than noise."""
        speedups = self.speedups
        fastest = max(speedups, key=speedups.__getitem__)
        return fastest if speedups[fastest] >= LEAST_GAIN else 0

    def report(self) -> Iterator[str]:
        """A line for each call that was timed, then one for each schedule, fastest first."""
        yield from (f"  {call}" for call in self.calls)
        speedups = self.speedups
        verdicts = {n: f"{speedups[n]:.3f}" for n in sorted(speedups, key=speedups.__getitem__, reverse=True)}
        verdicts[self.best] += ", chosen"
        for n, verdict in (verdicts | self.faults).items():
            changes = self.schedules[n].changes
            yield f"    {described(changes) if changes else 'its own'}: {verdict}"

    def finding(self, number: int) -> Json:
        """What a tuning file says of one of the schedules."""
        speedup = round(self.speedups[number], 3)
        return {"changes": self.schedules[number].changes, "speedup": speedup, "card": self.card, "calls": self.calls}


@contextlib.contextmanager
def watching(
    bundle: Bundle, method: Method, is_wanted: Callable[[Variant], bool] = lambda schedule: True
) -> Iterator[dict[str, Trial]]:
    """Gives trials, by title, that fill as calls are made. The kernel's own schedule is timed beside those wanted."""
    trials: dict[str, Trial] = {}

    def observe(planned: dispatch.Planned, tensors: dict[str, Any]) -> None:
        kernel, prepared = planned.kernel, planned.prepared
        if not prepared or prepared.on_host or not prepared.packers or kernel not in bundle.kernels:
            return
        served = prepared.loaded.variant
        schedules = [
            each
            for each in bundle.kernels[kernel].variants
            if (each.arch, each.choice) == (served.arch, served.choice) and (not each.changes or is_wanted(each))
        ]
        schedules.sort(key=lambda each: bool(each.changes))  # A later build may have put a tuned one first.
        if (
            len(schedules) > 1
            and any(served.fingerprint == each.fingerprint for each in schedules)
            and all(map(torch.is_tensor, tensors.values()))
        ):
            card = torch.cuda.get_device_properties(next(iter(tensors.values())).device).name
            title = label(served.arch, served.choice, bundle.kernels[kernel].interface.axes)
            trial = trials.setdefault(f"{kernel}: {title}", Trial(kernel, schedules, card))
            if len(trial.calls) < MOST_CALLS:
                _measure(bundle, trial, prepared, tensors, method)

    dispatch.observers.append(observe)
    try:
        yield trials
    finally:
        dispatch.observers.remove(observe)


def _differ(got: torch.Tensor, want: torch.Tensor) -> bool:
    """By more than rounding. One element that overflows counts, though it would not move a norm."""
    if not torch.equal(got.isfinite(), want.isfinite()):
        return True
    got, want = got.nan_to_num(0, 0, 0), want.nan_to_num(0, 0, 0)
    return bool((got - want).norm() > TOLERANCE * want.norm())


def _measure(bundle: Bundle, trial: Trial, prepared: Prepared, tensors: dict[str, Any], method: Method) -> None:
    """Checks and times each schedule on one call. It leaves the tensors as they were."""
    written = {name: tensor.data for name, tensor in tensors.items() if name in prepared.written}
    results = [name for name in bundle.kernels[trial.kernel].interface.results if name in written]
    saved = {name: tensor.clone() for name, tensor in written.items()}
    addresses = tuple(tensor.data_ptr() for tensor in tensors.values())

    def restore() -> None:
        for name, tensor in written.items():
            tensor.copy_(saved[name])

    runs = {}
    wanted: dict[str, torch.Tensor] = {}  # the results of the kernel's own schedule, which runs first
    for n, variant in enumerate(trial.schedules):
        if n in trial.faults:
            continue
        loaded = Loaded(bundle.load(variant), prepared.context.device, prepared.loaded.cubin_fits)
        try:
            run = partial(Prepared(loaded, prepared.context, prepared.call, prepared.written).run, addresses)
        except ArgumentError as refusal:
            trial.faults[n] = f"it refuses a call: {refusal}"
            continue
        run()
        for name in results:
            got = written[name].double()
            if _differ(got, wanted.setdefault(name, got.clone())):
                trial.faults[n] = f"it gives another {name}"
        restore()
        if n not in trial.faults:
            runs[n] = run
    for n, rounds in zip(runs, in_turns([(run, contextlib.nullcontext) for run in runs.values()], method)):
        trial.times.setdefault(n, []).append(statistics.median(rounds))
    restore()
    trial.calls.append(listed({name: prepared.call.tensors[name] for name in tensors}))
