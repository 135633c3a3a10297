"""Says which hardware barrier each barrier is, and which threads arrive to release a slot."""

from turnout.dsl.ir.expressions import apply, as_expr
from turnout.dsl.ir.statements import Block, Stmt, When, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import ArriveEmpty, Release
from turnout.lowering.ir.sync import COMPUTE_BARRIER, Barrier, BlockBarrier, ClusterBarrier, NamedBarrier
from turnout.lowering.ir.values import THREAD
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.properties import BARRIERS_ASSIGNED, BARRIERS_PLACED, FENCES_PLACED
from turnout.lowering.targets.limits import WARPGROUP


@contract(needs=[BARRIERS_PLACED, FENCES_PLACED], leaves=[BARRIERS_ASSIGNED])
def assign_barriers(launch: Launch) -> None:
    def assigned(stmt: Stmt) -> Block | None:
        if isinstance(stmt, Barrier):
            return [_among_compute_threads(launch).but(**stmt.at)]
        if isinstance(stmt, Release):
            return [_arrivals(launch, stmt)]
        return None

    launch.body = transform(launch.body, assigned)


def _among_compute_threads(launch: Launch) -> Stmt:
    if launch.schedule.blocks > 1:
        return ClusterBarrier()
    if launch.pipelines:  # The producer is in the block too, and takes no part.
        return NamedBarrier(as_expr(COMPUTE_BARRIER), launch.schedule.threads)
    return BlockBarrier()


def _arrivals(launch: Launch, release: Release) -> Stmt:
    arrive = ArriveEmpty(release.pipeline, release.count, **release.at)
    if release.every_thread:
        return arrive
    in_group = THREAD % WARPGROUP
    if release.pipeline.multicast:  # The first threads of a warpgroup tell one block of the cluster each.
        return When(in_group < launch.cluster, body=[arrive.but(rank=in_group)], **release.at)
    return When(apply("eq", in_group, 0), body=[arrive], **release.at)
