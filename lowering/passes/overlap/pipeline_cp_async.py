"""Turns lifted loads that no producer warp serves into cp.async copies, started as early as their slots are free.

A loop gets one meeting (a wait, then a barrier) at its top, and one after each ring that ends before another starts.
A meeting shows the next tiles to all warps, and proves that all have left the slots that it then refills:

    two rings of depth 1                        one ring of depth 3
    meet; fill V(j);     use K(j)               meet; fill A(j + 2), B(j + 2); use A(j), B(j)
    meet; fill K(j + 1); use V(j)
"""

from dataclasses import dataclass, replace

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.dependencies import definitions, depends_on
from turnout.dsl.ir.expressions import TRUE, ZERO, Expr, Value, apply, as_expr
from turnout.dsl.ir.statements import (
    Assign,
    Block,
    Declare,
    Loop,
    Region,
    Stmt,
    When,
    clone,
    reads,
    replace_values,
    writes,
)
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import AwaitCopies, Barrier, Bind, Commit, Fill, Lift, Read


@dataclass
class _Stream:
    lift: Lift
    first: int  # where in the body its tiles are loaded, and last read
    last: int
    meeting: int = 0  # the meeting that shows its tiles
    refill: int = 0  # the meeting that refills it
    ahead: int = 0  # how many trips that fill runs ahead


def pipeline_cp_async(launch: Launch) -> None:
    launch.body = _block(launch.body)


def _block(block: Block) -> Block:
    result: Block = []
    moved: dict[Value, Expr] = {}
    for stmt in block:
        if isinstance(stmt, Lift) and not stmt.ring.has_barriers:
            # Rotation may have left a copy of this load in a loop, so these tiles get buffers of their own.
            moved |= {
                tile: replace(tile, buffer=replace(tile.buffer, depth=1, pipelined=False)) for tile in stmt.target
            }
            (lift,) = replace_values([stmt], moved)
            assert isinstance(lift, Lift)
            result += [*_fills(lift, ZERO), Commit(**lift.at), *[AwaitCopies(0)] * (lift.ring.engine == "here")]
            result.append(Bind(lift.target, ZERO, **lift.at))
        elif isinstance(stmt, Loop) and (streams := _streams(stmt)):
            pipeline = _Pipeline(stmt, streams)
            prologue, at = pipeline.prologue(), len(result)
            needed = reads(prologue)
            while at and _can_follow(result[at - 1]) and needed.isdisjoint(result[at - 1].writes):
                at -= 1
            result[at:at] = prologue
            result += [stmt.but(body=_block(pipeline.body())), AwaitCopies(0)]
        else:
            result.append(stmt.but(body=_block(stmt.body)) if isinstance(stmt, Region) else stmt)
    return replace_values(result, moved)


def _can_follow(stmt: Stmt) -> bool:
    """Whether a loop's first copies may start before this statement, and hide under it."""
    return isinstance(stmt, Declare | Assign | Read) and bool(stmt.target.shape)


def _fills(lift: Lift, slot: Expr, wanted: Expr = TRUE, steady: bool = False) -> Block:
    return [Fill(tile.buffer, slot, box, wanted, steady, **lift.at) for tile, box in zip(lift.target, lift.boxes)]


def _streams(loop: Loop) -> list[_Stream]:
    read = [reads([stmt]) for stmt in loop.body]
    # Rotation hands values to a late stage in variables, and the next trip's are not known yet.
    defined, changing = definitions(loop.body), {value for value in writes(loop.body) if value.mutable}
    streams = [
        _Stream(stmt, n, max(m for m, values in enumerate(read) if not values.isdisjoint(stmt.target)))
        for n, stmt in enumerate(loop.body)
        if isinstance(stmt, Lift)
        and stmt.ring.engine == "ahead"
        and changing.isdisjoint(depends_on(stmt.reads, defined))
    ]
    for stream in streams:
        stream.meeting = max((other.last + 1 for other in streams if other.last < stream.first), default=0)
    for stream in streams:
        stream.refill = min((other.meeting for other in streams if other.meeting > stream.last), default=0)
        stream.ahead = stream.lift.ring.depth - (stream.refill == 0)
        for tile in stream.lift.target:
            tile.buffer.depth, tile.buffer.pipelined = stream.lift.ring.depth, True
    return streams


class _Pipeline:
    def __init__(self, loop: Loop, streams: list[_Stream]) -> None:
        self.loop, self.streams = loop, streams
        self.defined = definitions(loop.body)
        self.refills = sorted({stream.refill for stream in streams})
        depths = sorted({stream.lift.ring.depth for stream in streams} - {1})
        self.slots = {depth: Value("slot", i32, mutable=True) for depth in depths}

    def fills(self, stream: _Stream, index: Expr, slot: Expr, steady: bool) -> Block:
        """Loads a stream's tiles for the trip at `index`, if there is such a trip."""
        loop = self.loop
        wanted = index >= loop.start if loop.reverse else index < loop.stop
        branches = steady and self.depth_one
        if branches and stream.ahead:  # The same inside the branch, but now provably in range.
            index = apply("max", index, loop.start) if loop.reverse else apply("min", index, loop.stop - 1)
        needed = {self.defined[value] for value in depends_on(stream.lift.reads, self.defined) if value in self.defined}
        *scalars, lift = clone([*(stmt for stmt in loop.body if stmt in needed), stream.lift], {loop.target: index})
        assert isinstance(lift, Lift)
        place = Assign(Value("free_slot", i32), slot)
        if branches:
            # These have only part of a trip to land in, and ptxas would sink predicated ones. It keeps a branch
            # that holds a commit, and no wait counts groups, so that commit may be skipped.
            return [When(wanted, body=[*scalars, *_fills(lift, ZERO, TRUE, steady), Commit()], **lift.at)]
        return [place, *scalars, *_fills(lift, place.target, wanted, steady)]

    @property
    def depth_one(self) -> bool:
        return not self.slots

    def prologue(self) -> Block:
        """The copies and groups that trips before the first would have started."""
        loop = self.loop
        block: Block = []
        for trip in range(-max(stream.ahead for stream in self.streams), 0):
            for meeting in self.refills:
                for stream in self.streams:
                    if stream.refill == meeting and (number := trip + stream.ahead) >= 0:
                        index = loop.stop - 1 - number if loop.reverse else loop.start + number
                        block += self.fills(stream, index, as_expr(number), steady=False)
                block += [Commit()] * bool(block)
        return block + [stmt for slot in self.slots.values() for stmt in (Declare(slot), Assign(slot, ZERO))]

    def newer_groups(self, stream: _Stream) -> int:
        """How many groups follow a stream's by the time of its meeting; -1 if that meeting starts it."""
        before = sum(refill < stream.meeting for refill in self.refills)
        return stream.ahead * len(self.refills) + before - self.refills.index(stream.refill) - 1

    def meet(self, meeting: int) -> Block:
        newer = [self.newer_groups(stream) for stream in self.streams if stream.meeting == meeting]
        started = [0 if self.depth_one else count for count in newer if count >= 0]
        block: Block = [AwaitCopies(min(started)), Barrier()] if started else [Barrier()]
        for stream in self.streams:
            if stream.refill == meeting:
                depth = stream.lift.ring.depth
                slot: Expr = self.slots.get(depth, ZERO)
                if stream.ahead < depth:
                    slot = apply("where", apply("eq", slot, 0), depth - 1, slot - 1)
                index = self.loop.target + (-stream.ahead if self.loop.reverse else stream.ahead)
                block += self.fills(stream, index, slot, steady=True)
        block += [Commit()] * (meeting in self.refills and not self.depth_one)
        return block + [AwaitCopies(0), Barrier()] * (min(newer) < 0)

    def body(self) -> Block:
        block: Block = []
        for n, stmt in enumerate(self.loop.body):
            if any(stream.meeting == n for stream in self.streams):
                block += self.meet(n)
            if isinstance(stmt, Lift) and any(stream.lift is stmt for stream in self.streams):
                current = Assign(Value(f"{stmt.ring.name}_slot", i32), self.slots.get(stmt.ring.depth, ZERO))
                block += [current, Bind(stmt.target, current.target, **stmt.at)]
            else:
                block.append(stmt)
        for depth, slot in self.slots.items():
            block.append(Assign(slot, apply("where", apply("eq", slot, depth - 1), 0, slot + 1)))
        return block
