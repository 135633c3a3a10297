"""Lowers and compiles many variants at once, and shows the progress."""

import os
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from turnout._tune.candidates import described
from turnout.cli.variants import naming
from turnout.dsl.declarations import Choice
from turnout.dsl.ir.statements import Program
from turnout.dsl.switches import spell_all
from turnout.lowering.build import Lowered, lower_variant
from turnout.lowering.toolchain import abandon_jobs
from turnout.runtime.bundle import Compiled

DEFAULT_JOBS = 16  # Each takes about 400 MB.
Jobs = Annotated[
    int | None, typer.Option("-j", "--jobs", metavar="N", min=1, help="Processes to run at once; one to a core.")
]


def job_count(asked: int | None) -> int:
    return asked or min(len(os.sched_getaffinity(0)), DEFAULT_JOBS)


def compile_all(traced: Sequence[tuple[Program, Choice]], jobs: int) -> tuple[list[Compiled], int]:
    """The variants in order, and how many the cache had. Each is cached as it finishes, so a stopped build resumes.

    This thread lowers, well ahead of the compilers, so a mistake in the last variant shows early.
    """
    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task, numbers = progress.add_task("Compiling", total=len(traced)), iter(range(1, len(traced) + 1))

    def finish(lowered: Lowered, cached: bool) -> Compiled:
        with naming(lowered.program.arch, lowered.choice):
            compiled = lowered.compile()
        notes = (
            [described(lowered.program.changes)] * bool(lowered.program.changes)
            + ["cached"] * cached
            + _notes(compiled)
        )
        console.print(f"[{next(numbers)}/{len(traced)}] {lowered.label}" + f" ({spell_all(notes)})" * bool(notes))
        progress.advance(task)
        return compiled

    futures: list[Future[Compiled]] = []
    hits = 0
    with progress, ThreadPoolExecutor(jobs) as pool:
        try:
            for program, choice in traced:
                with naming(program.arch, choice):
                    lowered = lower_variant(program, choice)
                hits += (cached := lowered.is_cached())
                futures.append(pool.submit(finish, lowered, cached))
                _raise_any_failure(futures, timeout=0)
            _raise_any_failure(futures, timeout=None)
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            abandon_jobs()
            raise
    return [future.result() for future in futures], hits


def _raise_any_failure(futures: Sequence[Future[Compiled]], timeout: float | None) -> None:
    for future in wait(futures, timeout, FIRST_EXCEPTION).done:
        future.result()


def _notes(compiled: Compiled) -> list[str]:
    launches = compiled.variant.launches
    spills = [f"spills {launch.spilled_bytes} bytes" for launch in launches if launch.spilled_bytes]
    return spills + [f"ptxas notice {notice}" for launch in launches for notice in launch.notices]
