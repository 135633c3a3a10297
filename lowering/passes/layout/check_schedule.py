"""Refuses a schedule that names something the kernel lacks, and whatever else the target lacks."""

from collections.abc import Iterable, Mapping

from turnout.dsl.dtypes import e4m3
from turnout.dsl.ir.expressions import mistake
from turnout.dsl.ir.statements import Load, Matmul, Program, Share, Tiles, each, walk
from turnout.dsl.schedule import Schedule
from turnout.dsl.switches import spell_all
from turnout.lowering.targets.archs import Target


def check_schedule(program: Program, target: Target) -> None:
    launches = each(Tiles, program.body)
    sharing: dict[int, list[Tiles]] = {}
    for launch in launches:
        sharing.setdefault(id(launch.schedule or program.schedule), []).append(launch)
    for group in sharing.values():
        _check(group[0].schedule or program.schedule, group, target)
    if target.warpgroups:
        return
    for stmt in walk(launches):
        if any(value.dtype is e4m3 for value in (*stmt.reads, *stmt.writes)):
            raise mistake(stmt.source, f"e4m3 needs sm90, and this is compiled for {target.arch}")


def _check(plan: Schedule, launches: list[Tiles], target: Target) -> None:
    source = launches[0].source
    stages = {stmt.stage for stmt in walk(launches) if stmt.stage}
    tiles = {stmt.name for stmt in walk(launches) if isinstance(stmt, Load | Share)}
    named: list[tuple[str, Iterable[object], set[str], str]] = [
        ("depth", plan.depth if isinstance(plan.depth, Mapping) else (), tiles, "loads and shared tiles"),
        ("layouts", plan.layouts, tiles, "loads and shared tiles"),
        ("in_registers", plan.in_registers, tiles, "loads and shared tiles"),
        ("order", plan.stages, stages, "stages"),
        ("turns", plan.turns, stages, "stages"),
        ("skip_if_one", plan.skip_if_one, stages, "stages"),
    ]
    for field, names, known, kind in named:
        for name in names:
            if name is not ... and name not in known:
                listed = spell_all(sorted(known)) or "none"
                raise mistake(source, f"the schedule's {field} names {name!r}, but the kernel's {kind} are: {listed}")
    for product in each(Matmul, launches) if plan.blocks > 1 else ():
        raise mistake(product.source, f"@ works within one block, and the schedule has blocks={plan.blocks}")
    for field in ("cluster", "blocks", "turns", "balance"):
        if getattr(plan, field) != getattr(Schedule, field) and not target.warpgroups:
            raise mistake(source, f"the schedule's {field} needs sm90, and this is its schedule for {target.arch}")
