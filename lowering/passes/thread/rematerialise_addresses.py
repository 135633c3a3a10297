"""Where registers are short, has a loop work its addresses out again on every trip, and not keep them.

They are short where accumulators fill most of them, and in a producer that copies, which has given its own away.

The backend hoists whatever depends on the thread's index alone, and then spills accumulators to make room for it. So
the index is made to look as if it changed with each trip, by a zero that the backend cannot see through. Only the base
address of each ldmatrix stays hoisted.

A GEMM's loop with fewer accumulators keeps its own addresses, and only the code after it works them out again.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.dependencies import definitions, depends_on
from turnout.dsl.ir.expressions import Expr, Value, apply, is_op, values_in
from turnout.dsl.ir.statements import Assign, Block, Loop, Region, Stmt, Tiles, each, replace_values, transform
from turnout.lowering.ir.accesses import LoadMatrices
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.products import Mma
from turnout.lowering.ir.values import BLOCK, THREAD, Remarked, counts_of, define
from turnout.lowering.ir.work import Role
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import ADDRESSED

CROWDED = 192  # accumulator registers, of a thread's 255
FULL_IN_A_GEMM = 128


class _Disguise(NamedTuple):
    """A zero and the thread's index, as values that seem to depend on some counter."""

    definitions: Block
    zero: Value
    thread: Value


@holds_if_none("each loop whose accumulators crowd the registers hides the thread's index")
def CROWDED_LOOPS_RELIEVED(launch: Launch) -> Iterator[Stmt]:
    for loop in filter(_is_crowded, each(Loop, launch.body)):
        if not any(is_op(stmt.value, "hidden_sign") for stmt in each(Assign, loop.body)):
            yield loop


@contract(needs=[ADDRESSED], leaves=[CROWDED_LOOPS_RELIEVED])
def rematerialise_addresses(launch: Launch) -> None:
    def relieved(role: Role) -> Role:
        copies = role.name == "produce" and len(role.threads) > 1
        rule = _on_every_trip if copies else _in_crowded_loops
        return role.but(body=transform(role.body, lambda stmt: rule(launch, stmt)))

    launch.body = [relieved(role) for role in each(Role, launch.body)]


def _disguise(launch: Launch, counter: Expr) -> _Disguise:
    """`counter` is never negative."""
    zero = Remarked("zero", i32, remark="ptxas cannot tell that this is 0, so it keeps nothing that depends on it.")
    thread = Value("thread_now", i32)
    mask = (1 << (launch.schedule.threads - 1).bit_length()) - 1
    return _Disguise(
        [Assign(zero, apply("hidden_sign", counter)), Assign(thread, (THREAD | zero) & mask)], zero, thread
    )


def _on_every_trip(launch: Launch, region: Stmt) -> Block | None:
    if not isinstance(region, Loop | Tiles):
        return None
    disguise = _disguise(launch, region.target - region.start if isinstance(region, Loop) else region.target[0])
    return [region.but(body=disguise.definitions + replace_values(region.body, {THREAD: disguise.thread}))]


def _in_crowded_loops(launch: Launch, region: Stmt) -> Block | None:
    if not isinstance(region, Region) or not any(map(_fills_the_registers, region.body)):
        return None
    end = max(n for n, stmt in enumerate(region.body) if _fills_the_registers(stmt)) + 1
    loops = [_relieved(launch, stmt) if _is_crowded(stmt) else stmt for stmt in region.body[:end]]
    # Nor should anything from before the loops wait in a register for the code after them.
    disguise = _disguise(launch, BLOCK)
    after = replace_values(region.body[end:], {THREAD: disguise.thread})
    return [region.but(body=[*loops, *disguise.definitions, *after])]


def _relieved(launch: Launch, loop: Stmt) -> Loop:
    assert isinstance(loop, Loop)
    disguise = _disguise(launch, loop.target - loop.start)
    bases = [value for load in each(LoadMatrices, loop.body) for value in values_in(load.address)]
    hoisted = depends_on(bases, definitions(loop.body))

    def changed(stmt: Stmt) -> Block | None:
        if isinstance(stmt, LoadMatrices):
            # The backend would otherwise keep every address that follows from a base, and not only the base.
            block: Block = []
            afresh = {base: define(block, f"{base.name}_now", base + disguise.zero) for base in values_in(stmt.address)}
            return block + replace_values([stmt], afresh)
        if isinstance(stmt, Region) or any(value in hoisted for value in stmt.writes):
            return None
        return replace_values([stmt], {THREAD: disguise.thread})

    return loop.but(body=disguise.definitions + transform(loop.body, changed))


def _is_crowded(stmt: Stmt) -> bool:
    return _accumulator_registers(stmt) >= CROWDED


def _fills_the_registers(stmt: Stmt) -> bool:
    """A loop that only multiplies does so with fewer accumulators, beside its fragments and its copies' addresses."""
    if _accumulator_registers(stmt) < FULL_IN_A_GEMM:
        return False
    return _is_crowded(stmt) or not any(assign.target.shape for assign in each(Assign, [stmt]))


def _accumulator_registers(stmt: Stmt) -> int:
    if not isinstance(stmt, Loop):
        return 0
    accumulators = {mma.target for mma in stmt.body if isinstance(mma, Mma)}
    return sum(math.prod(counts_of(tile)) for tile in accumulators)
