"""Turns the loads that no producer serves into cp.async copies, each started as early as its slot is free.

A loop gets a sync point (a wait, then a barrier) at its top, and another after each pipeline whose tiles are finished
with before the next one's are read. A sync point does two things: it shows the next tiles to all warps, and it proves
that all have left the slots which are then refilled.

    two pipelines of depth 1                        one pipeline of depth 3
    sync; refill V(j);     use K(j)                 sync; refill A(j + 2), B(j + 2); use A(j), B(j)
    sync; refill K(j + 1); use V(j)
"""

from dataclasses import dataclass, replace

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.dependencies import definitions, depends_on
from turnout.dsl.ir.expressions import TRUE, ZERO, Expr, Value, apply, as_expr
from turnout.dsl.ir.statements import Assign, Block, Declare, Loop, Region, When, clone, reads, replace_values, writes
from turnout.lowering.analysis.last_reads import last_reader
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import AdvanceSlot, Bind, Fill, Filler, Refill, SharedLoad, SyncPoint
from turnout.lowering.ir.sync import AwaitCopies, Barrier, Commit
from turnout.lowering.ir.tiles import Read
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.properties import BUFFERS_ASSIGNED, COPIES_PIPELINED, NO_DEAD_CODE


@dataclass
class _Stream:
    """One load in a loop. Its other fields count the statements of the loop's body, or its trips."""

    load: SharedLoad
    first: int
    """Where its tiles are loaded."""
    last: int
    """Where they are last read."""
    shown_at: int = 0
    """The sync point after which they may be read."""
    refilled_at: int = 0
    """The sync point after which their slot is filled again."""
    ahead: int = 0
    """How many trips that fill runs ahead."""

    @property
    def depth(self) -> int:
        return self.load.pipeline.depth


@contract(needs=[BUFFERS_ASSIGNED, NO_DEAD_CODE], leaves=[COPIES_PIPELINED])
def pipeline_cp_async(launch: Launch) -> None:
    launch.body = _block(launch.body)


def _block(block: Block) -> Block:
    result: Block = []
    moved: dict[Value, Expr] = {}
    for stmt in block:
        if isinstance(stmt, SharedLoad) and not stmt.pipeline.has_barriers:
            result += _in_place(stmt, moved)
        elif isinstance(stmt, Loop) and (streams := _streams(stmt)):
            loop = _PipelinedLoop(stmt, streams)
            _insert_early(result, loop.prologue())
            result += [stmt.but(body=_block(loop.body())), AwaitCopies(0)]
        elif isinstance(stmt, Region):
            result.append(stmt.but(body=_block(stmt.body)))
        else:
            result.append(stmt)
    return replace_values(result, moved)


def _in_place(load: SharedLoad, moved: dict[Value, Expr]) -> Block:
    """A load that is in no loop, or that cannot run ahead of its trip. It adds its new tiles to `moved`."""
    # Software pipelining may have left a copy of this load in a loop, so these tiles get buffers of their own.
    tiles = tuple(replace(tile, buffer=replace(tile.buffer, depth=1, pipelined=False)) for tile in load.target)
    moved.update(zip(load.target, tiles))
    block = [*_fills(load.but(target=tiles), ZERO), Commit(**load.at)]
    if load.pipeline.filler is Filler.IN_PLACE:
        block.append(AwaitCopies(0))
    return [*block, Bind(tiles, ZERO, **load.at)]


def _insert_early(block: Block, prologue: Block) -> None:
    """Adds a loop's first copies before the work on tiles that ends the block, so that they hide under it."""
    needed, at = reads(prologue), len(block)
    for stmt in reversed(block):
        is_tile_work = isinstance(stmt, Declare | Assign | Read) and stmt.target.shape
        if not is_tile_work or not needed.isdisjoint(stmt.writes):
            break
        at -= 1
    block[at:at] = prologue


def _fills(load: SharedLoad, slot: Expr, wanted: Expr = TRUE, steady: bool = False) -> Block:
    tiles = zip(load.target, load.boxes)
    return [Fill(tile.buffer, slot, box, load.atom, wanted, steady, **load.at) for tile, box in tiles]


def _streams(loop: Loop) -> list[_Stream]:
    defined = definitions(loop.body)
    # Software pipelining hands values to a late stage in variables, and the next trip's are not known yet.
    changing = {value for value in writes(loop.body) if value.mutable}
    streams = [
        _Stream(stmt, n, last_reader(loop.body, stmt.target))
        for n, stmt in enumerate(loop.body)
        if isinstance(stmt, SharedLoad)
        and stmt.pipeline.filler is Filler.AHEAD
        and changing.isdisjoint(depends_on(stmt.reads, defined))
    ]
    for stream in streams:
        stream.shown_at = max((other.last + 1 for other in streams if other.last < stream.first), default=0)
    for stream in streams:
        stream.refilled_at = min((other.shown_at for other in streams if other.shown_at > stream.last), default=0)
        # At the top of a trip, only the previous trip's slot is free.
        stream.ahead = stream.depth - 1 if stream.refilled_at == 0 else stream.depth
        for tile in stream.load.target:
            tile.buffer.depth, tile.buffer.pipelined = stream.depth, True
    return streams


class _PipelinedLoop:
    def __init__(self, loop: Loop, streams: list[_Stream]) -> None:
        self.loop, self.streams = loop, streams
        self.defined = definitions(loop.body)
        self.refills = sorted({stream.refilled_at for stream in streams})
        depths = sorted({stream.depth for stream in streams} - {1})
        self.slots = {depth: Value("slot", i32, mutable=True) for depth in depths}
        self.all_have_one_slot = not depths

    def fills(self, stream: _Stream, index: Expr, slot: Expr, steady: bool) -> Block:
        """Loads a stream's tiles for the trip at `index`, if there is such a trip."""
        loop = self.loop
        wanted = index >= loop.start if loop.reverse else index < loop.stop
        in_a_branch = steady and self.all_have_one_slot
        if in_a_branch and stream.ahead:  # This is the same inside the branch, but now provably in range.
            index = apply("max", index, loop.start) if loop.reverse else apply("min", index, loop.stop - 1)
        sources = depends_on(stream.load.reads, self.defined)
        needed = {self.defined[value] for value in sources if value in self.defined}
        *scalars, load = clone([*(stmt for stmt in loop.body if stmt in needed), stream.load], {loop.target: index})
        assert isinstance(load, SharedLoad)
        if in_a_branch:
            # These have only part of a trip to land in, and ptxas would sink predicated ones. It keeps a branch
            # that holds a commit, and no wait counts groups, so that commit may be skipped.
            return [When(wanted, body=[*scalars, *_fills(load, ZERO, TRUE, steady), Commit()], **load.at)]
        free_slot = Assign(Value("free_slot", i32), slot)
        return [free_slot, *scalars, *_fills(load, free_slot.target, wanted, steady)]

    def prologue(self) -> Block:
        """The copies and the groups that trips before the first would have started."""
        loop = self.loop
        block: Block = []
        for trip in range(-max(stream.ahead for stream in self.streams), 0):
            for point in self.refills:
                for stream in self.streams:
                    number = trip + stream.ahead
                    if stream.refilled_at == point and number >= 0:
                        index = loop.stop - 1 - number if loop.reverse else loop.start + number
                        block += self.fills(stream, index, as_expr(number), steady=False)
                if block:
                    block.append(Commit())
        for slot in self.slots.values():
            block += [Declare(slot), Assign(slot, ZERO)]
        return block

    def newer_groups(self, stream: _Stream) -> int:
        """How many groups of copies follow a stream's by the time that it is shown. It is -1 if it starts only then."""
        earlier_in_the_trip = sum(point < stream.shown_at for point in self.refills)
        return stream.ahead * len(self.refills) + earlier_in_the_trip - self.refills.index(stream.refilled_at) - 1

    def refill(self, point: int) -> Refill:
        block: Block = []
        for stream in self.streams:
            if stream.refilled_at == point:
                slot: Expr = self.slots.get(stream.depth, ZERO)
                if stream.ahead < stream.depth:  # It is the previous trip's.
                    slot = apply("where", apply("eq", slot, 0), stream.depth - 1, slot - 1)
                index = self.loop.target + (-stream.ahead if self.loop.reverse else stream.ahead)
                block += self.fills(stream, index, slot, steady=True)
        if not self.all_have_one_slot:
            block.append(Commit())
        return Refill(body=block)

    def sync(self, point: int) -> Block:
        newer = [self.newer_groups(stream) for stream in self.streams if stream.shown_at == point]
        waits: Block = []
        if in_flight := [count for count in newer if count >= 0]:
            waits.append(AwaitCopies(0 if self.all_have_one_slot else min(in_flight)))
        block: Block = [SyncPoint(body=[*waits, Barrier()])]
        if point in self.refills:
            block.append(self.refill(point))
        if min(newer) < 0:
            block.append(SyncPoint(body=[AwaitCopies(0), Barrier()]))
        return block

    def body(self) -> Block:
        block: Block = []
        for n, stmt in enumerate(self.loop.body):
            if any(stream.shown_at == n for stream in self.streams):
                block += self.sync(n)
            if isinstance(stmt, SharedLoad) and any(stream.load is stmt for stream in self.streams):
                current = Assign(Value(f"{stmt.pipeline.name}_slot", i32), self.slots.get(stmt.pipeline.depth, ZERO))
                block += [current, Bind(stmt.target, current.target, **stmt.at)]
            else:
                block.append(stmt)
        for depth, slot in self.slots.items():
            block.append(AdvanceSlot(slot, apply("where", apply("eq", slot, depth - 1), 0, slot + 1)))
        return block
