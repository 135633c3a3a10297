"""Results as a table, a verdict and JSON."""

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from race import Result

UNITS = dict.fromkeys(("decoding", "rows", "scan"), "GB/s")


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
    kernel: str
    title: str
    results: dict[str, Result]

    def ratio(self, ours: str, other: str) -> float | None:
        first, second = self.results[ours].speed, self.results[other].speed
        return first / second if first and second else None

    @property
    def ratios(self) -> list[Ratio]:
        pairs = [(branch, name) for name, result in self.results.items() for branch in result.rivals]
        return [Ratio(*pair, value, self.results[pair[1]].target) for pair in pairs if (value := self.ratio(*pair))]

    @property
    def columns(self) -> list[str]:
        """Our branches and the libraries. What a branch is held against is shown as a ratio."""
        return [name for name, result in self.results.items() if not result.rivals]

    def __str__(self) -> str:
        speeds = (self.results[name].speed for name in self.columns)
        line = f"{self.title:<26}" + "".join(f"{speed:7.0f}" if speed else f"{'-':>7}" for speed in speeds)
        for ratio in self.ratios:
            line += f"  {ratio.branch}/{ratio.reference} {ratio.value:.3f}"
            line += (" ok" if ratio.reached else f" UNDER {ratio.target}") * bool(ratio.target)
        return line


@dataclass
class Report:
    machine: Mapping[str, str]
    branches: Sequence[str]
    rows: list[Row] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether every branch was right, and reached each target whose yardstick was timed."""
        faults = [row.results[branch].fault for row in self.rows for branch in self.branches if branch in row.results]
        return not any(faults) and all(ratio.reached for row in self.rows for ratio in row.ratios)

    def json(self) -> str:
        rows = [
            {
                "kernel": row.kernel,
                "problem": row.title,
                "unit": UNITS.get(row.kernel, "TFLOP/s"),
                "speed": {name: result.speed for name, result in row.results.items()},
                "rounds": {name: result.rounds for name, result in row.results.items()},
                "faults": {name: result.fault for name, result in row.results.items() if result.fault},
                "ratios": [ratio._asdict() | {"reached": ratio.reached} for ratio in row.ratios],
            }
            for row in self.rows
        ]
        return json.dumps({"machine": self.machine, "rows": rows}, indent=1) + "\n"

    def __str__(self) -> str:
        lines = [", ".join(f"{name} {value}" for name, value in self.machine.items())]
        for kernel in dict.fromkeys(row.kernel for row in self.rows):
            rows = [row for row in self.rows if row.kernel == kernel]
            header = f"{kernel + ' ' + UNITS.get(kernel, 'TFLOP/s'):<26}" + "".join(
                f"{name:>7}" for name in rows[0].columns
            )
            lines += ["", header, *map(str, rows), *self._means(rows)]
        return "\n".join([*lines, "", *self._verdict()])

    def _means(self, rows: Sequence[Row]) -> Iterator[str]:
        for library in (name for name in rows[0].columns if name not in self.branches):
            line = f"{'mean / ' + library:<26}"
            for branch in self.branches:
                ratios = [ratio for row in rows if (ratio := row.ratio(branch, library))]
                line += f"{statistics.geometric_mean(ratios):7.2f}" if ratios else f"{'-':>7}"
            yield line

    def _verdict(self) -> Iterator[str]:
        results = [(row, name, result) for row in self.rows for name, result in row.results.items()]
        yield from (f"{name} at {row.title} {result.fault}" for row, name, result in results if result.fault)
        if spreads := [max(result.rounds) / min(result.rounds) - 1 for _, _, result in results if result.rounds]:
            yield f"Rounds differ by {statistics.median(spreads):.1%} at the median, and {max(spreads):.1%} at most."
        if ratios := [ratio for row in self.rows for ratio in row.ratios if ratio.target]:
            yield f"{sum(ratio.reached for ratio in ratios)} of {len(ratios)} ratios reach their target."
