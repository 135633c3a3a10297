"""`turnout emit`: print the CuTe DSL source of one variant."""

from typing import Annotated

import typer

from turnout.dsl.ir.printer import show
from turnout.dsl.selection import Selection
from turnout.lowering.driver.build import lower_variant
from turnout.tools.cli.variants import Archs, Disable, Enable, Only, Target, naming, one_variant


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
    program, choice = one_variant(target, Selection(arch or (), only or (), disable or (), enable or ()))
    if ir:
        typer.echo(show(program))
        return
    with naming(program.label):
        lowered = lower_variant(program, choice)
    typer.echo("\n\n".join(code.source for _, code in lowered.launches), nl=False)
