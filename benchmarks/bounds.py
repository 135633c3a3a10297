"""Profiles the benchmark's problems at full size with no card, and holds each call to the targets that need none.

Every time here is a lower bound from the card's peak rates, and no measurement. It exits with 1 if a call misses.
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import turnout as tn
from turnout.runtime.writing import write_atomically
from turnout.tools.bench.catalogue import from_source, matching
from turnout.tools.bench.problems import Entry, Problem
from turnout.tools.bench.report import unit_of
from turnout.tools.bench.scale import HOLLOW
from turnout.tools.profile import LaunchProfile, profiling
from turnout.tools.profile.cards import CARDS

CARD = "h100"
BRANCH = str(CARDS[CARD].branch)

LEAST_BUSY = 0.85
LEAST_SECTOR_USE = 0.95
MOST_BYTES, MOST_BYTES_OF_A_SCAN = 1.1, 1.6  # times the inputs and outputs
FILLS_THE_CARD_US = 4.0  # With less work than this for each multiprocessor, starting the launch takes as long.

HEADING = f"{'problem':<62}{'bound, us':>10}  {'by':<8}{'busy':>5}{'bytes':>7}{'sectors':>8}  misses"


@dataclass
class Call:
    """The figures of one problem's launches together."""

    problem: str
    bound_us: float = 0
    bound_by: str = ""  # the unit that sets the most of it
    busy: float = 0
    bytes_ratio: float = 0  # of DRAM's to the inputs and outputs in use
    sector_use: float = 0
    misses: list[str] = field(default_factory=list)
    launches: list[dict[str, object]] = field(default_factory=list)

    def __str__(self) -> str:
        figures = f"{self.bound_us:>10,.1f}  {self.bound_by:<8}{self.busy:>5.2f}{self.bytes_ratio:>7.2f}"
        return f"{self.problem:<62}{figures}{self.sector_use:>8.2f}  {'; '.join(self.misses)}".rstrip()


def judged(problem: str, launches: Sequence[LaunchProfile], bytes_in_use: float, is_streamed: bool) -> Call:
    """`is_streamed` says that memory should bound the call, whether or not it does."""
    total = sum(launch.bound_us for launch in launches)
    shares = {launch.bound_by: 0.0 for launch in launches}
    for launch in launches:
        shares[launch.bound_by] += launch.bound_us
    asked = sum(launch.l2_bytes for launch in launches)
    call = Call(
        problem,
        bound_us=total,
        bound_by=max(shares, key=shares.__getitem__),
        busy=sum(launch.busy * launch.bound_us for launch in launches) / total,
        bytes_ratio=sum(launch.bytes for launch in launches) / bytes_in_use,
        sector_use=sum(launch.sector_use * launch.l2_bytes for launch in launches) / asked,
        launches=[dataclasses.asdict(launch) for launch in launches],
    )
    call.misses = list(_misses(call, launches, is_streamed))
    return call


def _misses(call: Call, launches: Sequence[LaunchProfile], is_streamed: bool) -> Iterator[str]:
    could_fill_the_card = call.busy * call.bound_us >= FILLS_THE_CARD_US
    if could_fill_the_card and call.bound_by != "dram" and call.busy < LEAST_BUSY:
        yield f"busy under {LEAST_BUSY}"
    most_bytes = MOST_BYTES_OF_A_SCAN if call.problem.startswith(("scan ", "model-scan")) else MOST_BYTES
    if (is_streamed or call.bound_by == "dram") and call.bytes_ratio > most_bytes:
        yield f"bytes over {most_bytes}"
    if call.sector_use < LEAST_SECTOR_USE:
        yield f"sectors under {LEAST_SECTOR_USE}"
    if any(launch.loop_bank_conflicts for launch in launches):
        yield "bank conflicts in a loop"
    if any(launch.loop_spills for launch in launches):
        yield "spills in a loop"


def profiled(name: str, entry: Entry) -> Call:
    torch.manual_seed(0)
    problem = entry.make()
    ours = problem.ours(from_source(), BRANCH)
    try:
        with ours.setting(), profiling(CARD, lines=False) as launches:
            ours.prepare()
            launches.clear()
            ours.run()
    except tn.Error as refusal:
        return Call(name, misses=[f"refused: {str(refusal).splitlines()[0]}"])
    is_streamed = getattr(problem, "unit", unit_of(name.split()[0])) == "GB/s"
    return judged(name, launches, _bytes_in_use(problem, is_streamed), is_streamed)


def _bytes_in_use(problem: Problem, is_streamed: bool) -> float:
    """As the problem states them. Otherwise its work, if that is bytes, or else the tensors that it holds."""
    held = {id(value): value.nbytes for value in tree_leaves(vars(problem)) if isinstance(value, torch.Tensor)}
    return getattr(problem, "bytes_in_use", problem.work / 1000 if is_streamed else sum(held.values()))


def main(command_line: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="PROBLEM", help="a table, or names such as 'model-* gemma3*'")
    parser.add_argument("--json", type=Path, metavar="FILE", help="every launch's figures, rewritten after each call")
    parser.add_argument("--resume", action="store_true", help="keep the calls that FILE has, and profile the others")
    arguments = parser.parse_args(command_line)
    if arguments.resume and not arguments.json:
        parser.error("--resume needs --json FILE")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"there is no folder {arguments.json.parent}")
    try:
        entries = matching([each if " " in each else f"{each} *" for each in arguments.patterns or ["*"]], HOLLOW)
    except tn.ArgumentError as error:
        parser.error(str(error))

    calls: dict[str, Call] = {}
    if arguments.resume and arguments.json.exists():
        calls = {each["problem"]: Call(**each) for each in json.loads(arguments.json.read_text())}
    print(f"Lower bounds on {CARDS[CARD].title}. Nothing ran on a card.\n\n{HEADING}")
    for name, entry in entries.items():
        if name not in calls:
            calls[name] = profiled(name, entry)
            if arguments.json:
                write_atomically(arguments.json, json.dumps([vars(call) for call in calls.values()], indent=1).encode())
        print(calls[name], flush=True)
    missed = sum(bool(calls[name].misses) for name in entries)
    print(f"\n{len(entries) - missed} of {len(entries)} calls reach every target.")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
