"""`turnout explain`: show what lowering made of each line of one variant."""

from collections.abc import Iterator

import typer

from turnout.dsl.selection import Selection
from turnout.lowering.driver.build import lower_variant
from turnout.lowering.ir.extras import Extra
from turnout.lowering.ir.launch import Launch
from turnout.lowering.reports import explanation, main_loops, waste
from turnout.runtime import manifest
from turnout.tools.cli.variants import Archs, Disable, Enable, Only, Target, naming, one_variant

COMMONEST = 5  # of a main loop's opcodes are listed, beside its matrix instructions


def explain(
    target: Target, arch: Archs = None, only: Only = None, disable: Disable = None, enable: Enable = None
) -> None:
    """Show one variant's layouts, registers, shared memory, bank conflicts, roles, waits and main loops.

    An axis that is left open takes its first value, and the architecture the latest.
    """
    program, choice = one_variant(target, Selection(arch or (), only or (), disable or (), enable or ()))
    with naming(program.label):
        lowered = lower_variant(program, choice)
        compiled = lowered.compile()
    typer.echo(f"{program.name}: {program.label}")
    launches = list(zip(lowered.launches, compiled.variant.launches, compiled.files))
    for number, ((launch, _), binary, files) in enumerate(launches, 1):
        typer.echo(f"\nLaunch {number} of {len(launches)}")
        typer.echo(
            "\n".join([*_totals(launch, binary), *_loops(launch, files["cubin"]), *_lags(launch), *_lines(launch)])
        )


def _totals(launch: Launch, binary: manifest.Launch) -> Iterator[str]:
    cluster = f", in clusters of {launch.cluster}" if launch.cluster > 1 else ""
    yield f"  threads: {launch.block_threads} a block{cluster}"
    yield f"  shared: {launch.shared_bytes:,} of {launch.shared_limit:,} bytes"
    yield f"  assembled: {binary.registers} registers a thread at entry, {binary.spilled_bytes} bytes spilled"
    yield from (f"  notice: {notice}" for notice in binary.notices)
    yield from (f"  given up, to fit: {extra.value}" for extra in Extra if extra in launch.forgone)
    yield from (f"  {role}" for role in explanation.roles(launch))


def _loops(launch: Launch, cubin: bytes) -> Iterator[str]:
    for loop in main_loops.main_loops(cubin) if launch.heights else ():
        counts = main_loops.opcodes(loop).most_common()
        shown = [f"{count} {name}" for n, (name, count) in enumerate(counts) if n < COMMONEST or "MMA" in name]
        yield f"  main loop: {len(loop)} instructions, with {', '.join(shown)}"
        cycles = main_loops.cycles(launch, loop)
        listed = ", ".join(f"{unit} {count:,}" for unit, count in cycles.items())
        yield f"    estimate, in cycles a trip: {listed}; bound by {max(cycles, key=cycles.__getitem__)}"
        if (copies := waste.accumulator_copies(loop)) >= waste.FEWEST_COPIES:
            yield (
                f"    warning: each trip copies {copies} registers of accumulators. Look for a matmul's result that is "
                "kept for a lagged stage, or for an old value that is read after the new one is made"
            )


def _lags(launch: Launch) -> Iterator[str]:
    for lag in waste.idle_lags(launch):
        yield (
            f"  warning: the lagged stage {lag.stage!r} overlaps nothing in the loop at {lag.loop}. Order a matmul "
            "of one trip just before work of the other trip that needs nothing newer, or drop the tn.lag"
        )


def _lines(launch: Launch) -> Iterator[str]:
    """The kernel's own file comes first, then its helpers'."""
    notes, own = explanation.notes(launch), launch.source and launch.source.file
    for source in sorted(filter(None, notes), key=lambda source: (source.file != own, source)):
        yield f"\n{source}  {source.text}"
        yield from (f"    {note}" for note in notes[source])
