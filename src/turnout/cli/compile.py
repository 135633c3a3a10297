"""`turnout compile`: build a kernel's selected variants into a bundle."""

import os
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from turnout._interface import describe_interface
from turnout._kernel import is_shipped
from turnout.cli.targets import Archs, Disable, Enable, Only, Target, find_target, users_code
from turnout.cli.variants import Variants
from turnout.dsl.definition import Definition
from turnout.dsl.errors import ArgumentError, BundleError, KernelError
from turnout.dsl.selection import Selection
from turnout.dsl.switches import spell_all
from turnout.lowering.build import Lowered, lower_variant
from turnout.lowering.toolchain import TOOLCHAIN
from turnout.runtime.bundle import MANIFEST, Bundle, Compiled, write_bundle
from turnout.runtime.manifest import Built, label

DEFAULT_JOBS = 16  # Each takes about 400 MB.


def compile_bundle(
    target: Target,
    output: Annotated[Path | None, typer.Option("-o", "--output", metavar="DIR", help="The bundle's folder.")] = None,
    arch: Archs = None,
    only: Only = None,
    disable: Disable = None,
    enable: Enable = None,
    jobs: Annotated[
        int | None, typer.Option("-j", "--jobs", metavar="N", min=1, help="Compilers to run at once; one to a core.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the variants, and build nothing.")] = False,
) -> None:
    """Compile each selected variant to a cubin, with its PTX and CuTe source. No GPU is needed."""
    if output is None and not dry_run:
        raise ArgumentError("say where the bundle goes, with -o DIR")
    definition = find_target(target)
    selection = Selection(arch or (), only or (), disable or (), enable or ())
    variants = Variants(definition, selection)
    with users_code():
        interface = describe_interface(definition)
    traced = list(variants)
    _announce(definition, selection, len(traced), variants.ruled_out)
    if dry_run or output is None:
        typer.echo("\n".join(label(program.arch, choice) for program, choice in traced))
        return

    folder, start = _checked_folder(output.expanduser()), time.monotonic()
    lowered = []
    for program, choice in traced:  # Every mistake shows before the slow part starts.
        try:
            lowered.append(lower_variant(program, choice))
        except KernelError as error:
            raise KernelError(f"{label(program.arch, choice)}: {error}") from None
    cached = sum(variant.is_cached() for variant in lowered)
    compiled = _compile(lowered, jobs or min(len(os.sched_getaffinity(0)), DEFAULT_JOBS))
    built = Built(interface, is_shipped(definition), selection.options(), [each.variant for each in compiled])
    try:
        write_bundle(folder, built, [each.files for each in compiled], TOOLCHAIN)
    except OSError as error:
        raise BundleError(f"cannot write the bundle in {folder}: {error.strerror}") from None
    done = f"{len(lowered) - cached} compiled, {cached} cached"
    typer.echo(f"Wrote {folder / MANIFEST}: {done}, in {time.monotonic() - start:.0f} s")


def _announce(definition: Definition, selection: Selection, count: int, ruled_out: dict[str, int]) -> None:
    axes = definition.signature.axes
    typer.echo(f"{definition.name}: {count} variant{'s' * (count != 1)}")
    for name, values in selection.values(axes).items():
        left_out = [value for value in axes[name].values if value not in values] if name in axes else []
        typer.echo(f"  {name}: {spell_all(values)}" + f" (left out: {spell_all(left_out)})" * bool(left_out))
    for reason, number in ruled_out.items():
        typer.echo(f"  {number} ruled out: {reason}")


def _checked_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / MANIFEST).exists():
            Bundle(folder)
    except OSError as error:
        raise ArgumentError(f"cannot use {folder} as the bundle's folder: {error.strerror}") from None
    except BundleError as error:
        raise ArgumentError(f"{error}. Turnout will not overwrite it; remove it, or choose another folder") from None
    return folder


def _compile(lowered: list[Lowered], jobs: int) -> list[Compiled]:
    """Each variant goes into the cache as it finishes, so a build that is stopped resumes where it was."""
    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    pool = ThreadPoolExecutor(jobs)
    try:
        futures = {pool.submit(variant.compile): variant for variant in lowered}
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            finished = progress.track(as_completed(futures), total=len(futures), description="Compiling")
            for count, future in enumerate(finished, start=1):
                launches = future.result().variant.launches
                notes = [f"spills {launch.spilled_bytes} bytes" for launch in launches if launch.spilled_bytes]
                notes += [f"ptxas notice {notice}" for launch in launches for notice in launch.notices]
                console.print(
                    f"[{count}/{len(futures)}] {futures[future].label}" + f" ({spell_all(notes)})" * bool(notes)
                )
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)
