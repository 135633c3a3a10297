"""`turnout tune`: build other schedules where there is a compiler, and time them where there is a card."""

import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from turnout.dsl.declarations import Choice
from turnout.dsl.definition import Definition
from turnout.dsl.errors import ArgumentError, BundleError
from turnout.dsl.ir.statements import Matmul, Program, each
from turnout.dsl.selection import Selection
from turnout.dsl.signature import source_of
from turnout.providers import from_source
from turnout.providers.outdated import other_compiler
from turnout.runtime.bundle import Bundle, Compiled, bundle_folder
from turnout.runtime.manifest import Interface
from turnout.runtime.tuning import Tuning, key_of
from turnout.runtime.writing import write_atomically
from turnout.tools.cli.destination import Destination, Replace
from turnout.tools.cli.jobs import Jobs, compile_all, job_count
from turnout.tools.cli.options import require_packages
from turnout.tools.cli.targets import locate
from turnout.tools.cli.users_code import users_code
from turnout.tools.cli.variants import Archs, Disable, Enable, Only, Target, Variants, counted, traced_interface
from turnout.tools.tune.candidates import candidates, described

MOST_VARIANTS = 64
DEFAULT_FILE = Path("tuning.json")

tune = typer.Typer(no_args_is_help=True, help="Find faster schedules: `build` them anywhere, and `run` them on a card.")


@tune.command()
def build(
    target: Target,
    output: Annotated[str, typer.Option("-o", "--output", metavar="DIR", help="The bundle's folder.")],
    arch: Archs = None,
    only: Only = None,
    disable: Disable = None,
    enable: Enable = None,
    tries: Annotated[
        list[str] | None, typer.Option("--try", metavar="FIELD=V[,V]", help="Values for a field of the schedule.")
    ] = None,
    jobs: Jobs = None,
    replace: Replace = False,
) -> None:
    """Build a bundle with several schedules for each variant. No GPU is needed.

    Those that do not fit, that spill, or that change what the kernel computes are dropped.
    """
    located = locate(target)
    definition = located.definition
    selection = Selection(arch or (), only or (), disable or (), enable or ())
    variants = Variants(definition, selection, tuning="")
    if len(variants.selected) > MOST_VARIANTS:
        count = len(variants.selected)
        raise ArgumentError(
            f"that is {count:,} variants to tune, and the limit is {MOST_VARIANTS}; narrow it with --only"
        )
    folder = bundle_folder(output)
    interface = traced_interface(definition)
    destination = Destination(folder, located, interface, replace)
    kept: list[Compiled] = []
    for own, choice in variants:
        typer.echo(f"{definition.name}: {own.label}")
        kept += _build_schedules(definition, interface, own, choice, tries or (), job_count(jobs))
    destination.add(kept, selection.options(), variants.ruled_out)
    count = sum(not compiled.variant.changes for compiled in kept)
    typer.echo(f"Wrote {len(kept)} schedules of {counted(count)} to {folder}")


def _build_schedules(
    definition: Definition, interface: Interface, own: Program, choice: Choice, tries: Sequence[str], jobs: int
) -> list[Compiled]:
    """One variant under its own schedule, and then under each other that is worth timing. It prints each verdict."""
    from turnout.tools.tune.screening import handicap, screened  # No other command needs the simulator.

    tried = candidates(own.schedule, tries, has_products=bool(each(Matmul, own.body)))
    with users_code(source_of(definition.function)):
        outcomes = list(screened(definition, interface, own, choice, tried))  # a program, or why there is none
    programs = [own, *(outcome for _, outcome in outcomes if isinstance(outcome, Program))]
    (baseline, *others), _ = compile_all([(program, choice) for program in programs], jobs)

    kept = [baseline]
    for changes, outcome in outcomes:
        fault: str | None
        if isinstance(outcome, Program):
            compiled = others.pop(0)
            fault = handicap(compiled.variant, baseline.variant)
            if not fault:
                kept.append(compiled)
        else:
            fault = outcome
        verdict = f"dropped, as {fault}" if fault else "kept"
        typer.echo(f"  {described(changes)}: {verdict}")
    return kept


@tune.command()
def run(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A bundle from `turnout tune build`.")],
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A program that calls the kernels on a card.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGUMENTS]", help="The program's own.")] = None,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The tuning file.")] = DEFAULT_FILE,
) -> None:
    """Run a program, time each schedule on the calls that it makes, and record the fastest. No compiler is needed."""
    require_packages("turnout tune run", "torch")
    from turnout.tools.bench.timing import Method
    from turnout.tools.tune.trials import watching

    output = output.expanduser()
    bundle, tuning = Bundle(folder), _existing(output)
    if not script.is_file():
        raise ArgumentError(f"there is no file {script}")
    if not output.parent.is_dir():
        raise ArgumentError(f"there is no folder {output.parent}")
    for name, built in bundle.kernels.items():
        if reason := other_compiler(built):
            raise BundleError(f"{name} in the bundle {bundle.folder} {reason}; run `turnout tune build` again")
        tuning.refuse_misspellings(name, built.interface.axes)  # The file is written with a list that would bless them.

    with watching(bundle, Method()) as trials:
        _run_script(script, arguments or (), bundle)
    if not trials:
        raise ArgumentError(
            f"{script} made no call, with torch tensors on a card, that {folder} has several schedules for"
        )

    tuning = _existing(output)  # Another run may have added to it while the program ran.
    for title, trial in trials.items():
        typer.echo("\n".join([title, *trial.report()]))
        chosen = trial.schedules[trial.best]
        tuning.set(key_of(trial.kernel, chosen.arch, chosen.choice), trial.finding(trial.best))
    write_atomically(output, tuning.encoded())
    typer.echo(f"Wrote {output}")


def _existing(file: Path) -> Tuning:
    """The entries of a tuning file, or none if it is yet to be written."""
    return Tuning(file if file.exists() else "")


def _run_script(script: Path, arguments: Sequence[str], bundle: Bundle) -> None:
    """As `python SCRIPT` would, but its kernels come from the bundle first, with their own schedules."""
    from unittest import mock  # It loads asyncio, which would slow the start of every command.

    searched = os.pathsep.join([str(bundle.folder), os.environ.get("TURNOUT_BUNDLE", "")])
    with (
        mock.patch.dict(os.environ, TURNOUT_BUNDLE=searched, TURNOUT_TUNING=""),
        mock.patch.object(from_source, "PREFERS_BUNDLES", True),
        mock.patch.object(sys, "argv", [str(script), *arguments]),
        mock.patch.object(sys, "path", [str(script.resolve().parent), *sys.path]),
        users_code(),
    ):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise RuntimeError(f"the program exited with {end.code!r}") from end
