"""The folder of results. Every outcome is on disk as soon as it is known, so a run that is cut off loses nothing."""

import dataclasses
import json
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from turnout.dsl.errors import ArgumentError
from turnout.tools.card_kit.protocol import FAULTS, NOT_RUN, Outcome

KIND = "turnout card kit results"
JSON, REPORT, INPUTS, TUNING = "results.json", "report.txt", "inputs.zip", "tuning.json"

Outcomes = dict[str, Outcome]  # by case


@dataclass
class StageResults:
    steps: dict[str, Outcomes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    finished: bool = False

    def cases(self) -> list[tuple[str, Outcome]]:
        return [case for outcomes in self.steps.values() for case in outcomes.items()]

    @property
    def faults(self) -> list[tuple[str, Outcome]]:
        return [(name, outcome) for name, outcome in self.cases() if outcome.status in FAULTS]

    @property
    def has_cases_left(self) -> bool:
        return any(outcome.status == NOT_RUN for _, outcome in self.cases())


class Results:
    def __init__(self, folder: Path, kit: dict[str, Any], machine: dict[str, str], rehearsal: bool) -> None:
        """Takes up what an earlier run of the same kit on the same machine left in the folder."""
        self.folder, self.kit, self.machine, self.rehearsal = folder, kit, machine, rehearsal
        self.stages: dict[str, StageResults] = {}
        if (folder / JSON).exists():
            self._read()
        elif taken := [name for name in (REPORT, INPUTS, TUNING) if (folder / name).exists()]:
            raise ArgumentError(f"{folder / taken[0]} is not a kit's, and would be overwritten; choose another -o")
        folder.mkdir(parents=True, exist_ok=True)

    @property
    def _heading(self) -> dict[str, Any]:
        return {"kind": KIND, "rehearsal": self.rehearsal, "kit": self.kit, "machine": self.machine}

    def _read(self) -> None:
        way_out = "move it away, or choose another folder with -o"
        try:
            earlier = json.loads((self.folder / JSON).read_bytes())
            others = [key for key, value in self._heading.items() if earlier[key] != value]
            for name, stage in earlier["stages"].items():
                steps = {
                    title: {case: Outcome(**outcome) for case, outcome in outcomes.items()}
                    for title, outcomes in stage["steps"].items()
                }
                self.stages[name] = StageResults(**stage | {"steps": steps})
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ArgumentError(f"{self.folder / JSON} is damaged, or is not a kit's; {way_out}") from None
        if others:
            what = "kind of run" if others[0] == "rehearsal" else others[0]
            raise ArgumentError(f"{self.folder / JSON} has the results of another {what}; {way_out}")

    def encoded(self) -> bytes:
        stages = {name: dataclasses.asdict(stage) for name, stage in self.stages.items()}
        return json.dumps(self._heading | {"stages": stages}, indent=1).encode() + b"\n"

    def keep_inputs(self, case: str, files: list[Path]) -> list[str]:
        """Returns their names in the archive. It is one file, since results are often sent by hand."""
        names = []
        for file in files:
            with zipfile.ZipFile(self.folder / INPUTS, "a", zipfile.ZIP_DEFLATED) as archive:
                stem = re.sub(r"\W+", "-", case, flags=re.ASCII).strip("-")
                names.append(f"{len(archive.namelist())}-{stem}{file.suffix}")
                archive.write(file, names[-1])
        return names
