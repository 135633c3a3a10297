"""Refuses a schedule that names something the kernel lacks, or asks for something the target lacks."""

from collections.abc import Iterable, Mapping

from turnout.dsl.ir.expressions import mistake
from turnout.dsl.ir.statements import Load, Program, Share, Tiles, each, walk
from turnout.dsl.switches import spell_all
from turnout.lowering.targets import Target


def check_schedule(program: Program, target: Target) -> None:
    plan, source = program.schedule, each(Tiles, program.body)[0].source
    stages = {stmt.stage for stmt in walk(program.body) if stmt.stage}
    loads = {stmt.name for stmt in each(Load, program.body)}
    tiles = loads | {stmt.name for stmt in each(Share, program.body)}
    named: list[tuple[str, Iterable[object], set[str], str]] = [
        ("depth", plan.depth if isinstance(plan.depth, Mapping) else (), loads, "loads"),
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
    hopper_only = {"cluster": plan.cluster != (1, 1), "turns": plan.turns, "balance": plan.balance}
    for field, wanted in hopper_only.items():
        if wanted and not target.warpgroups:
            raise mistake(source, f"the schedule's {field} needs sm90, and this is its schedule for {target.arch}")
