"""Has each `tn.shared` that the schedule gives a depth fill its slots in turn.

The barrier between one trip's write and its reads then also proves that the trip before has left its slot, so a trip
needs no second barrier.
"""

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.expressions import ZERO, Value, apply
from turnout.dsl.ir.statements import Assign, Block, Declare, Share, Stmt, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import Buffer, Role, Shared, ShareInto


def multi_buffer(launch: Launch) -> None:
    turns: dict[Buffer, Value] = {}

    def rotated(stmt: Stmt) -> Block | None:
        if not (isinstance(stmt, Share) and isinstance(stmt.target, Shared) and stmt.target.buffer.depth > 1):
            return None
        buffer, slot = stmt.target.buffer, Value(f"{stmt.name}_slot", i32)
        turn = turns.setdefault(buffer, Value(f"{stmt.name}_turn", i32, mutable=True))
        share = ShareInto(stmt.target, stmt.value, stmt.name, slot, **stmt.at)
        return [Assign(slot, turn), share, Assign(turn, apply("umod", slot + 1, buffer.depth))]

    *producer, compute = launch.body
    assert isinstance(compute, Role)
    body = transform(compute.body, rotated)
    starts = [stmt for turn in turns.values() for stmt in (Declare(turn), Assign(turn, ZERO))]
    launch.body = [*producer, compute.but(body=starts + body)]
