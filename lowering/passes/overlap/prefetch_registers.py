"""Starts each load that goes straight into registers one trip ahead, if the schedule gives it a depth above 1.

These are the loads that no copy instruction can move: scalars, strided columns, rows that are not aligned.

    for j in trips:                     ahead = load(first)
        x = load(j)         becomes     for j in trips:
        use(x)                              x = ahead;  ahead = load(j + 1)
                                            use(x)

Where a matmul will hide the wait, the next load follows the last use instead, and needs no second set of registers.
The last trip loads its own tile once more, which is cheaper than a branch. A load that the schedule does not name stays
where it is if registers are short.
"""

from collections.abc import Iterator
from dataclasses import replace

from turnout.dsl.ir.dependencies import definitions, depends_on
from turnout.dsl.ir.expressions import Expr, Value, apply, rearranged
from turnout.dsl.ir.statements import (
    Assign,
    Block,
    Declare,
    Load,
    Loop,
    Matmul,
    Region,
    Stmt,
    clone,
    each,
    reads,
    walk,
    writes,
)
from turnout.lowering.analysis import register_budget
from turnout.lowering.analysis.liveness import Live, live_after_each, live_at_end_of
from turnout.lowering.analysis.register_budget import taken_by
from turnout.lowering.analysis.slices import is_pure, written_tensors
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Fill, depth_in_a_loop, stated_depths
from turnout.lowering.ir.products import Mma
from turnout.lowering.ir.values import Fragment, Registers
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import LAYOUTS_INFERRED, LOOPS_ARE_FLAT, ROLES_ASSIGNED

SPARE_REGISTERS = 32  # for addresses, masks and the operands of mma.sync


@holds_if_none("each load into registers that the schedule gives a depth by name runs a trip ahead, if it can")
def REGISTERS_PREFETCHED(launch: Launch) -> Iterator[Stmt]:
    prefetcher = _Prefetcher(launch, budget=0)
    prefetcher.block(launch.compute.body, Live())
    yield from prefetcher.moved


@contract(needs=[ROLES_ASSIGNED, LAYOUTS_INFERRED, LOOPS_ARE_FLAT], leaves=[REGISTERS_PREFETCHED])
def prefetch_registers(launch: Launch) -> None:
    budget = register_budget.for_compute(launch) - SPARE_REGISTERS
    launch.set_compute(_Prefetcher(launch, budget).block(launch.compute.body, Live()))


class _Prefetcher:
    def __init__(self, launch: Launch, budget: int) -> None:
        self.plan, self.written = launch.schedule, written_tensors(launch.body)
        self.budget = budget
        """The registers that a loop's tiles may take, with those of the loads that the schedule does not name."""
        self.moved: list[Load] = []

    def block(self, block: Block, live_at_end: Live) -> Block:
        if not any(self.has_a_depth(load) for load in each(Load, block)):
            return block
        live_after = live_after_each(block, live_at_end)
        result: Block = []
        for stmt in block:
            if isinstance(stmt, Region):
                live = live_at_end_of(stmt, live_after[stmt])
                stmt = stmt.but(body=self.block(stmt.body, live))
                if isinstance(stmt, Loop):
                    result += self.loop(stmt, live)
                    continue
            result.append(stmt)
        return result

    def has_a_depth(self, load: Load) -> bool:
        return depth_in_a_loop(self.plan, load.name) > 1

    def loop(self, loop: Loop, live_at_end: Live) -> Block:
        """Later loads go first. One that looks their indices up then moves with them, and on by one more trip."""
        before: Block = []
        room = 0 if each(Loop, loop.body) else self.budget - _most_held(loop, live_at_end)
        of_copies = depends_on(reads(each(Fill, loop.body)), definitions(loop.body))  # These run ahead already.
        tried: set[Stmt] = set()
        while load := next(
            (stmt for stmt in reversed(loop.body) if isinstance(stmt, Load) and stmt not in tried), None
        ):
            tried.add(load)
            if load.target.mutable or load.target in of_copies or not self.has_a_depth(load):
                continue
            size = taken_by(load.target) if isinstance(load.target, Registers) else 1
            if size > room and load.name not in stated_depths(self.plan):
                continue
            if (needed := self.address_of(load, loop)) is not None:
                self.moved.append(load)
                start, loop = _a_trip_ahead(loop, load, needed)
                before += start
                room -= size
        return [*before, loop]

    def address_of(self, load: Load, loop: Loop) -> Block | None:
        """The statements that work a load's address out, if it follows from the index and nothing else that changes."""
        sources = depends_on(load.reads, definitions(loop.body))
        needed = [stmt for stmt in loop.body if not writes([stmt]).isdisjoint(sources)]
        are_pure = all(is_pure(stmt, self.written) for stmt in (*needed, load))
        if not are_pure or any(value.mutable for value in writes(needed)) or loop.target not in sources:
            return None
        return needed


def _most_held(loop: Loop, live_at_end: Live) -> int:
    """The most registers that tiles take at once. The assembler holds only a part of each of mma.sync's operands."""
    lives = live_after_each(loop.body, live_at_end).values()
    return max((sum(taken_by(tile) for tile in live if not isinstance(tile, Fragment)) for live in lives), default=0)


def _a_trip_ahead(loop: Loop, load: Load, needed: Block) -> tuple[Block, Loop]:
    """What must come before the loop, and the new loop."""
    tile = load.target
    ahead = replace(tile, name=f"{load.name}_ahead", mutable=True)

    def loading(index: Expr, name: str) -> Block:
        trip = Assign(Value(f"{loop.target.name or 'index'}_{name}", loop.target.dtype), index, **load.at)
        return [trip, *clone([*needed, load.but(target=ahead)], {loop.target: trip.target})]

    if loop.reverse:
        first, following = loop.stop - 1, apply("max", loop.target - 1, loop.start)
    else:
        first, following = loop.start, apply("min", loop.target + 1, loop.stop - 1)
    body, at = list(loop.body), loop.body.index(load)
    body[at] = Assign(tile, ahead, **load.at)
    at = _after_the_last_use(body, tile) or at + 1
    body[at:at] = loading(following, "next")
    for stmt in reversed(needed):
        if reads(body).isdisjoint(stmt.writes):
            body.remove(stmt)
    return [Declare(ahead, **load.at), *loading(first, "first")], loop.but(body=body)


def _after_the_last_use(body: Block, tile: Value) -> int | None:
    """Where a tile's registers are free again, if a matmul runs between there and their first use in the next trip."""
    names, uses = {tile}, []
    for n, stmt in enumerate(body):
        if isinstance(stmt, Assign) and not stmt.target.mutable and rearranged(stmt.value)[0] in names:
            names.add(stmt.target)
        elif not names.isdisjoint(reads([stmt])):
            uses.append(n)
    if not uses:
        return None
    meanwhile = walk([*body[uses[-1] + 1 :], *body[: uses[0]]])
    return uses[-1] + 1 if any(isinstance(stmt, Matmul | Mma) for stmt in meanwhile) else None
