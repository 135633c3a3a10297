"""Results as a table, a verdict and JSON."""

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from turnout.tools.bench.goals import Goal

# Memory bounds these tables, and the models' table of each name.
_MEMORY_BOUNDS = ("skinny", "decoding", "latent", "rows", "scan", "scan-backward", "step", "layer", "others")
PEERS = ("cuBLAS", "cuDNN", "FA2", "Flex", "compile", "Triton", "mamba", "torch")


def unit_of(table: str) -> str:
    return "GB/s" if table.removeprefix("model-") in _MEMORY_BOUNDS else "TFLOP/s"


@dataclass
class Result:
    """One contender's, on one problem."""

    rivals: Sequence[str]
    fault: str | None = None  # why it was not timed
    rounds: list[float] = field(default_factory=list)  # TFLOP/s, or GB/s
    target: float = 0.97
    absent: str = ""  # why it was not even tried

    @property
    def speed(self) -> float | None:
        return statistics.median(self.rounds) if self.rounds else None


class Ratio(NamedTuple):
    branch: str
    reference: str
    value: float
    target: float

    @property
    def reached(self) -> bool:
        return self.value >= self.target


@dataclass
class Row:
    """A line of a table: the results of all the contenders on one problem, with Turnout's branches first."""

    kernel: str
    title: str
    results: dict[str, Result]
    ceiling: float | None = None  # the card's best rate in this row's unit
    own_unit: str = ""  # where a table's problems differ in it

    @property
    def unit(self) -> str:
        return self.own_unit or unit_of(self.kernel)

    def padded(self, title: str) -> str:
        """To the width of its table's first column."""
        return title.ljust(46 if self.kernel.startswith("model-") else 26)

    @property
    def ours(self) -> str:
        """The card's own branch, or the first that was asked for."""
        return next(iter(self.results))

    @property
    def fastest_peer(self) -> str | None:
        speeds = {name: result.speed for name, result in self.results.items() if name in PEERS and result.speed}
        return max(speeds, key=speeds.__getitem__, default=None)

    @property
    def over_peer(self) -> float | None:
        peer = self.fastest_peer
        return self.ratio(self.ours, peer) if peer else None

    @property
    def share(self) -> float | None:
        speed = self.results[self.ours].speed
        return speed / self.ceiling if speed and self.ceiling else None

    def ratio(self, ours: str, other: str) -> float | None:
        """The first's speed over the second's, if both were timed."""
        if not {ours, other} <= self.results.keys():
            return None
        first, second = self.results[ours].speed, self.results[other].speed
        return first / second if first and second else None

    @property
    def ratios(self) -> list[Ratio]:
        ratios = []
        for name, result in self.results.items():
            for branch in result.rivals:
                if value := self.ratio(branch, name):
                    ratios.append(Ratio(branch, name, value, result.target))
        return ratios

    @property
    def columns(self) -> list[str]:
        """Our branches and the libraries. What a branch is held against is shown as a ratio."""
        return [name for name, result in self.results.items() if not result.rivals]

    @property
    def heading(self) -> tuple[str, ...]:
        """Rows that agree in this are printed together."""
        return self.kernel, self.unit, *self.columns

    def __str__(self) -> str:
        speeds = (self.results[name].speed for name in self.columns)
        line = self.padded(self.title) + "".join(f"{speed:7.0f}" if speed else f"{'-':>7}" for speed in speeds)
        if self.share:
            line += f"  {self.share:4.0%} of the ceiling"
        if self.over_peer:
            line += f"  {self.over_peer:.2f} of {self.fastest_peer}"
        for ratio in self.ratios:
            line += f"  {ratio.branch}/{ratio.reference} {ratio.value:.3f}"
            if ratio.target:
                line += " ok" if ratio.reached else f" UNDER {ratio.target}"
        return line


def _ratios(rows: Sequence[Row], branch: str, other: str) -> list[float]:
    """Of the rows in which both were timed."""
    return list(filter(None, (row.ratio(branch, other) for row in rows)))


class Standing(NamedTuple):
    """How the ratios of a run stand to a goal."""

    goal: Goal
    mean: float
    least: float

    @property
    def reached(self) -> bool:
        return self.mean >= self.goal.mean and self.least >= self.goal.least

    def __str__(self) -> str:
        goal = self.goal
        wanted = f"{goal.mean}, and at least {goal.least}" if goal.least else f"{goal.mean}"
        found = f"{goal.table}, {goal.branch} over {goal.peer}: mean {self.mean:.2f}, least {self.least:.2f}"
        return f"{found}. The goal is {wanted}: {'ok' if self.reached else 'UNDER'}"


@dataclass
class Report:
    machine: Mapping[str, str]
    branches: Sequence[str]
    rows: list[Row] = field(default_factory=list)
    goals: Sequence[Goal] = ()
    ceilings: dict[str, float] = field(default_factory=dict)  # by unit
    too_large: list[str] = field(default_factory=list)  # the problems that the card's memory does not hold

    def add(self, row: Row) -> None:
        row.ceiling = self.ceilings.get(row.unit)
        self.rows.append(row)

    def standings(self) -> Iterator[Standing]:
        """One for each goal that was measured."""
        for goal in self.goals:
            rows = [row for row in self.rows if row.kernel == goal.table and row.title.startswith(goal.titles)]
            ways = [goal, goal._replace(peer="copy", mean=goal.share_of_copy)] if goal.share_of_copy else [goal]
            standings = []
            for way in ways:
                if ratios := _ratios(rows, way.branch, way.peer):
                    standings.append(Standing(way, statistics.geometric_mean(ratios), min(ratios)))
            if standings:
                yield max(standings, key=lambda standing: standing.reached)

    @property
    def passed(self) -> bool:
        """Whether every branch was right, and reached each target whose yardstick was timed."""
        faults = [row.results[branch].fault for row in self.rows for branch in self.branches if branch in row.results]
        reached = [ratio.reached for row in self.rows for ratio in row.ratios]
        return not any(faults) and all(reached) and all(standing.reached for standing in self.standings())

    def json(self) -> str:
        return json.dumps(self.summary(), indent=1) + "\n"

    def summary(self) -> dict[str, object]:
        rows = [
            {
                "kernel": row.kernel,
                "problem": row.title,
                "unit": row.unit,
                "share_of_ceiling": row.share,
                "fastest_peer": row.fastest_peer,
                "over_fastest_peer": row.over_peer,
                "speed": {name: result.speed for name, result in row.results.items()},
                "rounds": {name: result.rounds for name, result in row.results.items()},
                "faults": {name: result.fault for name, result in row.results.items() if result.fault},
                "ratios": [ratio._asdict() | {"reached": ratio.reached} for ratio in row.ratios],
            }
            for row in self.rows
        ]
        goals = [
            {
                "goal": standing.goal._asdict(),
                "mean": standing.mean,
                "least": standing.least,
                "reached": standing.reached,
            }
            for standing in self.standings()
        ]
        return {"machine": self.machine, "ceilings": self.ceilings, "goals": goals, "rows": rows}

    def __str__(self) -> str:
        lines = [", ".join(f"{name} {value}" for name, value in self.machine.items())]
        lines += [f"The ceiling measured is {rate:,.0f} {unit}." for unit, rate in self.ceilings.items()]
        for heading in dict.fromkeys(row.heading for row in self.rows):
            rows = [row for row in self.rows if row.heading == heading]
            header = rows[0].padded(f"{rows[0].kernel} {rows[0].unit}")
            header += "".join(f"{name:>7}" for name in rows[0].columns)
            lines += ["", header, *map(str, rows), *self._means(rows)]
        return "\n".join([*lines, "", *self._verdict()])

    def _means(self, rows: Sequence[Row]) -> Iterator[str]:
        for library in (name for name in rows[0].columns if name not in self.branches):
            line = rows[0].padded(f"mean / {library}")
            for branch in (name for name in rows[0].columns if name in self.branches):
                ratios = _ratios(rows, branch, library)
                line += f"{statistics.geometric_mean(ratios):7.2f}" if ratios else f"{'-':>7}"
            yield line

    def _verdict(self) -> Iterator[str]:
        results = [(row, name, result) for row in self.rows for name, result in row.results.items()]
        yield from (f"{name} at {row.title} {result.fault}" for row, name, result in results if result.fault)
        absences = (f"{name} was not run: {result.absent}." for _, name, result in results if result.absent)
        yield from dict.fromkeys(absences)
        yield from (f"{problem} was not run: it needs more memory than is free." for problem in self.too_large)
        yield from map(str, self.standings())
        if spreads := [max(result.rounds) / min(result.rounds) - 1 for _, _, result in results if result.rounds]:
            yield f"Rounds differ by {statistics.median(spreads):.1%} at the median, and {max(spreads):.1%} at most."
        if ratios := [ratio for row in self.rows for ratio in row.ratios if ratio.target]:
            yield f"{sum(ratio.reached for ratio in ratios)} of {len(ratios)} ratios reach their target."
