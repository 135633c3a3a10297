"""`turnout emit`: print the CuTe DSL source of one variant."""

from typing import Annotated

import typer

from turnout.cli.targets import find_target
from turnout.cli.variants import Archs, Disable, Enable, Only, Target, Variants, naming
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
    """Print one variant's CuTe DSL source.

    An axis that is left open takes its first value, and the architecture the latest.
    """
    variants = Variants(find_target(target), Selection(arch or (), only or (), disable or (), enable or ()))
    variants.selected.sort(key=lambda variant: -variant[0].value)
    program, choice = next(iter(variants))
    if len(variants.selected) > 1:
        chosen = label(program.arch, choice)
        typer.echo(f"Showing {chosen}; choose another variant with --arch and --only", err=True)
    if ir:
        typer.echo(show(program))
        return
    with naming(program.arch, choice):
        lowered = lower_variant(program, choice)
    typer.echo("\n\n".join(code.source for _, code in lowered.launches), nl=False)
