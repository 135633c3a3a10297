"""Orders the compute threads' accesses to shared memory, and to tensors that the launch writes.

It follows what has been read and written since the last barrier, and which copies are in flight, and puts a wait or
a barrier before the first access that needs one. Pipelines order their own slots, by sync points or by mbarriers.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.statements import (
    Atomic,
    Block,
    Load,
    Loop,
    Region,
    Share,
    Signal,
    Stmt,
    Store,
    Tensor,
    Tiles,
    Wait,
    reads,
    walk,
)
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Fill
from turnout.lowering.ir.sync import AwaitCopies, Barrier, Commit
from turnout.lowering.ir.tiles import ShareInto
from turnout.lowering.ir.values import Buffer, Shared
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.properties import BARRIERS_PLACED, COPIES_PIPELINED, MEMORY_ALLOCATED


class _Update(NamedTuple):
    """A tensor that is changed atomically, while no thread looks. Such changes of one kind need no order."""

    tensor: Tensor
    op: str


Memory = Buffer | Tensor | _Update


@dataclass
class _State:
    """What has happened since the last barrier, on any path to this point."""

    read: set[Memory] = field(default_factory=set)
    written: set[Memory] = field(default_factory=set)
    in_flight: dict[Buffer, int] = field(default_factory=dict)  # commits since the copy started, at the least

    def merged(self, other: _State) -> _State:
        ages = {**self.in_flight, **other.in_flight}
        ages = {buffer: min(age, self.in_flight.get(buffer, age)) for buffer, age in ages.items()}
        return _State(self.read | other.read, self.written | other.written, ages)


@contract(needs=[MEMORY_ALLOCATED, COPIES_PIPELINED], leaves=[BARRIERS_PLACED])
def place_barriers(launch: Launch) -> None:
    body, _ = _Placer(launch).block(launch.compute.body, _State())
    launch.set_compute(body)


def _collide(a: Memory, b: Memory) -> bool:
    if isinstance(a, _Update) or isinstance(b, _Update):
        tensors = {memory.tensor if isinstance(memory, _Update) else memory for memory in (a, b)}
        return a != b and len(tensors) == 1
    return a.overlaps(b) if isinstance(a, Buffer) and isinstance(b, Buffer) else a is b


def _buffers(memories: set[Memory]) -> set[Memory]:
    return {memory for memory in memories if isinstance(memory, Buffer)}


def _read_by(stmt: Stmt) -> list[Memory]:
    if isinstance(stmt, Load | Wait | Fill):
        return [stmt.box.tensor if isinstance(stmt, Fill) else stmt.access.tensor]
    return [value.buffer for value in stmt.reads if isinstance(value, Shared) and not value.buffer.asynchronous]


def _written_by(stmt: Stmt, used: set[Value]) -> list[Memory]:
    """`used` has the values that some statement reads."""
    match stmt:
        case Share(target=Shared(buffer=Buffer(asynchronous=False) as buffer)) | Fill(buffer=buffer):
            return [buffer]
        case Store(access=access, add=True) | Signal(access=access):
            return [_Update(access.tensor, "add")]
        case Atomic(op="add" | "max" | "min") if stmt.target not in used:
            return [_Update(stmt.access.tensor, stmt.op)]
        case Store(access=access) | Atomic(access=access):
            return [access.tensor]
    return []


class _Placer:
    def __init__(self, launch: Launch) -> None:
        self.persistent, self.blocks = launch.schedule.persistent, launch.schedule.blocks
        self.used = reads(launch.body)

    def block(self, block: Block, entry: _State) -> tuple[Block, _State]:
        result: Block = []
        state = entry.merged(entry)
        for stmt in block:
            if isinstance(stmt, Region):
                if isinstance(stmt, Loop) and not any(isinstance(inner, Barrier) for inner in stmt.body):
                    inside = list(walk(stmt.body))  # Settle once what every trip reads.
                    self.prepare([memory for inner in inside for memory in _read_by(inner)], [], False, state, result)
                stmt, state = self.region(stmt, state)
                result.append(stmt)
            else:
                # A slot that is filled in turn was last read before the barrier that followed the last write.
                steady = isinstance(stmt, Fill) and stmt.steady
                steady |= isinstance(stmt, ShareInto) and state.written.isdisjoint(_written_by(stmt, self.used))
                self.prepare(_read_by(stmt), _written_by(stmt, self.used), steady, state, result)
                self.append(stmt, state, result)
        return result, state

    def region(self, region: Region, entry: _State) -> tuple[Region, _State]:
        """A loop's body also follows itself, so it is gone through again until the state at its top is settled."""
        repeats = isinstance(region, Loop) or (isinstance(region, Tiles) and self.persistent)
        while True:
            body, state = self.block(region.body, entry)
            if isinstance(region, Tiles):
                if state.in_flight:
                    self.append(AwaitCopies(0), state, body)
                if self.blocks > 1 and _buffers(state.written):  # No block may leave while a peer writes to it.
                    self.append(Barrier(), state, body)
                # Work items have no order among themselves, so only shared memory matters between them.
                state = _State(_buffers(state.read), _buffers(state.written))
            merged = entry.merged(state)
            if merged == entry or not repeats:
                return region.but(body=body), merged
            entry = merged

    def prepare(self, read: list[Memory], written: list[Memory], steady: bool, state: _State, result: Block) -> None:
        """Adds the wait and the barrier that such accesses need. A `steady` write is ordered within its own buffer."""
        read = [memory for memory in read if not (isinstance(memory, Buffer) and memory.pipelined)]
        ages = [
            age
            for buffer, age in state.in_flight.items()
            if any(
                _collide(buffer, memory) and not (memory is buffer and buffer.pipelined) for memory in read + written
            )
        ]
        if ages:
            self.append(AwaitCopies(min(ages) - 1), state, result)
        after_write = any(_collide(memory, other) for memory in read for other in state.written)
        overwrites = any(
            _collide(memory, other) and not (steady and memory is other)
            for memory in written
            for other in state.read | state.written
        )
        if after_write or overwrites:
            self.append(Barrier(), state, result)

    def append(self, stmt: Stmt, state: _State, result: Block) -> None:
        result.append(stmt)
        state.read.update(_read_by(stmt))
        if isinstance(stmt, Fill):
            state.in_flight[stmt.buffer] = 0
        elif isinstance(stmt, Commit):
            state.in_flight = {buffer: age + 1 for buffer, age in state.in_flight.items()}
        elif isinstance(stmt, AwaitCopies):
            state.written.update(buffer for buffer, age in state.in_flight.items() if age > stmt.pending)
            state.in_flight = {buffer: age for buffer, age in state.in_flight.items() if age <= stmt.pending}
        elif isinstance(stmt, Barrier):
            state.read, state.written = set(), set()
        else:
            state.written.update(_written_by(stmt, self.used))
