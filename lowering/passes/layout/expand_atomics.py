"""Surrounds atomics and flags with what makes them the whole block's, since one thread does each.

to release      barrier; then the thread's own atomic publishes what all have stored
to acquire      the thread's own atomic or wait; barrier
an old value    goes through shared memory to the threads that hold copies of its element
"""

from collections.abc import Iterator
from dataclasses import replace

from turnout.dsl.ir.expressions import Value, rearrange
from turnout.dsl.ir.statements import (
    Assign,
    Atomic,
    Block,
    Region,
    Signal,
    Stmt,
    Store,
    Wait,
    each,
    orders_memory,
    reads,
    transform,
)
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.sync import Barrier
from turnout.lowering.ir.values import Registers, layouts_of
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.layout.exchanges import through_shared
from turnout.lowering.passes.properties import LAYOUTS_INFERRED


@holds_if_none("a barrier stands before each release")
def RELEASES_FOLLOW_BARRIERS(launch: Launch) -> Iterator[Stmt]:
    for region in each(Region, launch.body):
        for before, stmt in zip([None, *region.body], region.body):
            if orders_memory(stmt) and not isinstance(stmt, Wait) and not isinstance(before, Barrier):
                yield stmt


@contract(needs=[LAYOUTS_INFERRED], leaves=[RELEASES_FOLLOW_BARRIERS])
def expand_atomics(launch: Launch) -> None:
    used = reads(launch.body)

    def expanded(stmt: Stmt) -> Block | None:
        match stmt:
            case Signal():
                return [Barrier(**stmt.at), stmt]
            case Wait():
                return [stmt, Barrier(**stmt.at)]
            case Atomic(orders_memory=True):
                rest = _shared_out(launch, stmt) if stmt.target in used else [stmt, Barrier(**stmt.at)]
                return [Barrier(**stmt.at), *rest]
            case Atomic(op="add") if stmt.target not in used:  # That has wider instructions.
                return [Store(stmt.access, stmt.operands[0], add=True, **stmt.at)]
            case Atomic() if stmt.target in used and _has_copies(launch, stmt.target):
                return _shared_out(launch, stmt)
        return None

    launch.body = transform(launch.body, expanded)


def _has_copies(launch: Launch, tile: Value) -> bool:
    return sum(len(along.digits) for along in layouts_of(tile)) < len(launch.threads.radices)


def _shared_out(launch: Launch, stmt: Atomic) -> Block:
    own = replace(stmt.target, name="own_old")
    if own.shape:
        return [stmt.but(target=own), *through_shared("old", [own], [stmt.target], stmt)]
    given, taken = (Registers("old", own.dtype, (1,), axis_layouts=(launch.threads.whole(1),)) for _ in range(2))
    return [
        stmt.but(target=own),
        Assign(given, own, **stmt.at),
        *through_shared("old", [given], [taken], stmt),
        Assign(stmt.target, rearrange(taken, ()), **stmt.at),
    ]
