"""Gives loads that stand together one pipeline, so that they share its barriers and its waits.

Two loads are joined if they feed the same statements, as a GEMM's A and B do. A small one, such as a row of scales,
also rides with the load before it, if that costs no more arrivals.
"""

from collections.abc import Iterator
from dataclasses import replace

from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.statements import Assign, Block, Matmul, Region, Stmt, each, transform, walk
from turnout.lowering.analysis.last_reads import done_reading_at
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import SharedLoad
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import BUFFERS_ASSIGNED

RIDER_BYTES = 1024


@holds_if_none("no load could share the pipeline of the one before it")
def PIPELINES_JOINED(launch: Launch) -> Iterator[Stmt]:
    unchanged = {load.pipeline for load in each(SharedLoad, _joined(launch.body))}
    return (load for load in each(SharedLoad, launch.body) if load.pipeline not in unchanged)


@contract(needs=[BUFFERS_ASSIGNED], leaves=[PIPELINES_JOINED])
def join_pipelines(launch: Launch) -> None:
    launch.body = _joined(launch.body)


def _joined(block: Block) -> Block:
    users: dict[Value, list[Stmt]] = {}
    for stmt in walk(block):
        for value in dict.fromkeys(stmt.reads):
            users.setdefault(value, []).append(stmt)

    def joined(region: Stmt) -> Block | None:
        if not isinstance(region, Region):
            return None
        body: dict[Stmt, None] = {}  # in order, and quick to delete from
        last: SharedLoad | None = None
        for stmt in region.body:
            if isinstance(stmt, SharedLoad):
                if last and _can_join(last, stmt, users, region.body):
                    del body[last]
                    stmt = _as_one(last, stmt)
                last = stmt
            elif not (isinstance(stmt, Assign) and not stmt.target.shape):  # Only scalars may stand between the two.
                last = None
            body[stmt] = None
        return [region.but(body=list(body))]

    return transform(block, joined)


def _as_one(first: SharedLoad, second: SharedLoad) -> SharedLoad:
    pipeline = replace(second.pipeline, name=f"{first.pipeline.name}_{second.pipeline.name}")
    return second.but(target=first.target + second.target, pipeline=pipeline, boxes=first.boxes + second.boxes)


def _can_join(first: SharedLoad, second: SharedLoad, users: dict[Value, list[Stmt]], body: Block) -> bool:
    kinds = {(load.pipeline.depth, load.pipeline.filler, load.stage) for load in (first, second)}
    if len(kinds) > 1 or second.pipeline.raw or len(second.target) > 1:
        return False
    (tile,) = second.target
    if users[tile] == users[first.target[0]]:
        return True
    if tile.buffer.slot_bytes > RIDER_BYTES or any(isinstance(user, Matmul) for user in users[tile]):
        return False
    # Threads read a rider themselves. Unless a barrier follows anyway, each of them would have to release the slot.
    return not second.pipeline.has_barriers or done_reading_at(body, [tile]) is not None
