"""Has each `tn.shared` that the schedule gives a depth fill its slots in turn. With two, that is double buffering.

The barrier between one trip's write and its reads then also proves that all threads have left the previous trip's slot,
so a trip needs no second barrier.
"""

from collections.abc import Iterator

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.expressions import ZERO, Value, apply
from turnout.dsl.ir.statements import Assign, Block, Declare, Share, Stmt, each, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.tiles import ShareInto
from turnout.lowering.ir.values import Buffer, Shared
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import BUFFERS_ASSIGNED, ROLES_ASSIGNED


@holds_if_none("each write to a buffer of several slots says which one it fills")
def SLOTS_CHOSEN(launch: Launch) -> Iterator[Stmt]:
    return (share for share in each(Share, launch.body) if _deep_buffer(share) and not isinstance(share, ShareInto))


@contract(needs=[ROLES_ASSIGNED, BUFFERS_ASSIGNED], leaves=[SLOTS_CHOSEN])
def multi_buffer(launch: Launch) -> None:
    next_slots: dict[Buffer, Value] = {}

    def in_turn(stmt: Stmt) -> Block | None:
        if not isinstance(stmt, Share) or not (buffer := _deep_buffer(stmt)):
            return None
        slot = Value(f"{stmt.name}_slot", i32)
        next_slot = next_slots.setdefault(buffer, Value(f"{stmt.name}_next_slot", i32, mutable=True))
        share = ShareInto(stmt.target, stmt.value, stmt.name, slot, **stmt.at)
        return [Assign(slot, next_slot), share, Assign(next_slot, apply("umod", slot + 1, buffer.depth))]

    body = transform(launch.compute.body, in_turn)
    starts = [stmt for variable in next_slots.values() for stmt in (Declare(variable), Assign(variable, ZERO))]
    launch.set_compute(starts + body)


def _deep_buffer(share: Share) -> Buffer | None:
    assert isinstance(share.target, Shared)
    return share.target.buffer if share.target.buffer.depth > 1 else None
