"""`turnout emit`: print the CuTe DSL source of one variant."""

from typing import Annotated

import typer

from turnout.dsl.errors import ArgumentError
from turnout.dsl.ir.printer import show
from turnout.dsl.selection import Selection
from turnout.lowering.driver.build import lower_variant
from turnout.lowering.pipeline import pass_names
from turnout.lowering.reports.lowered_ir import show_after
from turnout.tools.cli.variants import Archs, Disable, Enable, Only, Target, naming, one_variant


def emit(
    target: Target,
    arch: Archs = None,
    only: Only = None,
    disable: Disable = None,
    enable: Enable = None,
    ir: Annotated[bool, typer.Option("--ir", help="Print the traced IR instead.")] = False,
    after: Annotated[str | None, typer.Option(metavar="PASS", help="Print the IR as this pass leaves it.")] = None,
) -> None:
    """Print one variant's CuTe DSL source.

    An axis that is left open takes its first value, and the architecture the latest.
    """
    if after is not None and after.strip() not in pass_names():
        raise ArgumentError(f"there is no pass {after!r}; in order, they are {', '.join(pass_names())}")
    program, choice = one_variant(target, Selection(arch or (), only or (), disable or (), enable or ()))
    if after is not None:
        with naming(program.label):
            typer.echo(show_after(program, after.strip()))
        return
    if ir:
        typer.echo(show(program))
        return
    with naming(program.label):
        lowered = lower_variant(program, choice)
    typer.echo("\n\n".join(code.source for _, code in lowered.launches), nl=False)
