"""Has the warpgroups start the named stages' matmuls in turn, so that one's softmax hides under another's matmuls."""

from turnout.dsl.ir.expressions import apply
from turnout.dsl.ir.statements import Block, Loop, Matmul, Region, Stmt, When, each, transform, walk
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import GROUP, Await, Barrier, Role, Turn


def ping_pong(launch: Launch) -> None:
    stages = launch.schedule.turns
    if not stages:
        return
    if not launch.wgmma or launch.groups < 2:
        raise launch.refuse(
            f"turns need wgmma and two or more warpgroups, and the schedule has warps={launch.schedule.warps}"
        )

    def in_turn(loop: Stmt) -> Block | None:
        if not isinstance(loop, Loop):
            return None
        starts = [n for n, stmt in enumerate(loop.body) if isinstance(stmt, Matmul) and stmt.stage in stages]
        if not starts:
            return None
        held = loop.body[starts[0] : starts[-1] + 1]
        nested = [inner for stmt in held if isinstance(stmt, Region) for inner in walk(stmt.body)]
        if each(Barrier, held) or any(isinstance(inner, Await | Turn) for inner in nested):
            raise launch.refuse(
                f"a warpgroup would wait for the others while it holds the turn for stages {stages}: "
                "a barrier or a loop of loads stands between their matmuls",
                held[0].source,
            )
        before, after = loop.body[: starts[0]], loop.body[starts[-1] + 1 :]
        return [loop.but(body=[*before, Turn(take=True), *held, Turn(take=False), *after])]

    *producer, compute = transform(launch.body, in_turn)
    assert isinstance(compute, Role)
    if each(Turn, compute.body):
        first_turn = When(apply("eq", GROUP, launch.groups - 1), body=[Turn(take=False)])
        launch.body = [*producer, compute.but(body=[first_turn, *compute.body])]
