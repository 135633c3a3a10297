"""`turnout compile`: build a kernel's selected variants into a bundle."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Annotated

import typer

from turnout.dsl.arch import DEFAULT_BRANCHES
from turnout.dsl.declarations import Choice
from turnout.dsl.errors import ArgumentError
from turnout.dsl.ir.statements import Program
from turnout.dsl.selection import Product, Selection, size
from turnout.dsl.switches import Switch, spell, spell_all
from turnout.lowering.driver.blueprint import Blueprint
from turnout.providers.blueprints import keep_shipped, shipped_blueprint
from turnout.runtime.bundle import MANIFEST, bundle_folder
from turnout.runtime.manifest import Json
from turnout.tools.cli.destination import Destination, Replace
from turnout.tools.cli.jobs import Jobs, compile_blueprints, job_count, named_blueprint
from turnout.tools.cli.targets import locate
from turnout.tools.cli.variants import Archs, Disable, Enable, Only, Target, Variants, counted, traced_interface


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
    replace: Replace = False,
) -> None:
    """Build a kernel's variants into a bundle.

    Each gets a cubin, with its PTX and its CuTe source. No GPU is needed.
    """
    if not (output or dry_run):
        raise ArgumentError("say where the bundle goes, with -o DIR")
    start = time.monotonic()
    found = locate(target)
    definition = found.definition
    selection = Selection(arch or (), only or (), disable or (), enable or ())
    variants = Variants(definition, selection, tuning)
    interface = traced_interface(definition)
    if tuning:
        variants.tuning.refuse_misspellings(definition.name, definition.signature.axes)
        variants.tuning.refuse_if_meant_for(definition.name)
    if dry_run:
        listed = variants.map(lambda program, _: (program.label, program.changes), job_count(jobs))
        _announce(variants, selection, [changes for _, changes in listed])
        typer.echo("\n".join(label for label, _ in listed))
        return

    if found.is_pristine:
        blueprints = variants.map(_kept_as_shipped, job_count(jobs), partial(shipped_blueprint, definition.name))
    else:
        blueprints = variants.map(named_blueprint, job_count(jobs))
    _announce(variants, selection, [blueprint.changes for blueprint in blueprints])
    folder = bundle_folder(output)
    destination = Destination(folder, found, interface, replace)
    compiled, cached = compile_blueprints(blueprints, job_count(jobs))
    destination.add(compiled, selection.options(), variants.ruled_out)
    done = f"{len(compiled) - cached} compiled, {cached} cached"
    typer.echo(f"Wrote {folder / MANIFEST}: {done}, in {time.monotonic() - start:.0f} s")


def _kept_as_shipped(program: Program, choice: Choice) -> Blueprint:
    blueprint = named_blueprint(program, choice)
    keep_shipped(blueprint)
    return blueprint


def _announce(variants: Variants, selection: Selection, changes: list[Json]) -> None:
    """Prints the summary of a build: the values of each axis, the sets that it makes, and what is ruled out.

    `changes` has what tuning does to each variant that exists.
    """
    definition, ruled_out, count = variants.definition, variants.ruled_out, len(changes)
    axes = definition.signature.axes
    typer.echo(f"{definition.name}: {counted(count)}")
    products = selection.products(axes, definition.default_sets)
    built = {
        name: [value for value in values if any(value in product[name] for product in products)]
        for name, values in selection.values(axes, definition.default_sets).items()
    }
    for name, values in built.items():
        usual = axes[name].values if name in axes else DEFAULT_BRANCHES
        left_out = [value for value in usual if value not in values]
        remark = f" (left out: {spell_all(left_out)})" if left_out else ""
        typer.echo(f"  {name}: {spell_all(values)}{remark}")
    in_no_set = size(built) - count - sum(map(len, ruled_out.values()))
    if in_no_set:
        typer.echo("  in these sets, where an axis that is not shown is off, or else takes the values above:")
        for product in products:
            typer.echo(f"    {_set_line(product, built, axes)}")
        typer.echo(f"  left out: {in_no_set:,} other combinations; --enable AXIS or --only AXIS=V adds to every set")
    for reason, labels in ruled_out.items():
        typer.echo(f"  {len(labels)} ruled out: {reason}")
    if variants.tuning.entries:
        typer.echo(f"  tuned: {sum(map(bool, changes))} of them")


def _set_line(product: Product, built: Product, axes: Mapping[str, Switch]) -> str:
    """One set, by the axes that are neither off nor at all the values that the build has."""
    words = []
    for name, values in product.items():
        off = axes[name].off if name in axes else None
        unsaid = [off] if off is not None and off in built[name] else built[name]
        if values != unsaid:
            words.append(f"{name}={','.join(map(spell, values))}")
    return " ".join(words) or "all off"
