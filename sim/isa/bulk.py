"""Bulk copies and reductions, of a plain run of bytes or of a box through a tensor map (TMA).

A load poisons its target when it is issued, and fills it when its mbarrier needs it to.
A store reads its source at the wait for its group, and writes at a full wait or at the end of the launch.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from turnout.runtime.device import TENSOR_MAP_BYTES, TensorMap
from turnout.sim.faults import Fault
from turnout.sim.isa import atomics
from turnout.sim.isa.access import cache_policy, from_generic
from turnout.sim.isa.forms import Form, Kind, Spelling, instruction, nothing, only_if
from turnout.sim.isa.mbarrier import find, owner
from turnout.sim.machine import tensor_map
from turnout.sim.machine.barriers import Inbound
from turnout.sim.machine.copy_groups import SharedRead
from turnout.sim.machine.memory import UNITS, Memory, require_aligned
from turnout.sim.machine.state import Block, Warp
from turnout.sim.numerics.dtypes import DTYPES, Array
from turnout.sim.races.clocks import Epoch, joined, reach
from turnout.sim.races.shadow import ATOMIC, READ, WRITE

_RANKS = [f"{rank}d" for rank in range(1, tensor_map.MAX_RANK + 1)]
_SHARED = {"shared::cta": "shared", "shared::cluster": "shared::cluster"}
_COMPLETE_TX = "mbarrier::complete_tx::bytes"

Rows = tuple[Array, int]  # what a copy touches of global memory: where each row starts, and its bytes


class Tile(NamedTuple):
    """How a copy's bytes lie in shared memory."""

    size: int
    swizzle: int
    alignment: int

    def chunks(self, block: Block, offset: int, write: bool) -> Array:
        address = np.array([block.shared.origin + offset])
        require_aligned(address, self.alignment, "shared")
        block.shared.check(address, self.size, write)
        return tensor_map.chunk_order(self.size, self.swizzle) + offset // 16


def _per_lane(action: Callable[..., None]) -> Callable[..., None]:
    """Each active lane issues a copy of its own, with Python integers for operands."""

    def issue(warp: Warp, *operands: Array) -> None:
        for lane, *values in zip(warp.lanes.tolist(), *(operand.T.tolist() for operand in operands)):
            action(warp, lane, *values)

    return issue


def _run(memory: Memory, address: int, size: int, write: bool) -> Array:
    """The bytes of a plain copy, in place."""
    if size % 16 or not size:
        raise Fault(f"a bulk copy's size must be a positive multiple of 16, not {size}")
    require_aligned(np.array([address]), 16, memory.name)
    offset = memory.check(np.array([address]), size, write).item()
    return memory.data[offset : offset + size]


def _box(warp: Warp, address: int, corner: list[int], write: bool) -> tuple[TensorMap, tensor_map.Box, Tile]:
    space, address = from_generic(address)
    if space not in ("param", "global") or address % 64:
        raise Fault(f"a tensor map must lie on 64 bytes of parameter or global memory, not at {space} {address:#x}")
    found = tensor_map.decode(_run(warp.spaces[space], address, TENSOR_MAP_BYTES, False).tobytes())
    box = tensor_map.Box(found, corner, warp.spaces["global"], write)
    return found, box, Tile(box.size, found.swizzle, max(128, 8 * found.swizzle))


def _deliver(
    warp: Warp,
    space: str,
    target: int,
    signal: int,
    mask: int | None,
    tile: Tile,
    read: Callable[[], Array],
    rows: Rows,
) -> None:
    """Starts a load into the shared address `target`, counted on the mbarrier at `signal`.

    With a multicast `mask`, it goes to the same two places in each block that the mask names.
    """
    (block, offset), (signalled, signal_offset) = owner(warp, space, target), owner(warp, space, signal)
    if mask is None and signalled is not block:
        raise Fault("the mbarrier must be in the block that the copy goes to")
    if mask == 0:
        raise Fault("the multicast mask names no block")
    ranks = [block.rank] if mask is None else [rank for rank in range(16) if mask >> rank & 1]
    if warp.meter:
        warp.meter.copy(warp.spaces["global"], warp.statement.number, *rows, writes=False)

    def send(receiver: Block) -> None:
        index, mbarrier = tile.chunks(receiver, offset, True), find(warp, receiver, signal_offset)
        time, epoch = None, Epoch(0, 0)
        if warp.races:
            channel = warp.clock.channels(f"a copy counted on {mbarrier}{receiver.suffix}", True, mbarrier.born)
            epoch = Epoch(channel, mbarrier.phase + 1)
            warp.check_access(WRITE, receiver.shared, receiver.shared.origin + index * 16, 16, epoch)
            warp.check_access(READ, warp.spaces["global"], *rows, epoch)
            time, mbarrier.last_copy = warp.clock.publish(None), (epoch, warp.statement)

        def land() -> None:
            receiver.shared.units[16][index] = read().view(UNITS[16])
            if time is not None:
                mbarrier.arrived = joined(reach(time, epoch), mbarrier.arrived)

        receiver.shared.spoil(index, 16)
        mbarrier.inbound.append(Inbound(warp.statement, land, tile.size, 0, mbarrier.phase if warp.races else None))

    for rank in ranks:
        send(warp.block.cluster.block(rank))


def _enqueue(
    warp: Warp, lane: int, source: int, tile: Tile, write: Callable[[Array], None], rows: Rows, reduces: bool
) -> None:
    """Starts a store or a reduction from the shared address `source`, in the lane's open group."""
    block, offset = owner(warp, "shared", source)
    read = SharedRead(warp.statement, block.shared, tile.chunks(block, offset, False))
    if warp.meter:
        warp.meter.copy(warp.spaces["global"], warp.statement.number, *rows, writes=True)
    if warp.races:
        reading, writing = _epochs(warp, lane, warp.bulk[lane].committed + 1)
        warp.check_access(READ, block.shared, block.shared.origin + read.index * 16, 16, reading)
        warp.check_access(ATOMIC if reduces else WRITE, warp.spaces["global"], *rows, writing)
    warp.bulk[lane].issue(read, write)


def _epochs(warp: Warp, lane: int, groups: int) -> list[Epoch]:
    """When a thread's first `groups` groups have read their sources, and when they have written."""
    return [Epoch(warp.channel("bulk store", key=2 * lane + writes), groups) for writes in range(2)]


def _write(target: Array, data: Array, operation: str | None, type_name: str) -> None:
    if operation:
        old, new = (np.ascontiguousarray(x).view(DTYPES[type_name]) for x in (target, data))
        data = atomics.combiner(operation, type_name)(old, new).view(np.uint8)
    target[...] = data


def _direction(spelling: Spelling) -> tuple[str | None, bool, str | None]:
    """The shared space that it loads into (None for a store), whether it multicasts, and how it reduces."""
    operation = spelling.one_of(*atomics.OPERATIONS) if ".reduce." in spelling.name else None
    target = spelling.one_of("global") if operation else spelling.one_of("global", *_SHARED)
    if target == "global":
        spelling.require("shared::cta", "bulk_group")
        return None, False, operation
    spelling.require("global", _COMPLETE_TX)
    return _SHARED[target], spelling.flag("multicast::cluster"), None


@instruction("cp.async.bulk", "cp.reduce.async.bulk")
def _plain(spelling: Spelling) -> Form:
    (space, multicast, operation), policy = _direction(spelling), cache_policy(spelling)
    type_name = spelling.one_of(*atomics.TYPES) if operation else "b8"
    if operation:
        spelling.flag("noftz")

    def load(warp: Warp, _lane: int, target: int, source: int, size: int, signal: int, *rest: int) -> None:
        assert space
        data = _run(warp.spaces["global"], source, size, False)
        mask = rest[0] if multicast else None
        tile, rows = Tile(size, swizzle=0, alignment=16), (np.array([source]), size)
        _deliver(warp, space, target, signal, mask, tile, lambda: data, rows)

    def store(warp: Warp, lane: int, target: int, source: int, size: int, *_: int) -> None:
        run = _run(warp.spaces["global"], target, size, True)
        tile, rows = Tile(size, swizzle=0, alignment=16), (np.array([target]), size)
        _enqueue(warp, lane, source, tile, lambda data: _write(run, data, operation, type_name), rows, bool(operation))

    if space:
        return Form(_per_lane(load), f"[] [] u32 [] {only_if(multicast, 'b16')} {policy}", Kind.ORDERED)
    return Form(_per_lane(store), f"[] [] u32 {policy}", Kind.ORDERED)


@instruction("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def _tensor(spelling: Spelling) -> Form:
    rank = int(spelling.one_of(*_RANKS)[0])
    spelling.flag("tile")
    (space, multicast, operation), policy = _direction(spelling), cache_policy(spelling)

    def load(warp: Warp, _lane: int, target: int, address: int, corner: list[int], signal: int, *rest: int) -> None:
        assert space
        _, box, tile = _box(warp, address, corner, False)
        _deliver(warp, space, target, signal, rest[0] if multicast else None, tile, box.read, box.rows)

    def store(warp: Warp, lane: int, address: int, corner: list[int], source: int, *_: int) -> None:
        found, box, tile = _box(warp, address, corner, True)

        def write(data: Array) -> None:
            _write(box.tensor, data.reshape(box.shape)[box.inside], operation, tensor_map.ELEMENTS[found.dtype])

        _enqueue(warp, lane, source, tile, write, box.rows, bool(operation))

    if space:
        return Form(_per_lane(load), f"[] [] s32*{rank} [] {only_if(multicast, 'b16')} {policy}", Kind.ORDERED)
    return Form(_per_lane(store), f"[] s32*{rank} [] {policy}", Kind.ORDERED)


@instruction("cp.async.bulk.prefetch")
def _prefetch(spelling: Spelling) -> Form:
    spelling.require("L2", "global")
    extent = "u32"
    if spelling.flag("tensor"):
        spelling.flag("tile")
        extent = f"s32*{spelling.one_of(*_RANKS)[0]}"
    return Form(nothing, f"[] {extent} {cache_policy(spelling)}", Kind.ORDERED)


@instruction("cp.async.bulk.commit_group")
def _commit(spelling: Spelling) -> Form:
    def commit(warp: Warp, lane: int) -> None:
        warp.bulk[lane].committed += 1

    return Form(_per_lane(commit), "", Kind.ORDERED)


@instruction("cp.async.bulk.wait_group")
def _wait(spelling: Spelling) -> Form:
    reads_only, newest = spelling.flag("read"), spelling.literal(0)

    def wait(warp: Warp, lane: int) -> None:
        if lane in warp.bulk:
            warp.bulk[lane].wait(newest, reads_only)
            # A whole block may commit and wait for one thread's store. Channels for the others would only run out.
            if warp.races and warp.bulk[lane].has_stored:
                reading, writing = _epochs(warp, lane, warp.bulk[lane].committed - newest)
                warp.clock.complete(reading)
                if not reads_only:
                    warp.clock.complete(writing)

    return Form(_per_lane(wait), "#", Kind.ORDERED)
