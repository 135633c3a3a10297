"""`turnout tune`: build other schedules where there is a compiler, and time them where there is a card."""

import os
import runpy
import sys
from pathlib import Path
from typing import Annotated

import typer

from turnout.dsl.errors import ArgumentError, BundleError
from turnout.dsl.ir.statements import Matmul, each
from turnout.dsl.selection import Selection
from turnout.dsl.signature import source_of
from turnout.providers.outdated import other_compiler
from turnout.runtime.bundle import Bundle, Compiled, bundle_folder
from turnout.runtime.tuning import Tuning, key_of
from turnout.runtime.writing import write_atomically
from turnout.tools.cli.bench import require_packages
from turnout.tools.cli.destination import Destination, Replace
from turnout.tools.cli.jobs import Jobs, compile_all, job_count
from turnout.tools.cli.targets import locate
from turnout.tools.cli.users_code import users_code
from turnout.tools.cli.variants import Archs, Disable, Enable, Only, Target, Variants, counted, traced_interface
from turnout.tools.tune.candidates import LEAST_GAIN, candidates, described

MOST_VARIANTS = 64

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
    from turnout.tools.tune.screening import handicap, screened  # No other command needs the simulator.

    located = locate(target)
    definition, selection = located.definition, Selection(arch or (), only or (), disable or (), enable or ())
    variants, folder = Variants(definition, selection, tuning=""), bundle_folder(output)
    if len(variants.selected) > MOST_VARIANTS:
        count = len(variants.selected)
        raise ArgumentError(
            f"that is {count:,} variants to tune, and the limit is {MOST_VARIANTS}; narrow it with --only"
        )
    interface = traced_interface(definition)
    destination = Destination(folder, located, interface, replace)
    kept: list[Compiled] = []
    for own, choice in variants:
        typer.echo(f"{definition.name}: {own.label}")
        tried = candidates(own.schedule, tries or (), bool(each(Matmul, own.body)))
        with users_code(source_of(definition.function)):
            found = list(screened(definition, interface, own, choice, tried))
        programs = [own, *(program for _, program in found if not isinstance(program, str))]
        first, *others = compile_all([(program, choice) for program in programs], job_count(jobs))[0]
        built, kept = iter(others), [*kept, first]
        for changes, program in found:
            fault = program if isinstance(program, str) else handicap((other := next(built)).variant, first.variant)
            typer.echo(f"  {described(changes)}: " + (f"dropped, as {fault}" if fault else "kept"))
            kept += [] if fault else [other]
    destination.add(kept, selection.options(), variants.ruled_out)
    count = sum(not compiled.variant.changes for compiled in kept)
    typer.echo(f"Wrote {len(kept)} schedules of {counted(count)} to {folder}")


@tune.command()
def run(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A bundle from `turnout tune build`.")],
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A program that calls the kernels on a card.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGUMENTS]", help="The program's own.")] = None,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The tuning file.")] = Path(
        "tuning.json"
    ),
) -> None:
    """Run a program, time each schedule on the calls that it makes, and record the fastest. No compiler is needed."""
    require_packages("turnout tune run", "torch")
    from unittest import mock  # It loads asyncio, which would slow the start of every command.

    from turnout.tools.bench.timing import Method
    from turnout.tools.tune.trials import watching

    output = output.expanduser()
    bundle, tuning = Bundle(folder), Tuning(output if output.exists() else "")
    if not script.is_file() or not output.parent.is_dir():
        raise ArgumentError(f"there is no {f'folder {output.parent}' if script.is_file() else f'file {script}'}")
    for name, built in bundle.kernels.items():
        if reason := other_compiler(built):
            raise BundleError(f"{name} in the bundle {bundle.folder} {reason}; run `turnout tune build` again")
        tuning.refuse_misspellings(name, built.interface.axes)  # The file is written with a list that would bless them.
    searched = os.pathsep.join([str(bundle.folder), os.environ.get("TURNOUT_BUNDLE", "")])
    with (
        mock.patch.dict(os.environ, TURNOUT_BUNDLE=searched, TURNOUT_TUNING=""),
        mock.patch.multiple(
            sys, argv=[str(script), *(arguments or ())], path=[str(script.resolve().parent), *sys.path]
        ),
        watching(bundle, Method()) as trials,
        users_code(),
    ):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise RuntimeError(f"the program exited with {end.code!r}") from end
    if not trials:
        raise ArgumentError(
            f"{script} made no call, with torch tensors on a card, that {folder} has several schedules for"
        )
    tuning = Tuning(output if output.exists() else "")  # Another run may have added to it while the program ran.
    for name, trial in trials.items():
        speedups = trial.speedups
        best = max(speedups, key=speedups.__getitem__)
        best *= speedups[best] >= LEAST_GAIN
        typer.echo("\n  ".join([name, *trial.calls]))
        for n in [*sorted(speedups, key=speedups.__getitem__, reverse=True), *trial.faults]:
            figure = f"{speedups[n]:.3f}" if n in speedups else trial.faults[n]
            changes = trial.schedules[n].changes
            typer.echo(f"    {described(changes) if changes else 'its own'}: {figure}" + ", chosen" * (n == best))
        chosen = trial.schedules[best]
        tuning.set(key_of(trial.kernel, chosen.arch, chosen.choice), trial.finding(best))
    write_atomically(output, tuning.encoded())
    typer.echo(f"Wrote {output}")
