"""`turnout explain`: show what lowering made of each line of one variant."""

from collections.abc import Iterator

import typer

from turnout.cli.variants import Archs, Disable, Enable, Only, Target, naming, one_variant
from turnout.dsl.selection import Selection
from turnout.lowering import explanation
from turnout.lowering.build import lower_variant
from turnout.lowering.launch import Launch
from turnout.runtime import manifest


def explain(
    target: Target, arch: Archs = None, only: Only = None, disable: Disable = None, enable: Enable = None
) -> None:
    """Show one variant's layouts, registers, shared memory, bank conflicts, roles and waits, line by line.

    An axis that is left open takes its first value, and the architecture the latest.
    """
    program, choice = one_variant(target, Selection(arch or (), only or (), disable or (), enable or ()))
    with naming(program.arch, choice):
        lowered = lower_variant(program, choice)
        compiled = lowered.compile().variant.launches
    typer.echo(f"{program.name}: {lowered.label}")
    for number, ((launch, _), binary) in enumerate(zip(lowered.launches, compiled), 1):
        typer.echo(f"\nLaunch {number} of {len(compiled)}")
        typer.echo("\n".join([*_totals(launch, binary), *_lines(launch)]))


def _totals(launch: Launch, binary: manifest.Launch) -> Iterator[str]:
    cluster = f", in clusters of {launch.cluster}" * (launch.cluster > 1)
    yield f"  threads: {launch.block_threads} a block{cluster}"
    yield f"  shared: {launch.shared_bytes:,} of {launch.shared_limit:,} bytes"
    yield f"  assembled: {binary.registers} registers a thread at entry, {binary.spilled_bytes} bytes spilled"
    yield from (f"  notice: {notice}" for notice in binary.notices)
    yield from (f"  {role}" for role in explanation.roles(launch))


def _lines(launch: Launch) -> Iterator[str]:
    """The kernel's own file comes first, then its helpers'."""
    notes, own = explanation.notes(launch), launch.source and launch.source.file
    for source in sorted(filter(None, notes), key=lambda source: (source.file != own, source)):
        yield f"\n{source}  {source.text}"
        yield from (f"    {note}" for note in notes[source])
