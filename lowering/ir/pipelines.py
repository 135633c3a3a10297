"""Pipelines, and the statements that fill them and hand their slots between a producer and its consumers.

A pipeline is a circular buffer in shared memory, as in CUTLASS. Its producer may run up to `depth` slots ahead:

    producer:   Acquire   Expect, TmaLoad   or   Fill, Publish
    consumer:   Await     Bind   ... reads ...   Release
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from types import EllipsisType

from turnout.dsl.ir.expressions import TRUE, Expr
from turnout.dsl.ir.statements import Assign, Box, Region, Stmt
from turnout.dsl.schedule import Schedule
from turnout.lowering.ir.values import Buffer, Shared, TensorMap
from turnout.lowering.targets.copy_atoms import CopyAtom


def stated_depths(plan: Schedule) -> Mapping[str | EllipsisType, int]:
    return plan.depth if isinstance(plan.depth, Mapping) else {}


def depth_in_a_loop(plan: Schedule, name: str, is_an_operand: bool = False) -> int:
    """A number serves every load. A dict serves those that it names and, by `...`, the other operands of matmuls."""
    if isinstance(plan.depth, int):
        return plan.depth
    return plan.depth.get(name, plan.depth.get(..., 1) if is_an_operand else 1)


class Filler(Enum):
    """Who fills a pipeline's slots."""

    TMA = "one thread of the producer, by TMA"
    PRODUCER = "the producer's threads, by cp.async"
    TRANSPOSER = "the warps that transpose what another pipeline brings"
    SCHEDULER = "one thread of the producer, with the number of the next work item"
    AHEAD = "the compute warps, by cp.async, some trips ahead"
    IN_PLACE = "the compute warps, by cp.async, where the load stands"


@dataclass(eq=False)
class Pipeline:
    """Buffers that are filled and released together, slot by slot."""

    name: str
    depth: int
    filler: Filler
    raw: Pipeline | None = None
    """For a transposer, the pipeline that brings the tiles."""
    by_tma: frozenset[Buffer] = frozenset()
    """Of a pipeline that the producer's threads fill, the buffers that TMA fills beside them."""
    writers: int = 1
    """The arrivals that make a slot full."""
    readers: int = 0
    """The arrivals that make it empty again."""
    multicast: bool = False
    offset: int = 0
    """Where its mbarriers lie in shared memory: `depth` full ones, then `depth` empty ones."""

    @property
    def has_barriers(self) -> bool:
        """Whether other warps fill it than read it, so that it needs mbarriers."""
        return self.filler not in (Filler.AHEAD, Filler.IN_PLACE)

    @property
    def uses_tma(self) -> bool:
        return self.filler is Filler.TMA or bool(self.by_tma)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class SharedLoad(Stmt):
    """Loads tiles into shared memory. Later passes decide which threads start the copies, and how early."""

    target: tuple[Shared, ...]
    pipeline: Pipeline
    boxes: tuple[Box, ...]
    atom: CopyAtom


@dataclass(frozen=True, eq=False)
class Bind(Stmt):
    """Names the tiles that lie in one slot of their buffers. It emits no code."""

    target: tuple[Shared, ...]
    slot: Expr


@dataclass(frozen=True, eq=False)
class Fill(Stmt):
    """Starts copying a box into a slot, with each thread moving its own part."""

    buffer: Buffer
    slot: Expr
    box: Box
    atom: CopyAtom
    wanted: Expr = TRUE
    """If it is false, nothing is read."""
    steady: bool = False
    """Whether it stands in the loop that reads the buffer, which then orders it against those reads."""
    by_producer: bool = False
    is_whole: bool = False
    """Whether the box is known to cross no edge, but along a gathered axis."""


@dataclass(frozen=True, eq=False)
class Transpose(Stmt):
    """Moves a tile of bytes from a slot of `buffer.raw` to the same slot of `buffer`."""

    buffer: Buffer
    slot: Expr


@dataclass(frozen=True, eq=False)
class SyncPoint(Region):
    """In a loop that cp.async feeds: the wait and the barrier after which all warps may read the next tiles."""


@dataclass(frozen=True, eq=False)
class Refill(Region):
    """In such a loop: the copies into the slots that the last barrier showed to be free."""


@dataclass(frozen=True, eq=False)
class AdvanceSlot(Assign):
    """In such a loop: moves on to the slot of the next trip."""


@dataclass(frozen=True, eq=False)
class PipelineStmt(Stmt):
    """`count` is how many of the pipeline's slots this role has been through. It gives the slot, and the phase."""

    pipeline: Pipeline
    count: Expr


@dataclass(frozen=True, eq=False)
class Acquire(PipelineStmt):
    """The producer waits until a slot is empty."""


@dataclass(frozen=True, eq=False)
class Expect(PipelineStmt):
    """The producer announces how many bytes TMA will fill the slot with."""

    bytes: int


@dataclass(frozen=True, eq=False)
class TmaLoad(PipelineStmt):
    """Starts TMA on one box of the slot's tile."""

    atom: CopyAtom
    tensor_map: TensorMap
    buffer: Buffer
    offset: Expr
    """Bytes from the start of the slot."""
    coordinates: tuple[Expr, ...]
    multicast: Expr | None = None
    """A mask of the cluster's blocks that get the box."""


@dataclass(frozen=True, eq=False)
class Publish(PipelineStmt):
    """A thread says that it has filled its part of a slot. With `on_landing`, it says so once its copies are in."""

    on_landing: bool = False


@dataclass(frozen=True, eq=False)
class Await(PipelineStmt):
    """A consumer waits until a slot is full."""


@dataclass(frozen=True, eq=False)
class Release(PipelineStmt):
    """The consumers are done with a slot. One thread says so for each warpgroup, or else `every_thread` for itself."""

    every_thread: bool = False


@dataclass(frozen=True, eq=False)
class ArriveEmpty(PipelineStmt):
    """One thread's part in a `Release`: on this block's barrier, or on that of the cluster's block with this `rank`."""

    rank: Expr | None = None
