"""The tables of `turnout bench`. A case is one problem on one branch, so that a fault in one costs no other's figure.

Options: `tables` names them. `other_branches` takes those in place of the card's own. `headline` takes a few sizes.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import turnout as tn
from turnout.tools.bench.problems import Entry
from turnout.tools.bench.scale import Scale
from turnout.tools.bench.speed import TABLES, measure, measure_ceilings
from turnout.tools.card_kit.protocol import FAILED, PASSED, Job, Outcome
from turnout.tools.card_kit.worker import Line, on_card


def serve(job: Job, line: Line) -> None:
    branches = job.branches[1:] if job.options.get("other_branches") else job.branches[:1]
    quick = job.quick or job.options.get("headline", False)
    kernels = tn.open_bundle(Path(job.unpacked, "bundle"))
    with on_card(job) as scale:
        cases: dict[str, Callable[[], Outcome]] = {}
        for branch in branches:
            for table in job.options["tables"]:
                for entry in TABLES[table].entries(scale, quick):
                    if _is_measured(table, entry, branch, quick):
                        cases[f"{branch} {table} {entry.title}"] = partial(_race, table, entry, branch, kernels, scale)
        ceilings = {"ceilings": lambda: Outcome(PASSED, data={"ceilings": measure_ceilings(scale)})}
        line.serve({**ceilings, **cases} if cases else {})


def _is_measured(table: str, entry: Entry, branch: str, quick: bool) -> bool:
    if branch not in TABLES[table].branches or branch not in entry.branches:
        return False
    # To build in time, the quick kit has more than one head size only for sm90.
    other_head_size = entry.title.startswith("d=") and not entry.title.startswith("d=128 ")
    return branch == "sm90" or not (quick and other_head_size)


def _race(table: str, entry: Entry, branch: str, kernels: Mapping[str, tn.Kernel], scale: Scale) -> Outcome:
    row = measure(table, entry, [branch], kernels, scale)
    # A card may lack a peer's kernel. In a rehearsal, a peer that fails was called wrongly.
    judged = row.results if scale.device == "cpu" else [branch]
    faults = [f"{name} {row.results[name].fault}" for name in judged if row.results[name].fault]
    return Outcome(FAILED if faults else PASSED, "\n".join(faults), {"row": dataclasses.asdict(row)})
