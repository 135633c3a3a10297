"""Lays buffers out in shared memory. Those that are never in use together share their bytes."""

import numpy as np

from turnout.dsl.ir.statements import Block, Loop, Region, Stmt, each
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import Buffer, Fill, Ring, Role, Shared, TmaStore, Transpose

BARRIER_BYTES = 8
TICKET_DEPTH = 2
SMALL_BYTES = 2048
LISTED = 12  # buffers in a refusal


def buffers_of(stmt: Stmt) -> list[Buffer]:
    if isinstance(stmt, Fill | TmaStore | Transpose):
        return [buffer for buffer in (stmt.buffer, stmt.buffer.raw) if buffer]
    return [value.buffer for value in (*stmt.reads, *stmt.writes) if isinstance(value, Shared)]


def allocate_shared(launch: Launch) -> None:
    if launch.schedule.balance:
        if not launch.rings or launch.cluster > 1:
            raise launch.refuse("balance=True needs a producer warp, so a load that it serves, and no cluster")
        readers = sum(len(role.threads) for role in each(Role, launch.body) if len(role.threads) > 1)
        launch.tickets = Ring("ticket", TICKET_DEPTH, "tma", readers=readers)
        launch.rings.append(launch.tickets)
    lives = _allocate(launch, launch.body)
    launch.buffers = list(lives)
    if launch.shared_bytes > launch.shared_limit:
        listed = ", ".join(f"{buffer.name} {buffer.depth} x {buffer.slot_bytes:,}" for buffer in list(lives)[:LISTED])
        listed += f" and {len(lives) - LISTED} more" * (len(lives) > LISTED)
        crowd = f" with resident={launch.schedule.resident}" * (launch.schedule.resident > 1)
        raise launch.refuse(
            f"{launch.name} needs {launch.shared_bytes:,} bytes of shared memory ({listed}), and a block has "
            f"{launch.shared_limit:,}{crowd}. Give the schedule a smaller tile or a smaller depth",
            max(lives, key=lambda buffer: buffer.bytes).source,
        )


def fits(launch: Launch, body: Block) -> bool:
    """Whether the launch could have this body. It leaves each buffer as deep as it was."""
    depths = {store.buffer: store.buffer.depth for store in each(TmaStore, body)}
    _allocate(launch, body)
    for buffer, depth in depths.items():
        buffer.depth = depth
    return launch.shared_bytes + 3 * BARRIER_BYTES * TICKET_DEPTH * launch.schedule.balance <= launch.shared_limit


def _allocate(launch: Launch, body: Block) -> dict[Buffer, range]:
    lives: dict[Buffer, range] = {}
    _measure(body, lives, 0)
    _place(launch, lives, thrifty=False)
    if launch.shared_bytes > launch.shared_limit:
        for store in each(TmaStore, body):
            store.buffer.depth = launch.groups
        _place(launch, lives, thrifty=True)
    return lives


def _measure(block: Block, lives: dict[Buffer, range], clock: int) -> int:
    """Finds the span of statements over which each buffer holds something. Returns the clock after the block."""
    for stmt in block:
        start, clock = clock, clock + 1
        for buffer in buffers_of(stmt):
            lives[buffer] = range(lives[buffer].start if buffer in lives else start, clock)
        if isinstance(stmt, Region):
            clock = _measure(stmt.body, lives, clock)
        if isinstance(stmt, Loop):
            for buffer, life in lives.items():
                if life.stop > start and (life.start < start or buffer.pipelined):
                    lives[buffer] = range(min(life.start, start), clock)
    return clock


def _place(launch: Launch, lives: dict[Buffer, range], thrifty: bool) -> None:
    """Sharing bytes can cost a barrier, so a small buffer gets its own unless memory is short."""
    buffers = sorted(lives, key=lambda buffer: -buffer.alignment)
    table = np.array([(b.bytes, lives[b].start, lives[b].stop, b.asynchronous) for b in buffers], int).reshape(-1, 4)
    sizes, starts, stops, apart = table.T
    apart |= sizes <= SMALL_BYTES * (not thrifty)
    offsets, end = np.zeros_like(sizes), 0
    for n, buffer in enumerate(buffers):
        rivals = np.flatnonzero(apart[n] | apart[:n] | (starts[n] < stops[:n]) & (starts[:n] < stops[n]))
        at, size, alignment = 0, buffer.bytes, buffer.alignment
        for first, last in sorted(zip(offsets[rivals].tolist(), (offsets + sizes)[rivals].tolist())):
            if at < last and first < at + size:
                at = -(-last // alignment) * alignment
        buffer.offset = offsets[n] = at
        end = max(end, at + size)
    for ring in launch.rings:
        ring.offset = end
        end += BARRIER_BYTES * ring.depth * (3 if ring is launch.tickets else 2)  # A ticket follows its barriers.
    launch.shared_bytes = end
