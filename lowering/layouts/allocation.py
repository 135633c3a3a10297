"""Works out where buffers would lie in shared memory. Those that are never in use together share their bytes.

An asynchronous buffer, which a producer fills or TMA reads, shares its bytes only where memory is short. That costs a
hand-over: the compute warps must wait for each other, or the producer for them.

Nothing here changes a launch, so a pass may ask whether some other body would fit.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from turnout.dsl.ir.statements import Block, Loop, Region, Stmt, each
from turnout.lowering.ir.extras import Extra
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Filler, Pipeline
from turnout.lowering.ir.tiles import StagedStore
from turnout.lowering.ir.values import Buffer, round_up
from turnout.lowering.layouts.tenancies import Tenancy, buffers_of, find_tenancies

MBARRIER_BYTES = 8
ITEM_BYTES = 8  # the room for a work item's number
SMALL_BYTES = 2048
BARRIER_ROOM = 256  # the bytes that are left for mbarriers, before it is known how many there are
FOR_EVER = 2**62


@dataclass
class HandOver:
    """A point at which bytes pass to a buffer, and to any others whose tenancies start with it."""

    buffer: Buffer
    tenancy: Tenancy
    gate: Pipeline | None
    """Where the producer waits, if it fills them."""
    previous: set[Buffer] = field(default_factory=set)


@dataclass(frozen=True)
class MemoryPlan:
    offsets: dict[Buffer | Pipeline, int]
    depths: dict[Buffer, int]
    """The slots of every buffer. One that stages stores may get fewer than it asked for."""
    size: int
    hand_overs: list[HandOver]

    @property
    def stops_the_producer(self) -> bool:
        return any(hand_over.gate for hand_over in self.hand_overs)


def plan_memory(launch: Launch, body: Block) -> MemoryPlan:
    """The fastest plan that fits, or else the smallest."""
    # To stop the producer costs more than an unnamed load's slots save, or than staging that the target can do without.
    has_optional_staging = launch.target.tma_store in launch.target.optional and each(StagedStore, body)
    may_stop = Extra.SLOTS not in launch.taken and not has_optional_staging
    too_large = []
    for plan in _plans(launch, body):
        if may_stop or not plan.stops_the_producer:
            if plan.size <= launch.shared_limit:
                return plan
            too_large.append(plan)
    return min(reversed(too_large), key=lambda plan: plan.size)


def _plans(launch: Launch, body: Block) -> Iterator[MemoryPlan]:
    lives: dict[Buffer, range] = {}
    _measure(body, lives, 0)
    depths = {buffer: buffer.depth for buffer in lives}
    fewest = depths | {store.buffer: launch.groups for store in each(StagedStore, body)}
    aligned_first = sorted(lives, key=lambda buffer: -buffer.alignment)
    # Sharing bytes can cost a barrier, so a small buffer has its own unless memory is short.
    # So has any that a loop uses, beside a producer: there, registers limit the resident blocks and memory does not.
    if launch.pipelines:
        through_loops: dict[Buffer, range] = {}
        _measure(body, through_loops, 0, whole_trips=True)
        yield _Placer(launch, aligned_first, through_loops, depths, {}).plan(own_below=SMALL_BYTES)
    yield _Placer(launch, aligned_first, lives, depths, {}).plan(own_below=SMALL_BYTES)
    if fewest != depths:
        yield _Placer(launch, aligned_first, lives, fewest, {}).plan(own_below=SMALL_BYTES)
    yield _Placer(launch, aligned_first, lives, fewest, {}).plan()
    if any(buffer.asynchronous for buffer in lives):
        tenancies, room = find_tenancies(body), launch.shared_limit - BARRIER_ROOM
        # A producer's buffers choose first, so that what is left over shares the largest of them.
        filled_first = sorted(aligned_first, key=lambda buffer: (not tenancies[buffer].pipeline, -buffer.bytes))
        yield _Placer(launch, filled_first, lives, depths, tenancies).plan(own_up_to=room)
        yield _Placer(launch, aligned_first, lives, fewest, tenancies).plan()


def _measure(block: Block, lives: dict[Buffer, range], clock: int, whole_trips: bool = False) -> int:
    """Finds the span of statements over which each buffer holds something. Returns the clock after the block.

    With `whole_trips`, a buffer that a loop uses lives through all of it.
    """
    for stmt in block:
        start, clock = clock, clock + 1
        for buffer in buffers_of(stmt):
            lives[buffer] = range(lives[buffer].start if buffer in lives else start, clock)
        if isinstance(stmt, Region):
            clock = _measure(stmt.body, lives, clock, whole_trips)
        if isinstance(stmt, Loop):
            # What a loop takes from outside, or fills for a later trip, lives through the whole of it.
            for buffer, life in lives.items():
                if life.stop > start and (life.start < start or buffer.pipelined or whole_trips):
                    lives[buffer] = range(min(life.start, start), clock)
    return clock


def _at_once(spans: NDArray[np.int64], n: int) -> NDArray[np.bool_]:
    """Which of the spans before number `n` overlap it. Each is a row of a start and a stop."""
    overlap: NDArray[np.bool_] = (spans[n, 0] < spans[:n, 1]) & (spans[:n, 0] < spans[n, 1])
    return overlap


class _Placer:
    """Gives each buffer the first gap among those that it may not share with.

    With no tenancies, asynchronous buffers share nothing.
    """

    def __init__(
        self,
        launch: Launch,
        buffers: list[Buffer],
        lives: dict[Buffer, range],
        depths: dict[Buffer, int],
        tenancies: dict[Buffer, Tenancy],
    ) -> None:
        self.launch, self.buffers, self.depths, self.tenancies = launch, buffers, depths, tenancies
        # These are arrays since an unrolled kernel can have thousands of buffers.
        self.sizes = np.array([depths[buffer] * buffer.slot_bytes for buffer in buffers], int)
        self.lives = np.array([(lives[buffer].start, lives[buffer].stop) for buffer in self.buffers], int)
        self.spans = np.array([self.span(buffer) for buffer in self.buffers], int)
        self.asynchronous = np.array([buffer.asynchronous for buffer in self.buffers], bool)
        self.firsts = np.zeros_like(self.sizes)

    def span(self, buffer: Buffer) -> tuple[int, int]:
        tenancy = self.tenancies.get(buffer)
        # The other blocks of a cluster may be a work item ahead, and write to a buffer at any time.
        if tenancy is None or (self.launch.schedule.persistent and tenancy.pipeline and tenancy.pipeline.multicast):
            return 0, FOR_EVER
        return tenancy.span.start, tenancy.span.stop

    def plan(self, own_below: int = 0, own_up_to: int = 0) -> MemoryPlan:
        """A buffer that can end before `own_up_to` without a hand-over does so."""
        is_small = self.sizes <= own_below
        for n, size in enumerate(self.sizes):
            need_a_hand_over = self.asynchronous[n] | self.asynchronous[:n]
            rivals = ~need_a_hand_over & (is_small[n] | is_small[:n] | _at_once(self.lives, n))
            self.firsts[n] = self.first_gap(n, rivals | need_a_hand_over)
            if self.tenancies and self.firsts[n] + size > own_up_to:
                self.firsts[n] = self.first_gap(n, rivals | (need_a_hand_over & _at_once(self.spans, n)))

        hand_overs = self.hand_overs() if self.tenancies else []
        offsets: dict[Buffer | Pipeline, int] = dict(zip(self.buffers, self.firsts.tolist()))
        end = int((self.firsts + self.sizes).max(initial=0))
        for pipeline in (*self.launch.pipelines, *(hand_over.gate for hand_over in hand_overs if hand_over.gate)):
            offsets[pipeline] = end
            end += 2 * MBARRIER_BYTES * pipeline.depth
            if pipeline is self.launch.scheduler:  # Its slots follow its barriers.
                end += ITEM_BYTES * pipeline.depth
        return MemoryPlan(offsets, self.depths, end, hand_overs)

    def first_gap(self, n: int, rivals: NDArray[np.bool_]) -> int:
        at, size, firsts = 0, int(self.sizes[n]), self.firsts[:n][rivals]
        for first, end in sorted(zip(firsts.tolist(), (firsts + self.sizes[:n][rivals]).tolist())):
            if at < end and first < at + size:
                at = round_up(end, self.buffers[n].alignment)
        return at

    def hand_overs(self) -> list[HandOver]:
        """A buffer takes its bytes over from those before it in the work item, and from any of the last item's."""
        found: dict[tuple[Stmt, int], HandOver] = {}
        ends = self.firsts + self.sizes
        for n, buffer in enumerate(self.buffers):
            previous = (self.firsts[n] < ends) & (self.firsts < ends[n]) & (self.asynchronous[n] | self.asynchronous)
            previous &= (self.spans[:, 0] < self.spans[n, 0]) | self.launch.schedule.persistent
            previous[n] = False
            if not previous.any():
                continue
            tenancy = self.tenancies[buffer]
            gate = tenancy.pipeline and Pipeline(f"{buffer.name}_room", 1, tenancy.pipeline.filler)
            hand_over = found.setdefault((tenancy.opens_at, tenancy.filled_at), HandOver(buffer, tenancy, gate))
            hand_over.previous.update(self.buffers[m] for m in np.flatnonzero(previous))
            if hand_over.gate and tenancy.pipeline and tenancy.pipeline.uses_tma:  # The gate then needs a fence.
                hand_over.gate.filler = Filler.TMA
        # Where two gates stand together, the compute warps must come to them in the producer's order.
        return sorted(found.values(), key=lambda hand_over: hand_over.tenancy.filled_at)
