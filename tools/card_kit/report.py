"""The results as a page for people to read, and the tuning file that they amount to."""

import textwrap
from collections import Counter
from collections.abc import Iterator

from turnout.runtime.tuning import Tuning
from turnout.runtime.writing import write_atomically
from turnout.tools.bench.goals import GOALS
from turnout.tools.bench.report import Report, Result, Row
from turnout.tools.card_kit.protocol import FAULTS, NOT_RUN, SKIPPED
from turnout.tools.card_kit.results import INPUTS, JSON, REPORT, TUNING, Outcomes, Results, StageResults
from turnout.tools.card_kit.stages import STAGES, stages_to_run
from turnout.tools.tune.candidates import LEAST_GAIN


def write(results: Results) -> None:
    write_atomically(results.folder / JSON, results.encoded())
    write_atomically(results.folder / REPORT, "\n".join([*page(results), ""]).encode())
    if "tuning" in results.stages:
        write_atomically(results.folder / TUNING, _best_schedules(results.stages["tuning"]).encoded())


def summary(results: Results) -> Iterator[str]:
    if results.rehearsal:
        yield "A REHEARSAL on the simulator. No card ran anything, and every time and speed is made up."
    kit = results.kit
    yield f"Turnout at commit {kit['commit']}, in the {'quick' if kit['quick'] else 'full'} kit of {kit['built']}"
    yield ", ".join(f"{name} {value}" for name, value in results.machine.items())
    yield ""
    for name in stages_to_run([], kit["quick"]):
        yield f"{name:<10} {_standing(name, results.stages[name]) if name in results.stages else 'not started'}"
    absent = dict.fromkeys(
        f"  {name}: {result.absent}"
        for stage in results.stages.values()
        for outcomes in stage.steps.values()
        for row in _rows(outcomes)
        for name, result in row.results.items()
        if result.absent
    )
    notes = [f"  {note}" for stage in results.stages.values() for note in stage.notes]
    if absent or notes:
        yield from ["", "Not rehearsed:" if results.rehearsal else "Not run:", *absent, *notes]


def page(results: Results) -> Iterator[str]:
    yield from summary(results)
    for name in (name for name in STAGES if name in results.stages):
        for title, outcomes in results.stages[name].steps.items():
            if outcomes:
                yield from ["", f"== {name}: {title}" if title != name else f"== {name}", _counts(outcomes)]
                yield from _comparisons(outcomes)
                yield from _tables(outcomes, on_hopper="capability 9.0" in results.machine["card"])
                yield from _schedules(outcomes)
                yield from _troubles(outcomes)


def _counts(outcomes: Outcomes) -> str:
    return _spelled(Counter(outcome.status for outcome in outcomes.values()))


def _spelled(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {status.upper() if status in FAULTS else status}" for status, count in counts.items())


def _standing(name: str, stage: StageResults) -> str:
    counts = _spelled(Counter(outcome.status for _, outcome in stage.cases())) or "no cases"
    if stage.finished:
        return f"{counts}, in {stage.seconds:.0f} s"
    return f"{counts}; unfinished, and `run {name}` goes on from there"


def _comparisons(outcomes: Outcomes) -> Iterator[str]:
    calls = [call for outcome in outcomes.values() for call in outcome.data.get("compared", ())]
    tried = [call for call in calls if call["equal"] is not None]
    if calls:
        differing = sum(bool(call["difference"]) for call in tried)
        same_bits = sum(call["equal"] == 1 for call in tried)
        yield (
            f"{len(tried)} calls also ran on the simulator: {differing} differ, and {same_bits} agree in every bit. "
            f"{len(calls) - len(tried)} were too large for it."
        )


def _rows(outcomes: Outcomes) -> Iterator[Row]:
    for row in (outcome.data["row"] for outcome in outcomes.values() if "row" in outcome.data):
        results = {name: Result(**result) for name, result in row["results"].items()}
        yield Row(row["kernel"], row["title"], results, own_unit=row.get("own_unit", ""))


def _tables(outcomes: Outcomes, on_hopper: bool) -> Iterator[str]:
    """The report of `turnout bench`, for each branch."""
    ceilings = outcomes["ceilings"].data.get("ceilings", {}) if "ceilings" in outcomes else {}
    reports: dict[str, Report] = {}
    for row in _rows(outcomes):
        reports.setdefault(row.ours, Report({}, [row.ours], goals=GOALS if on_hopper else (), ceilings=ceilings))
        reports[row.ours].add(row)
    yield from map(str, reports.values())


def _schedules(outcomes: Outcomes) -> Iterator[str]:
    for name, outcome in outcomes.items():
        if "finding" in outcome.data:
            yield f"{outcome.data['finding']['speedup']:.3f} times as fast as its own schedule: {name}"
        for value, speedup in outcome.data.get("speedups", {}).items():
            yield f"{speedup:.3f} times as fast as the call's own choice: {name.rpartition(': ')[0]}: {value}"


def _troubles(outcomes: Outcomes) -> Iterator[str]:
    skipped = Counter(outcome.detail for outcome in outcomes.values() if outcome.status == SKIPPED)
    yield from (f"{count} skipped: {reason}" for reason, count in skipped.items())
    if left := [name for name, outcome in outcomes.items() if outcome.status == NOT_RUN]:
        first, *others = left
        yield f"Not run yet: {first}, and {len(others)} more" if others else f"Not run yet: {first}"
    for name, outcome in outcomes.items():
        if outcome.status in FAULTS:
            yield from ["", f"{outcome.status.upper()}: {name}", textwrap.indent(outcome.detail.strip(), "    ")]
            if outcome.inputs:
                yield f"    Its inputs are in {INPUTS}: {', '.join(outcome.inputs)}"


def _best_schedules(stage: StageResults) -> Tuning:
    tuning = Tuning("")
    found = [outcome.data for _, outcome in stage.cases() if "finding" in outcome.data]
    for data in sorted(found, key=lambda data: data["finding"]["speedup"]):  # A later entry replaces an earlier one.
        if data["finding"]["speedup"] >= LEAST_GAIN:
            tuning.set(data["tuned"], data["finding"])
    return tuning
