"""`turnout check`: run a kernel's compiled variants on the simulator, and look for races and wrong results."""

from typing import Annotated

import typer

from turnout.dsl.selection import Selection
from turnout.dsl.signature import source_of
from turnout.dsl.switches import spell
from turnout.tools.cli.jobs import Jobs, compile_all, job_count
from turnout.tools.cli.processes import in_processes
from turnout.tools.cli.targets import find_target
from turnout.tools.cli.users_code import users_code
from turnout.tools.cli.variants import Archs, Disable, Enable, Only, Target, Variants, counted, naming, traced_interface


def check(
    target: Target,
    arch: Archs = None,
    only: Only = None,
    disable: Disable = None,
    enable: Enable = None,
    jobs: Jobs = None,
    seed: Annotated[
        int, typer.Option("--seed", metavar="N", min=0, help="Draws other inputs and orders of warps.")
    ] = 0,
) -> None:
    """Check a kernel's compiled variants for races, deadlocks, stray accesses and wrong results.

    Each runs on the simulator, against the reference interpreter, at sizes around its tiles' edges. No GPU is needed.
    """
    from turnout.tools.check.variant import Checker, Verdict  # No other command needs the simulator.

    definition = find_target(target)
    interface = traced_interface(definition)
    traced = list(Variants(definition, Selection(arch or (), only or (), disable or (), enable or ())))
    compiled, _ = compile_all(traced, job_count(jobs))

    def verdict(number: int) -> Verdict:
        program, choice = traced[number]
        with naming(program.label), users_code(source_of(definition.function)):
            checker = Checker(definition, interface, program, choice, seed)
        return checker.check(compiled[number])

    rows = [["arch", *interface.axes]]
    rows += [[program.arch.name, *map(spell, choice.values())] for program, choice in traced]
    widths = [max(map(len, column)) for column in zip(*rows)]
    header, *lines = ("  ".join(map(str.ljust, row, widths)) for row in rows)
    typer.echo(f"{definition.name}: {counted(len(traced))}\n\n  {header}  result")
    faults = 0
    for line, (cases, fault, arguments, notes) in zip(lines, in_processes(verdict, len(traced), job_count(jobs))):
        typer.echo(f"  {line}  " + (f"FAULT\n      {fault}" if fault else f"{cases} cases pass"))
        if arguments:
            typer.echo(f"      The arguments were {arguments}.")
        for note in notes:
            typer.echo(f"      Note: {note}.")
        faults += bool(fault)
    typer.echo(f"\n{counted(faults)} with a fault" if faults else "\nNo fault found")
    raise typer.Exit(int(faults > 0))
