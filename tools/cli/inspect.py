"""`turnout inspect`: check a bundle's files, and list its kernels and variants."""

from collections.abc import Iterator
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from turnout.dsl.declarations import Parameter, ScalarType
from turnout.dsl.errors import ArgumentError, BundleError
from turnout.dsl.switches import spell, spell_all
from turnout.providers.outdated import other_compiler, other_shipped_source
from turnout.runtime.bundle import Bundle, bundle_folder, launches_of
from turnout.runtime.manifest import Built
from turnout.tools.cli.variants import counted
from turnout.tools.tune.candidates import described

COLUMNS = ("threads", "shared", "registers", "spilled", "notices")


def inspect_bundle(folder: Annotated[str, typer.Argument(metavar="DIR", help="The bundle's folder.")]) -> None:
    """Check a bundle's files, and list its variants."""
    if not bundle_folder(folder).is_dir():
        raise ArgumentError(f"there is no folder {folder}")
    bundle = Bundle(folder)
    if faults := list(_faults(bundle)):
        raise BundleError("\n       ".join(faults))
    typer.echo(f"{bundle_folder(folder)}: format {bundle.format}, and every file matches its checksum")
    for name, built in bundle.kernels.items():
        options = f", {built.built_with}" if built.built_with else ""
        typer.echo(f"\n{name}: {counted(len(built.variants))}, compiled by {built.toolchain}{options}")
        for line in _origin(built):
            typer.echo(f"  {line}")
        for parameter in built.interface.parameters:
            typer.echo(f"  {_declared(parameter)}")
        for reason, labels in built.ruled_out.items():
            typer.echo(f"  {len(labels)} ruled out: {reason}")
        typer.echo(f"\n{_table(built)}")


def abridged(digest: str) -> str:
    """Enough of a digest for a person to tell two apart."""
    return digest[:12] or "unknown"


def _origin(built: Built) -> Iterator[str]:
    """What built a kernel, and how that differs from what is installed."""
    if origin := built.origin:
        yield f"release: Turnout {origin.release}, compiler {abridged(origin.compiler)}"
        yield f"source: {origin.target}, {abridged(origin.source)}"
    else:
        yield "release and source: not recorded"
    if reason := other_compiler(built):
        yield f"outdated: it {reason}, so TURNOUT_BUNDLE passes it over"
    elif other_shipped_source(built):
        yield "outdated: the installed kernels have other source, so TURNOUT_BUNDLE passes over what that changes"


def _faults(bundle: Bundle) -> Iterator[str]:
    for launch in launches_of(bundle.kernels):
        for kind in launch.files:
            try:
                bundle.read(launch, kind)
            except BundleError as error:
                yield str(error)


def _declared(parameter: Parameter) -> str:
    """An argument, much as the kernel's signature has it."""
    if isinstance(parameter, ScalarType):
        declared = f"{parameter.name}: {parameter.dtype}"
        return declared if parameter.default is None else f"{declared} = {parameter.default}"
    dimensions = spell_all(getattr(dimension, "name", dimension) for dimension in parameter.dimensions)
    declared = f"{parameter.name}: {parameter.role} {parameter.dtype.name} ({dimensions})"
    return f"{declared} = absent" if parameter.optional else declared


def _table(built: Built) -> str:
    """A row for each launch of each variant."""
    table = Table("arch", *built.interface.axes, *COLUMNS, box=None, padding=(0, 0, 0, 2))
    is_tuned = any(variant.changes for variant in built.variants)
    if is_tuned:
        table.add_column("tuned")
    for variant in built.variants:
        for launch in variant.launches:
            cells = [variant.arch, *variant.choice.values()]
            cells += [launch.threads, launch.shared_bytes, launch.registers, launch.spilled_bytes]
            cells.append(spell_all(launch.notices) or "-")
            if is_tuned:
                cells.append(described(variant.changes))
            table.add_row(*map(spell, cells))
    console = Console(color_system=None, markup=False, emoji=False, width=1000)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
