"""Refuses a schedule that would start work items out of their order, in a launch where one may wait for another.

A card starts blocks in no promised order, and need not hold them all at once. So such a launch's blocks draw their
items from a counter, as `distribute_work` spells out. Every item before one that runs has then been drawn by a block
that runs too. Persistent blocks that have a producer draw through it, as they do with `balance`.
"""

from dataclasses import replace

from turnout.dsl.ir.expressions import as_expr
from turnout.dsl.ir.statements import Tiles, each
from turnout.dsl.schedule import Schedule
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import SharedLoad
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.properties import COPIES_PIPELINED, ONE_LOOP_OF_WORK


@contract(needs=[ONE_LOOP_OF_WORK, COPIES_PIPELINED], leaves=[])
def start_in_order(launch: Launch) -> None:
    if not launch.waits:
        return
    plan, (work,) = launch.schedule, each(Tiles, launch.body)
    fields = [
        name for name in ("group", "last_first", "cluster", "blocks") if getattr(plan, name) != getattr(Schedule, name)
    ]
    if work.interleave != as_expr(1):
        fields.append("interleave")
    if fields:
        raise launch.refuse(
            f"this launch's work items wait for each other, so they start one by one in their own order, and it can "
            f"have no {' and no '.join(fields)}"
        )
    launch.schedule = replace(plan, balance=plan.persistent and bool(each(SharedLoad, launch.body)))
