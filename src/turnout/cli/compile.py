"""`turnout compile`: build a kernel's selected variants into a bundle."""

import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from turnout._providers import is_shipped
from turnout.cli.jobs import Jobs, compile_all, job_count
from turnout.cli.targets import find_target
from turnout.cli.variants import Archs, Disable, Enable, Only, Target, Variants, counted, traced_interface
from turnout.dsl.arch import Arch
from turnout.dsl.definition import Definition
from turnout.dsl.errors import ArgumentError, BundleError
from turnout.dsl.selection import Selection, Value, size
from turnout.dsl.switches import Switch, spell, spell_all
from turnout.lowering.toolchain import TOOLCHAIN
from turnout.runtime.bundle import MANIFEST, bundle_folder
from turnout.runtime.manifest import Built, label
from turnout.runtime.writing import kernels_in, write_bundle


def compile_bundle(
    target: Target,
    output: Annotated[str, typer.Option("-o", "--output", metavar="DIR", help="The bundle's folder.")] = "",
    arch: Archs = None,
    only: Only = None,
    disable: Disable = None,
    enable: Enable = None,
    jobs: Jobs = None,
    tuning: Annotated[
        str | None, typer.Option("--tuning", metavar="FILE", help="Schedules from `turnout tune`.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the variants, and build nothing.")] = False,
) -> None:
    """Build a kernel's variants into a bundle.

    Each gets a cubin, with its PTX and its CuTe source. No GPU is needed.
    """
    if not (output or dry_run):
        raise ArgumentError("say where the bundle goes, with -o DIR")
    start, definition = time.monotonic(), find_target(target)
    selection = Selection(arch or (), only or (), disable or (), enable or ())
    variants = Variants(definition, selection, tuning)
    interface = traced_interface(definition)
    traced = list(variants)
    _announce(definition, selection, len(traced), variants.ruled_out)
    if variants.tuning.entries:
        typer.echo(f"  tuned: {sum(bool(program.changes) for program, _ in traced)} of them")
    if dry_run:
        typer.echo("\n".join(label(program.arch, choice) for program, choice in traced))
        return

    folder = bundle_folder(output)
    if earlier := claim(folder).get(definition.name):
        typer.echo(f"  replaces the {counted(len(earlier.variants))} of {definition.name} in {folder}")
    compiled, cached = compile_all(traced, job_count(jobs))
    described = [each.variant for each in compiled]
    built = Built(interface, is_shipped(definition), selection.options(), described, variants.ruled_out, TOOLCHAIN)
    write_bundle(folder, built, [each.files for each in compiled])
    done = f"{len(compiled) - cached} compiled, {cached} cached"
    typer.echo(f"Wrote {folder / MANIFEST}: {done}, in {time.monotonic() - start:.0f} s")


def _announce(definition: Definition, selection: Selection, count: int, ruled_out: dict[str, list[str]]) -> None:
    axes = definition.signature.axes
    typer.echo(f"{definition.name}: {counted(count)}")
    products = selection.products(axes, definition.default_sets)
    built = {
        name: [value for value in values if any(value in product[name] for product in products)]
        for name, values in selection.values(axes).items()
    }
    for name, values in built.items():
        left_out = [value for value in (axes[name].values if name in axes else Arch) if value not in values]
        typer.echo(f"  {name}: {spell_all(values)}" + f" (left out: {spell_all(left_out)})" * bool(left_out))
    if others := size(built) - count - sum(map(len, ruled_out.values())):
        typer.echo("  in these sets, where an axis that is not shown is off, or else takes the values above:")
        for product in products:
            shown = [name for name, values in product.items() if values != _unsaid(axes.get(name), built[name])]
            typer.echo("    " + (" ".join(f"{n}={','.join(map(spell, product[n]))}" for n in shown) or "all off"))
        typer.echo(f"  left out: {others:,} other combinations; --enable AXIS or --only AXIS=V adds to every set")
    for reason, labels in ruled_out.items():
        typer.echo(f"  {len(labels)} ruled out: {reason}")


def _unsaid(axis: Switch | None, built: list[Value]) -> list[Value]:
    return [axis.off] if axis and axis.off is not None and axis.off in built else built


def claim(folder: Path) -> dict[str, Built]:
    """Makes sure of the folder before the slow part starts, and gives the kernels that it holds."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return kernels_in(folder)
    except OSError as error:
        fault = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise ArgumentError(f"cannot use {folder} as the bundle's folder: {fault}") from None
    except BundleError as error:
        raise ArgumentError(f"{error}. Turnout will not overwrite it; remove it, or choose another folder") from None
