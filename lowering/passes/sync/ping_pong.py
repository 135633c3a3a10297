"""Has the warpgroups start the matmuls of the schedule's `turns` one after another: FlashAttention-3's ping-pong.

While one warpgroup has the tensor cores, the others work on their softmax. Each waits for its turn at a barrier of its
own, at which the warpgroup before it arrives once that has started its matmuls.
"""

from collections.abc import Iterator

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.expressions import Value, apply
from turnout.dsl.ir.statements import Assign, Block, Loop, Matmul, Region, Stmt, When, each, transform, walk
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Await
from turnout.lowering.ir.sync import Barrier, Turn, turn_barrier
from turnout.lowering.ir.values import GROUP
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import BARRIERS_PLACED, WAITS_PLACED
from turnout.lowering.targets.limits import WARPGROUP


@holds_if_none("a loop passes on each turn that it takes")
def TURNS_ARE_PASSED_ON(launch: Launch) -> Iterator[Stmt]:
    for loop in each(Loop, launch.body):
        if [stmt.only_arrives for stmt in loop.body if isinstance(stmt, Turn)] not in ([], [False, True]):
            yield loop


@contract(needs=[BARRIERS_PLACED, WAITS_PLACED], leaves=[TURNS_ARE_PASSED_ON])
def ping_pong(launch: Launch) -> None:
    stages, groups = launch.schedule.turns, launch.groups
    if not stages:
        return
    if not launch.has_asynchronous_products or groups < 2:
        raise launch.refuse(
            f"turns need wgmma and two or more warpgroups, and the schedule has warps={launch.schedule.warps}"
        )
    own, following = Value("my_turn", i32), Value("next_turn", i32)
    take = Turn(own, 2 * WARPGROUP)
    pass_on = Turn(following, 2 * WARPGROUP, only_arrives=True)

    def in_turn(loop: Stmt) -> Block | None:
        if not isinstance(loop, Loop):
            return None
        starts = [n for n, stmt in enumerate(loop.body) if isinstance(stmt, Matmul) and stmt.stage in stages]
        if not starts:
            return None
        first, end = starts[0], starts[-1] + 1
        held = loop.body[first:end]
        _check_cannot_deadlock(launch, held)
        return [loop.but(body=[*loop.body[:first], take.but(), *held, pass_on.but(), *loop.body[end:]])]

    body = transform(launch.compute.body, in_turn)
    if not each(Turn, body):
        return
    next_group = 1 - GROUP if groups == 2 else apply("umod", GROUP + 1, groups)
    numbers = [Assign(own, turn_barrier(GROUP, groups)), Assign(following, turn_barrier(next_group, groups))]
    first_turn = When(apply("eq", GROUP, groups - 1), body=[pass_on])
    launch.set_compute([*numbers, first_turn, *body])


def _check_cannot_deadlock(launch: Launch, held: Block) -> None:
    nested = [inner for stmt in held if isinstance(stmt, Region) for inner in walk(stmt.body)]
    if each(Barrier, held) or any(isinstance(inner, Await | Turn) for inner in nested):
        raise launch.refuse(
            f"a warpgroup would wait for the others while it holds the turn for stages {launch.schedule.turns}: "
            "a barrier or a loop of loads stands between their matmuls",
            held[0].source,
        )
