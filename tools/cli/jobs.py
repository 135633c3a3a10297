"""Lowers and compiles many variants at once, and shows the progress."""

import os
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from turnout.dsl.declarations import Choice
from turnout.dsl.ir.statements import Program
from turnout.dsl.switches import spell_all
from turnout.lowering.driver.blueprint import Blueprint
from turnout.lowering.driver.toolchain import abandon_jobs
from turnout.providers.blueprints import blueprint_of
from turnout.runtime.bundle import Compiled
from turnout.tools.cli.processes import in_processes_if_many
from turnout.tools.cli.variants import naming
from turnout.tools.tune.candidates import described

DEFAULT_JOBS = 16  # Each takes about 400 MB.
Jobs = Annotated[
    int | None, typer.Option("-j", "--jobs", metavar="N", min=1, help="Processes to run at once; one to a core.")
]


def job_count(asked: int | None) -> int:
    return asked or min(len(os.sched_getaffinity(0)), DEFAULT_JOBS)


def named_blueprint(program: Program, choice: Choice) -> Blueprint:
    with naming(program.label):
        return blueprint_of(program, choice)


def compile_all(traced: Sequence[tuple[Program, Choice]], jobs: int) -> tuple[list[Compiled], int]:
    """Lowers every variant before it compiles any, so a mistake in the last one shows early."""
    blueprints = in_processes_if_many(lambda number: named_blueprint(*traced[number]), len(traced), jobs)
    return compile_blueprints(list(blueprints), jobs)


def compile_blueprints(blueprints: Sequence[Blueprint], jobs: int) -> tuple[list[Compiled], int]:
    """The variants in order, and how many the cache had. Each is cached as it finishes, so a stopped build resumes."""
    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = progress.add_task("Compiling", total=len(blueprints))
    numbers = iter(range(1, len(blueprints) + 1))

    def finish(blueprint: Blueprint) -> tuple[Compiled, bool]:
        with naming(blueprint.label):
            cached = blueprint.from_cache()
            compiled = cached or blueprint.compile()
        line = f"[{next(numbers)}/{len(blueprints)}] {blueprint.label}"
        notes = _notes(compiled, bool(cached))
        console.print(f"{line} ({spell_all(notes)})" if notes else line)
        progress.advance(task)
        return compiled, bool(cached)

    with progress, ThreadPoolExecutor(jobs) as pool:
        try:
            futures = [pool.submit(finish, blueprint) for blueprint in blueprints]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            abandon_jobs()
            raise
    results = [future.result() for future in futures]
    return [compiled for compiled, _ in results], sum(cached for _, cached in results)


def _notes(compiled: Compiled, cached: bool) -> list[str]:
    """What a variant's line of progress says after its label."""
    variant, notes = compiled.variant, []
    if variant.changes:
        notes.append(described(variant.changes))
    if cached:
        notes.append("cached")
    notes += [f"spills {launch.spilled_bytes} bytes" for launch in variant.launches if launch.spilled_bytes]
    notes += [f"ptxas notice {notice}" for launch in variant.launches for notice in launch.notices]
    return notes
