"""`cp.async`: each thread's copies of 4, 8 or 16 bytes from global to shared memory."""

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.isa.access import PREFETCH_SIZES, cache_policy, space_of
from turnout.sim.isa.forms import Form, Kind, Spelling, instruction
from turnout.sim.isa.mbarrier import find, owner
from turnout.sim.machine.barriers import Inbound
from turnout.sim.machine.copy_groups import Copy
from turnout.sim.machine.lanes import lane_flags
from turnout.sim.machine.memory import UNITS, require_aligned
from turnout.sim.machine.state import Warp
from turnout.sim.numerics.dtypes import Array
from turnout.sim.races.clocks import Epoch, joined, reach
from turnout.sim.races.shadow import READ, WRITE


@instruction("cp.async")
def _copy(spelling: Spelling) -> Form:
    sizes = (16,) if spelling.one_of("ca", "cg") == "cg" else (4, 8, 16)
    spelling.one_of("shared", "shared::cta")
    spelling.require("global")
    spelling.option(*PREFETCH_SIZES)
    size, policy = spelling.literal(2), cache_policy(spelling)
    if size not in sizes:
        raise Fault(f"it can copy {' or '.join(map(str, sizes))} bytes, not {size}")
    # An operand between the size and the cache policy limits the read: a count of bytes, or "ignore the source".
    limit = ""
    if len(spelling.shapes) > (4 if policy else 3):
        limit = "pred" if spelling.shapes[3] == "p" else "u32"

    def action(warp: Warp, target: Array, source: Array, *rest: Array) -> None:
        lengths = None
        if limit:
            lengths = np.where(rest[0], 0, size) if limit == "pred" else rest[0].copy()
        is_whole = lengths is None or (lengths == size).all()
        _issue(warp, target, source, size, None if is_whole else lengths)

    return Form(action, f"[] [] # {limit} {policy}", Kind.STORE)


def _issue(warp: Warp, target: Array, source: Array, size: int, lengths: Array | None) -> None:
    """`lengths` says how many bytes each copy reads, if not all. The rest are zeros."""
    shared, memory = warp.block.shared, warp.spaces["global"]
    to = shared.locate(target, size, True)
    if lengths is None:
        origin = memory.locate(source, size, False)
    else:
        for length in set(lengths.ravel().tolist()) - {0}:
            if length > size:
                raise Fault(f"a source size of {length} bytes is more than the {size} that it copies")
            require_aligned(source[lengths == length], size, "global")
            memory.check(source[lengths == length], length, False)
        origin = (source - memory.origin) // size

    def write(lanes: Array | slice) -> None:
        if lengths is None:
            values = memory.units[size].take(origin[:, lanes])
        else:
            kept = lengths[:, lanes]
            values = np.zeros(kept.shape, UNITS[size])
            values[kept > 0] = memory.units[size].take(origin[:, lanes][kept > 0])
            values[..., None].view(np.uint8)[np.arange(size) >= kept[..., None]] = 0
        shared.units[size][to[:, lanes].ravel()] = values.ravel()

    if warp.meter:
        warp.meter.access_shared(warp.batch, warp.active, target, size)
        warp.meter.access_global(memory, warp.batch, source, size, False, None if lengths is None else lengths > 0)
    queues = warp.copies
    if warp.races:
        epoch = _epoch(warp, queues.issued + 1)
        read = np.ones(source.shape, bool) if lengths is None else lengths == size
        warp.check_access(WRITE, shared, target, size, epoch, warp.batch)
        warp.check_access(READ, memory, source[read], size, epoch, np.broadcast_to(warp.batch, read.shape)[read])
    shared.spoil(to, size)
    queues.issued += 1
    queues.copies.append(
        Copy(warp.statement, warp.lanes, queues.committed, lane_flags(warp.active), write, queues.issued)
    )


def _epoch(warp: Warp, number: int) -> Epoch:
    return Epoch(warp.channel("`cp.async`", is_async=False), number)


def _commit(warp: Warp) -> None:
    warp.copies.committed = warp.copies.committed + lane_flags(warp.active)


@instruction("cp.async.commit_group")
def _commit_group(spelling: Spelling) -> Form:
    return Form(_commit, "", Kind.ORDERED)


@instruction("cp.async.wait_group", "cp.async.wait_all")
def _wait(spelling: Spelling) -> Form:
    everything = spelling.name == "cp.async.wait_all"
    newest = 0 if everything else spelling.literal(0)

    def action(warp: Warp) -> None:
        if everything:
            _commit(warp)
        limit = np.where(lane_flags(warp.active), warp.copies.committed - newest, 0)
        warp.copies.land(warp.copies.copies, lambda copy: copy.group < limit)
        if warp.races:
            warp.clock.complete(_epoch(warp, warp.copies.landed))

    return Form(action, "" if everything else "#", Kind.ORDERED)


@instruction("cp.async.mbarrier.arrive")
def _arrive(spelling: Spelling) -> Form:
    counted, space = spelling.flag("noinc"), space_of(spelling)
    spelling.require("b64")

    def arrive(warp: Warp, address: int, lanes: Array) -> None:
        mbarrier, flags = find(warp, *owner(warp, space, address)), lane_flags(int((1 << lanes).sum()))
        if not counted:
            mbarrier.pending += len(lanes)
        copies, issued, time = list(warp.copies.copies), warp.copies.issued, None
        if warp.races:
            time = warp.clock.publish(None)

        def land() -> None:
            warp.copies.land(copies, lambda _: flags)
            if time is not None:
                mbarrier.arrived = joined(reach(time, _epoch(warp, min(warp.copies.landed, issued))), mbarrier.arrived)

        mbarrier.inbound.append(Inbound(warp.statement, land, arrivals=len(lanes)))

    def action(warp: Warp, addresses: Array) -> None:
        for address in set(addresses.tolist()):
            arrive(warp, address, warp.lanes[addresses == address])

    return Form(action, "[]", Kind.ORDERED)
