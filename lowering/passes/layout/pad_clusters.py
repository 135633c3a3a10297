"""Rounds the work up to whole clusters. A spare block loads for its peers, and stores nothing."""

from collections.abc import Iterator

from turnout.dsl.ir.expressions import TRUE, Expr, ceil_div
from turnout.dsl.ir.statements import Atomic, Block, Print, Signal, Stmt, Store, Tiles, When, each, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import ONE_LOOP_OF_WORK


@holds_if_none("the work is a whole number of clusters")
def WHOLE_CLUSTERS(launch: Launch) -> Iterator[Stmt]:
    for work in each(Tiles, launch.body):
        sizes = [(extent, size) for extent, size in zip(work.extents, launch.schedule.cluster) if size > 1]
        if any(launch.ranges().divisor(extent) % size for extent, size in sizes):
            yield work


@contract(needs=[ONE_LOOP_OF_WORK], leaves=[WHOLE_CLUSTERS])
def pad_clusters(launch: Launch) -> None:
    if launch.schedule.cluster == (1, 1):
        return
    (work,) = launch.body
    assert isinstance(work, Tiles)
    if launch.schedule.cluster[1] > 1 and len(work.extents) < 2:
        raise launch.refuse(f"cluster={launch.schedule.cluster} needs a second work coordinate in tn.tiles")
    extents = list(work.extents)
    real: Expr = TRUE
    for n, size in enumerate(launch.schedule.cluster):
        if size > 1:
            real &= work.target[n] < extents[n]
            extents[n] = ceil_div(extents[n], size) * size

    def guarded(stmt: Stmt) -> Block | None:
        if isinstance(stmt, Atomic):  # Its result must stay in scope.
            return [stmt.but(access=stmt.access.but(inside=stmt.access.inside & real))]
        return [When(real, body=[stmt], **stmt.at)] if isinstance(stmt, Store | Signal | Print) else None

    launch.body = [work.but(extents=tuple(extents), body=transform(work.body, guarded))]
