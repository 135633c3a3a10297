"""`turnout export`: write a bundle's kernels as C."""

from pathlib import Path
from typing import Annotated

import typer

from turnout.dsl.errors import ArgumentError
from turnout.runtime.bundle import Bundle, bundle_folder
from turnout.runtime.tuning import Tuning
from turnout.tools.cli.variants import counted
from turnout.tools.export.api import DEFAULT_PREFIX
from turnout.tools.export.folder import CMAKE, export, left_over


def export_bundle(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The bundle's folder.")],
    output: Annotated[str, typer.Option("-o", "--output", metavar="OUT", help="The folder for the C files.")] = "",
    prefix: Annotated[
        str, typer.Option("--prefix", metavar="NAME", help="What the functions' names start with.")
    ] = DEFAULT_PREFIX,
    tuning: Annotated[
        str | None, typer.Option("--tuning", metavar="FILE", help="Chooses among a variant's schedules.")
    ] = None,
) -> None:
    """Write a bundle's kernels as C, to call from C or C++.

    The files need only the CUDA driver and its header.
    """
    if not output:
        raise ArgumentError("say where the files go, with -o OUT")
    if not bundle_folder(folder).is_dir():
        raise ArgumentError(f"there is no folder {folder}; `turnout compile` makes a bundle")
    destination = Path(output).expanduser()
    exported = export(Bundle(folder), destination, prefix, Tuning(tuning))
    for api, variants, size in exported:
        typer.echo(f"{api.file}.h, {api.file}.c: {api.function}(), {counted(variants)}, {size / 1e6:.1f} MB")
    for path in left_over(destination, exported):
        typer.echo(f"  {path.name} is from an earlier export, and {CMAKE} no longer builds it")
    typer.echo(f"Wrote {destination / CMAKE}")
