"""`turnout inspect`: check a bundle's files, and list its kernels and variants."""

from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from turnout.dsl.declarations import Parameter, ScalarType
from turnout.dsl.errors import ArgumentError
from turnout.dsl.switches import spell, spell_all
from turnout.runtime.bundle import Bundle
from turnout.runtime.manifest import Built

COLUMNS = ("threads", "shared", "registers", "spilled", "notices")


def inspect_bundle(folder: Annotated[Path, typer.Argument(metavar="DIR", help="The bundle's folder.")]) -> None:
    """List a bundle's kernels and variants, after checking every file against its checksum."""
    if not folder.expanduser().exists():
        raise ArgumentError(f"there is no folder {folder}")
    bundle = Bundle(folder)
    for built in bundle.kernels.values():
        for launch in (launch for variant in built.variants for launch in variant.launches):
            for kind in launch.files:
                bundle.read(launch, kind)
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True, width=1000)
    console.print(f"{bundle.folder}: format {bundle.format}, compiled by {bundle.toolchain}")
    for name, built in bundle.kernels.items():
        options = f", built with {' '.join(built.options)}" * bool(built.options)
        console.print(f"\n{name}: {len(built.variants)} variant{'s' * (len(built.variants) != 1)}{options}")
        for parameter in built.interface.parameters:
            console.print(f"  {_declared(parameter)}")
        console.print(_table(built))


def _declared(parameter: Parameter) -> str:
    if isinstance(parameter, ScalarType):
        return f"{parameter.name}: {parameter.dtype}"
    dimensions = spell_all(getattr(dimension, "name", dimension) for dimension in parameter.dimensions)
    return f"{parameter.name}: {parameter.role} {parameter.dtype.name} ({dimensions})"


def _table(built: Built) -> Table:
    table = Table("arch", *built.interface.axes, *COLUMNS, box=box.SIMPLE_HEAD)
    for variant in built.variants:
        for launch in variant.launches:
            figures = (launch.threads, launch.shared_bytes, launch.registers, launch.spilled_bytes)
            cells = (variant.arch, *variant.choice.values(), *figures, spell_all(launch.notices) or "-")
            table.add_row(*map(spell, cells))
    return table
