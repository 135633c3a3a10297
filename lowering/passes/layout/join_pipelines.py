"""Gives loads that stand together one pipeline, so that they share its barriers and its waits.

Two loads are joined if they feed the same statements, as a GEMM's A and B do. A small one, such as a row of scales,
also rides with the load before it, if that costs no more arrivals.

A load that only threads read, such as packed weights, would need a barrier or an arrival from every thread anyway. With
several slots it joins its neighbour, and the later of the two moves up to the earlier.

The operands of one product are joined even if TMA brings one, and the producer's threads gather the other.
"""

from collections.abc import Iterator
from dataclasses import replace

from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.statements import Assign, Block, Matmul, Region, Stmt, each, transform, walk
from turnout.lowering.analysis.early_addresses import address_within
from turnout.lowering.analysis.last_reads import done_reading_at
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Filler, SharedLoad
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import BUFFERS_ASSIGNED

RIDER_BYTES = 1024


@holds_if_none("no load could share the pipeline of the one before it")
def PIPELINES_JOINED(launch: Launch) -> Iterator[Stmt]:
    unchanged = {load.pipeline for load in each(SharedLoad, _joined(launch))}
    return (load for load in each(SharedLoad, launch.body) if load.pipeline not in unchanged)


@contract(needs=[BUFFERS_ASSIGNED], leaves=[PIPELINES_JOINED])
def join_pipelines(launch: Launch) -> None:
    launch.body = _joined(launch)


def _joined(launch: Launch) -> Block:
    users: dict[Value, list[Stmt]] = {}
    for stmt in walk(launch.body):
        for value in dict.fromkeys(stmt.reads):
            users.setdefault(value, []).append(stmt)
    multiplied = {value for value, readers in users.items() if any(isinstance(user, Matmul) for user in readers)}

    def may_move_up(first: SharedLoad, second: SharedLoad) -> bool:
        if _are_mixed(first, second) and launch.schedule.cluster == (1, 1):
            return users[first.target[0]] == users[second.target[0]] and second.target[0] in multiplied
        if not _are_alike(first, second) or second.pipeline.depth == 1:
            return False
        if any(users[tile] == users[second.target[0]] for tile in first.target):
            return True
        # Blocks multicast only into slots that one thread of each warpgroup releases.
        only_threads_read_one = multiplied.isdisjoint(first.target) or multiplied.isdisjoint(second.target)
        return only_threads_read_one and launch.schedule.cluster == (1, 1)

    def joined(region: Stmt) -> Block | None:
        if not isinstance(region, Region):
            return None
        body: Block = []
        last: SharedLoad | None = None
        since: Block = []  # what follows `last`, which is not in the body yet
        for stmt in region.body:
            if not isinstance(stmt, SharedLoad):
                since.append(stmt)
            elif last and all(map(_is_scalar, since)) and _can_join(last, stmt, users, region.body):
                body, last, since = body + since, _as_one(last, stmt), []
            elif last and may_move_up(last, stmt) and (address := address_within(since, stmt)) is not None:
                body, last, since = body + address, _as_one(last, stmt), [s for s in since if s not in address]
            else:
                body, last, since = body + ([last] if last else []) + since, stmt, []
        return [region.but(body=body + ([last] if last else []) + since)]

    return transform(launch.body, joined)


def _is_scalar(stmt: Stmt) -> bool:
    return isinstance(stmt, Assign) and not stmt.target.shape


def _as_one(first: SharedLoad, second: SharedLoad) -> SharedLoad:
    pipeline = replace(second.pipeline, name=f"{first.pipeline.name}_{second.pipeline.name}")
    by_tma, atom = first.pipeline.by_tma, second.atom
    if _are_mixed(first, second):
        with_tma, by_threads = (first, second) if first.pipeline.filler is Filler.TMA else (second, first)
        by_tma, atom = by_tma | {tile.buffer for tile in with_tma.target}, by_threads.atom
    pipeline = replace(pipeline, by_tma=by_tma, filler=Filler.PRODUCER if by_tma else pipeline.filler)
    return second.but(
        target=first.target + second.target, pipeline=pipeline, boxes=first.boxes + second.boxes, atom=atom
    )


def _are_mixed(first: SharedLoad, second: SharedLoad) -> bool:
    if {first.pipeline.filler, second.pipeline.filler} != {Filler.TMA, Filler.PRODUCER}:
        return False
    return first.pipeline.depth == second.pipeline.depth and first.stage == second.stage


def _are_alike(first: SharedLoad, second: SharedLoad) -> bool:
    kinds = {(load.pipeline.depth, load.pipeline.filler, load.stage) for load in (first, second)}
    return len(kinds) == 1 and not second.pipeline.raw and len(second.target) == 1


def _can_join(first: SharedLoad, second: SharedLoad, users: dict[Value, list[Stmt]], body: Block) -> bool:
    if not _are_alike(first, second):
        return False
    (tile,) = second.target
    if users[tile] == users[first.target[0]]:
        return True
    if tile.buffer.slot_bytes > RIDER_BYTES or any(isinstance(user, Matmul) for user in users[tile]):
        return False
    # Threads read a rider themselves. Unless a barrier follows anyway, each of them would have to release the slot.
    return not second.pipeline.has_barriers or done_reading_at(body, [tile]) is not None
