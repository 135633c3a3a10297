"""Refuses a schedule that names something which the kernel lacks, and a kernel that needs what the card lacks.

It looks at a whole program, since launches may share a schedule, and so it runs once before the list of passes.
"""

from collections.abc import Iterable, Mapping

from turnout.dsl.arch import Branch
from turnout.dsl.dtypes import DTYPES
from turnout.dsl.ir.expressions import mistake
from turnout.dsl.ir.statements import Load, Matmul, Program, Share, Tiles, each, walk
from turnout.dsl.schedule import Schedule
from turnout.dsl.switches import one_of, spell_all
from turnout.lowering.targets.archs import Target

NEEDED_FEATURES = {"cluster": "clusters", "blocks": "clusters", "turns": "wgmma", "balance": "tma"}
"""What a card must have, for a schedule to set each of these fields."""


def check_schedule(program: Program, target: Target) -> None:
    launches = each(Tiles, program.body)
    sharing: dict[int, list[Tiles]] = {}
    for launch in launches:
        sharing.setdefault(id(launch.schedule or program.schedule), []).append(launch)
    for group in sharing.values():
        plan = group[0].schedule or program.schedule
        _check_names(plan, group)
        _check_fields(plan, group, target)
    _check_dtypes(launches, target)


def _check_names(plan: Schedule, launches: list[Tiles]) -> None:
    def check(fields: Mapping[str, Iterable[object]], known: set[str], kind: str) -> None:
        for field, names in fields.items():
            for name in names:
                if name is not ... and name not in known:
                    listed = spell_all(sorted(known)) or "none"
                    message = f"the schedule's {field} names {name!r}, but the kernel's {kind} are: {listed}"
                    raise mistake(launches[0].source, message)

    depths = plan.depth if isinstance(plan.depth, Mapping) else {}
    tiles = {stmt.name for stmt in walk(launches) if isinstance(stmt, Load | Share)}
    check(
        {"depth": depths, "layouts": plan.layouts, "in_registers": plan.in_registers}, tiles, "loads and shared tiles"
    )
    stages = {stmt.stage for stmt in walk(launches) if stmt.stage}
    check({"order": plan.stages, "turns": plan.turns, "skip_if_one": plan.skip_if_one}, stages, "stages")


def _check_fields(plan: Schedule, launches: list[Tiles], target: Target) -> None:
    if plan.blocks > 1 and (products := each(Matmul, launches)):
        raise mistake(products[0].source, f"@ works within one block, and the schedule has blocks={plan.blocks}")
    for field, feature in NEEDED_FEATURES.items():
        if getattr(plan, field) != getattr(Schedule, field) and not target.has(feature):
            message = f"the schedule's {field} needs {_having(feature)}, and this is its schedule for {target.branch}"
            raise mistake(launches[0].source, message)


def _check_dtypes(launches: list[Tiles], target: Target) -> None:
    lacking = {dtype: dtype.needs for dtype in DTYPES.values() if dtype.needs and not target.has(dtype.needs)}
    for stmt in walk(launches) if lacking else ():
        for value in (*stmt.reads, *stmt.writes):
            if feature := lacking.get(value.dtype):
                message = f"{value.dtype} needs {_having(feature)}, and this is compiled for {target.branch}"
                raise mistake(stmt.source, message)


def _having(feature: str) -> str:
    return one_of(branch.name for branch in Branch if branch.has(feature))
