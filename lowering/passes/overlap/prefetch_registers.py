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


@holds_if_none("no load into registers is left that should run a trip ahead, and can")
def REGISTERS_PREFETCHED(launch: Launch) -> Iterator[Stmt]:
    prefetcher = _Prefetcher(launch)
    prefetcher.block(launch.compute.body, Live())
    yield from prefetcher.moved


@contract(needs=[ROLES_ASSIGNED, LAYOUTS_INFERRED, LOOPS_ARE_FLAT], leaves=[REGISTERS_PREFETCHED])
def prefetch_registers(launch: Launch) -> None:
    launch.set_compute(_Prefetcher(launch).block(launch.compute.body, Live()))


class _Prefetcher:
    def __init__(self, launch: Launch) -> None:
        self.plan, self.written = launch.schedule, written_tensors(launch.body)
        self.budget = register_budget.for_compute(launch) - SPARE_REGISTERS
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
        while found := next(self.candidates(loop, live_at_end), None):
            load, needed = found
            self.moved.append(load)
            start, loop = _a_trip_ahead(loop, load, needed)
            before += start
            live_at_end = live_at_end_of(loop, live_at_end)
        return [*before, loop]

    def candidates(self, loop: Loop, live_at_end: Live) -> Iterator[tuple[Load, Block]]:
        """Each load that should move, with the statements of the loop that work its address out."""
        defined, is_innermost = definitions(loop.body), not each(Loop, loop.body)
        of_copies = depends_on(reads(each(Fill, loop.body)), defined)  # These run ahead with their copies.
        for load in reversed(loop.body):
            if not isinstance(load, Load) or load.target.mutable or not self.has_a_depth(load):
                continue
            needed = self.address_of(load, loop)
            if needed is None or load.target in of_copies:
                continue
            if load.name in stated_depths(self.plan) or (is_innermost and self.has_room(load, loop, live_at_end)):
                yield load, needed

    def address_of(self, load: Load, loop: Loop) -> Block | None:
        """It is None unless the address follows from the loop's index, and from nothing else that the loop changes."""
        sources = depends_on(load.reads, definitions(loop.body))
        needed = [stmt for stmt in loop.body if not writes([stmt]).isdisjoint(sources)]
        are_pure = all(is_pure(stmt, self.written) for stmt in (*needed, load))
        if not are_pure or any(value.mutable for value in writes(needed)) or loop.target not in sources:
            return None
        return needed

    def has_room(self, load: Load, loop: Loop, live_at_end: Live) -> bool:
        held = max(
            sum(taken_by(tile) for tile in live if not isinstance(tile, Fragment))
            for live in live_after_each(loop.body, live_at_end).values()
        )
        return held + (taken_by(load.target) if isinstance(load.target, Registers) else 1) <= self.budget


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
