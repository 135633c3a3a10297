"""Lowers and compiles many variants at once, and shows the progress."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from turnout.dsl.declarations import Choice
from turnout.dsl.errors import Error
from turnout.dsl.ir.statements import Program
from turnout.dsl.switches import spell_all
from turnout.lowering.driver.build import Lowered, lower_variant
from turnout.lowering.driver.toolchain import abandon_jobs
from turnout.runtime.bundle import Compiled
from turnout.tools.cli.processes import in_processes
from turnout.tools.cli.variants import naming
from turnout.tools.tune.candidates import described

DEFAULT_JOBS = 16  # Each takes about 400 MB.
FEW = 8  # Variants that are not worth a fork.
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
    task = progress.add_task("Compiling", total=len(traced))
    numbers = iter(range(1, len(traced) + 1))

    def report(program: Program, compiled: Compiled, cached: bool) -> Compiled:
        line = f"[{next(numbers)}/{len(traced)}] {program.label}"
        notes = _notes(compiled, cached)
        console.print(f"{line} ({spell_all(notes)})" if notes else line)
        progress.advance(task)
        return compiled

    def finish(lowered: Lowered, cached: bool) -> Compiled:
        with naming(lowered.program.label):
            return report(lowered.program, lowered.compile(), cached)

    # This forks, so it must come before any thread starts.
    done = [report(traced[n][0], each, cached=True) for n, each in enumerate(_cached_start(traced, jobs))]
    futures: list[Future[Compiled]] = []
    hits = len(done)
    with progress, ThreadPoolExecutor(jobs) as pool:
        try:
            for program, choice in traced[len(done) :]:
                with naming(program.label):
                    lowered = lower_variant(program, choice)
                cached = lowered.is_cached()
                hits += cached
                futures.append(pool.submit(finish, lowered, cached))
                _raise_any_failure(futures, timeout=0)
            _raise_any_failure(futures, timeout=None)
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            abandon_jobs()
            raise
    return done + [future.result() for future in futures], hits


def _cached_start(traced: Sequence[tuple[Program, Choice]], jobs: int) -> Iterator[Compiled]:
    """The variants up to the first that the cache lacks. Lowering is all that they cost, so processes share it."""

    def cached(number: int) -> Compiled | None:
        with suppress(Error):  # The build meets it again, and names the variant.
            lowered = lower_variant(*traced[number])
            if lowered.is_cached():
                return lowered.compile()
        return None

    if jobs > 1 and len(traced) > FEW:
        with closing(in_processes(cached, len(traced), jobs)) as results:
            for compiled in results:
                if compiled is None:
                    return
                yield compiled


def _raise_any_failure(futures: Sequence[Future[Compiled]], timeout: float | None) -> None:
    for future in wait(futures, timeout, FIRST_EXCEPTION).done:
        future.result()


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
