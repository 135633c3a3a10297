"""Ties the register layouts that a schedule states to the tiles that they name."""

from collections.abc import Mapping

from turnout.dsl.ir.expressions import Value, mistake
from turnout.dsl.ir.statements import Block, Load, Stated, Stmt, Tiles, each, transform, walk
from turnout.dsl.schedule import Schedule
from turnout.dsl.switches import spell_all


def with_stated_layouts(body: Block, default: Schedule, variables: Mapping[str, set[Value]]) -> Block:
    """A name stands for each tile that a Python variable of that name has held, and for each load of that name."""
    launches = each(Tiles, body)
    if not any((launch.schedule or default).register_layouts for launch in launches):
        return body
    named = {name: set(values) for name, values in variables.items()}
    for load in each(Load, body):
        named.setdefault(load.name, set()).add(load.target)

    def stated(launch: Stmt) -> Block | None:
        if not isinstance(launch, Tiles):
            return None
        plan = launch.schedule or default
        alike = [other for other in launches if (other.schedule or default) is plan]
        tiles = {value for stmt in walk(alike) for value in stmt.defines if value.shape}
        known = sorted(name for name, values in named.items() if values & tiles)
        for name in plan.register_layouts:
            if name not in known:
                listed = spell_all(known) or "none"
                message = f"the schedule's register_layouts names {name!r}, but the kernel's tiles are: {listed}"
                raise mistake(launch.source, message)

        def followed(stmt: Stmt) -> Block:
            """The statement, and then the layout of each tile that it makes and the schedule names."""
            block = [stmt]
            for tile in stmt.defines:
                for name, layout in plan.register_layouts.items():
                    if tile in tiles and tile in named[name]:
                        block.append(Stated(tile, name, layout, **stmt.at))
            return block

        return [launch.but(body=transform(launch.body, followed))]

    return transform(body, stated)
