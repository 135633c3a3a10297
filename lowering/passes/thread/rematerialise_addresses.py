"""Where registers are short, has a loop work its addresses out again on every trip.

They are short where accumulators fill most of them, and in producer warps that copy, which have given theirs away.

The backend hoists whatever depends on the thread's index alone, and then spills accumulators to make room for it.
So the index is made to look as if it changed with each trip, by a zero that the backend cannot see through. Only the
base address of each ldmatrix stays hoisted.
"""

import math

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.dependencies import definitions, depends_on
from turnout.dsl.ir.expressions import Expr, Value, apply, values_in
from turnout.dsl.ir.statements import Assign, Block, Loop, Region, Stmt, Tiles, each, replace_values, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import BLOCK, THREAD, LoadMatrices, Mma, Role, spreads_of

CROWDED = 192  # accumulator registers, of a thread's 255


def rematerialise_addresses(launch: Launch) -> None:
    def afresh(counter: Expr) -> tuple[Block, Value, Value]:
        zero, thread = Value("zero", i32), Value("thread_now", i32)
        mask = (1 << (launch.schedule.threads - 1).bit_length()) - 1
        return [Assign(zero, apply("hidden_sign", counter)), Assign(thread, (THREAD | zero) & mask)], zero, thread

    def relieved(loop: Loop) -> Loop:
        prologue, zero, thread = afresh(loop.target - loop.start)
        bases = [value for load in each(LoadMatrices, loop.body) for value in values_in(load.address)]
        hoisted = depends_on(bases, definitions(loop.body))

        def changed(stmt: Stmt) -> Block | None:
            if isinstance(stmt, LoadMatrices):
                return replace_values([stmt], {base: base + zero for base in values_in(stmt.address)})
            keep = isinstance(stmt, Region) or any(value in hoisted for value in stmt.writes)
            return None if keep else replace_values([stmt], {THREAD: thread})

        return loop.but(body=prologue + transform(loop.body, changed))

    def within(region: Stmt) -> Block | None:
        if not isinstance(region, Region):
            return None
        crowded = [n for n, stmt in enumerate(region.body) if _is_crowded(stmt)]
        if not crowded:
            return None
        body = [
            relieved(stmt) if isinstance(stmt, Loop) and n in crowded else stmt for n, stmt in enumerate(region.body)
        ]
        # Nor should anything from before the loops wait in a register for the code after them.
        after, _, thread = afresh(BLOCK)
        end = crowded[-1] + 1
        return [region.but(body=[*body[:end], *after, *replace_values(body[end:], {THREAD: thread})])]

    def every_trip(region: Stmt) -> Block | None:
        if not isinstance(region, Loop | Tiles):
            return None
        prologue, _, thread = afresh(region.target - region.start if isinstance(region, Loop) else region.target[0])
        return [region.but(body=prologue + replace_values(region.body, {THREAD: thread}))]

    launch.body = [
        role.but(body=transform(role.body, every_trip if role.name == "produce" and len(role.threads) > 1 else within))
        for role in each(Role, launch.body)
    ]


def _is_crowded(stmt: Stmt) -> bool:
    accumulators = {mma.target for mma in stmt.body if isinstance(mma, Mma)} if isinstance(stmt, Loop) else set()
    return sum(math.prod(spread.count for spread in spreads_of(tile)) for tile in accumulators) >= CROWDED
