"""`turnout emit`: print the CuTe DSL source of some variants."""

from typing import Annotated

import typer

from turnout.cli.targets import Archs, Disable, Enable, Only, Target, find_target
from turnout.cli.variants import Variants
from turnout.dsl.ir.printer import show
from turnout.dsl.selection import Selection
from turnout.lowering.build import lower_variant
from turnout.runtime.manifest import label


def emit(
    target: Target,
    arch: Archs = None,
    only: Only = None,
    disable: Disable = None,
    enable: Enable = None,
    ir: Annotated[bool, typer.Option("--ir", help="Print the traced IR instead.")] = False,
) -> None:
    """Print one variant's CuTe DSL source. An axis that is left open takes its first value, and the arch sm90."""
    variants = Variants(find_target(target), Selection(arch or (), only or (), disable or (), enable or ()))
    variants.selected.sort(key=lambda variant: -variant[0].value)
    program, choice = next(iter(variants))
    if len(variants.selected) > 1:
        chosen = label(program.arch, choice)
        typer.echo(f"{chosen}, of {len(variants.selected)} variants; choose another with --arch and --only", err=True)
    if ir:
        typer.echo(show(program))
    else:
        typer.echo("\n\n".join(code.source for _, code in lower_variant(program, choice).launches), nl=False)
