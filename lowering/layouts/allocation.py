"""Works out where buffers would lie in shared memory. Those that are never in use together share their bytes.

Nothing here changes a launch, so a pass may ask whether some other body would fit.
"""

from dataclasses import dataclass

import numpy as np

from turnout.dsl.ir.statements import Block, Loop, Region, Stmt, each
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Fill, Pipeline, Transpose
from turnout.lowering.ir.tiles import StagedStore
from turnout.lowering.ir.values import Buffer, Shared, round_up

MBARRIER_BYTES = 8
ITEM_BYTES = 8  # the room for a work item's number
SMALL_BYTES = 2048


@dataclass(frozen=True)
class MemoryPlan:
    offsets: dict[Buffer | Pipeline, int]
    depths: dict[Buffer, int]
    """The slots of every buffer. One that stages stores may get fewer than it asked for."""
    size: int


def buffers_of(stmt: Stmt) -> list[Buffer]:
    if isinstance(stmt, Fill | StagedStore | Transpose):
        return [buffer for buffer in (stmt.buffer, stmt.buffer.raw) if buffer]
    return [value.buffer for value in (*stmt.reads, *stmt.writes) if isinstance(value, Shared)]


def plan_memory(launch: Launch, body: Block) -> MemoryPlan:
    """The fastest plan that fits, or else the smallest."""
    lives: dict[Buffer, range] = {}
    _measure(body, lives, 0)
    depths = {buffer: buffer.depth for buffer in lives}
    # Sharing bytes can cost a barrier, so a small buffer has its own unless memory is short.
    plan = _placed(launch, lives, depths, own_below=SMALL_BYTES)
    if plan.size <= launch.shared_limit:
        return plan
    one_for_each_group = {store.buffer: launch.groups for store in each(StagedStore, body)}
    return _placed(launch, lives, depths | one_for_each_group, own_below=0)


def _measure(block: Block, lives: dict[Buffer, range], clock: int) -> int:
    """Finds the span of statements over which each buffer holds something. Returns the clock after the block."""
    for stmt in block:
        start, clock = clock, clock + 1
        for buffer in buffers_of(stmt):
            lives[buffer] = range(lives[buffer].start if buffer in lives else start, clock)
        if isinstance(stmt, Region):
            clock = _measure(stmt.body, lives, clock)
        if isinstance(stmt, Loop):
            # What a loop takes from outside, or fills for a later trip, lives through the whole of it.
            for buffer, life in lives.items():
                if life.stop > start and (life.start < start or buffer.pipelined):
                    lives[buffer] = range(min(life.start, start), clock)
    return clock


def _placed(launch: Launch, lives: dict[Buffer, range], depths: dict[Buffer, int], own_below: int) -> MemoryPlan:
    """Gives each buffer the first gap among those that it may not share with. The most strictly aligned go first."""
    buffers = sorted(lives, key=lambda buffer: -buffer.alignment)
    # These are arrays since an unrolled kernel can have thousands of buffers.
    sizes = np.array([depths[buffer] * buffer.slot_bytes for buffer in buffers], int)
    starts = np.array([lives[buffer].start for buffer in buffers], int)
    stops = np.array([lives[buffer].stop for buffer in buffers], int)
    shares_nothing = np.array([buffer.asynchronous for buffer in buffers], bool) | (sizes <= own_below)
    firsts = np.zeros_like(sizes)
    for n, buffer in enumerate(buffers):
        lives_at_once = (starts[n] < stops[:n]) & (starts[:n] < stops[n])
        rivals = np.flatnonzero(shares_nothing[n] | shares_nothing[:n] | lives_at_once)
        at, size, alignment = 0, int(sizes[n]), buffer.alignment
        for first, end in sorted(zip(firsts[rivals].tolist(), (firsts + sizes)[rivals].tolist())):
            if at < end and first < at + size:
                at = round_up(end, alignment)
        firsts[n] = at

    offsets: dict[Buffer | Pipeline, int] = dict(zip(buffers, firsts.tolist()))
    end = int((firsts + sizes).max(initial=0))
    for pipeline in launch.pipelines:
        offsets[pipeline] = end
        end += 2 * MBARRIER_BYTES * pipeline.depth
        if pipeline is launch.scheduler:  # Its slots follow its barriers.
            end += ITEM_BYTES * pipeline.depth
    return MemoryPlan(offsets, depths, end)
