"""The mbarrier instructions. A barrier's state is kept beside shared memory, which holds a mark in its place."""

from collections import Counter
from collections.abc import Generator

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.isa.access import GENERIC, from_generic, space_of
from turnout.sim.isa.forms import Form, Kind, Spelling, instruction, only_if
from turnout.sim.machine.barriers import PAUSE, MBarrier, Wait
from turnout.sim.machine.memory import RANK_SHIFT, UNITS
from turnout.sim.machine.state import Block, Warp
from turnout.sim.numerics.dtypes import Array, poison
from turnout.sim.races.shadow import WRITE

_MARK = b"\xfe\x7f" * 4  # NaNs too, for a tile that overlaps the barrier


def owner(warp: Warp, space: str, address: int) -> tuple[Block, int]:
    """The block that a shared address is in, and the offset into its memory."""
    if space == GENERIC:
        space, address = from_generic(address)
    if not space.startswith("shared"):
        raise Fault(f"the address {address:#x} is not in shared memory")
    block = warp.block if space == "shared" else warp.block.cluster.block(address >> RANK_SHIFT)
    return block, address - block.shared.origin


def find(warp: Warp, block: Block, offset: int) -> MBarrier:
    if offset not in block.mbarriers:
        raise Fault(f"no mbarrier has been initialised at shared byte {offset} of block {block.index}")
    if block.shared.data[offset : offset + 8].tobytes() != _MARK:
        raise Fault(f"{block.mbarriers[offset]} of block {block.index} has been overwritten")
    mbarrier = block.mbarriers[offset]
    if warp.races and mbarrier.born and not warp.clock.follows(mbarrier.born):
        raise Fault(f"no barrier orders it after the initialisation of {mbarrier}")
    return mbarrier


def _space(spelling: Spelling) -> str:
    spelling.option("relaxed", "acquire", "release")
    spelling.option("cta", "cluster")
    spelling.require("b64")
    return space_of(spelling)


def _retire(block: Block, offset: int) -> None:
    old = block.mbarriers.pop(offset, None)
    if old and old.inbound:
        raise Fault(f"{old} is discarded while {old.inbound[0].statement} is in flight")


@instruction("mbarrier.init")
def _init(spelling: Spelling) -> Form:
    space = _space(spelling)

    def action(warp: Warp, addresses: Array, counts: Array) -> None:
        for address, count in zip(addresses.tolist(), counts.tolist()):
            block, offset = owner(warp, space, address)
            block.shared.store(np.array([block.shared.origin + offset]), np.frombuffer(_MARK, UNITS[8]))
            _retire(block, offset)
            block.mbarriers[offset] = MBarrier(offset, count)
            if warp.races:
                warp.check_access(WRITE, block.shared, np.array([block.shared.origin + offset]), 8)
                block.mbarriers[offset].born = warp.clock.now

    return Form(action, "[] u32", Kind.ORDERED)


@instruction("mbarrier.inval")
def _inval(spelling: Spelling) -> Form:
    space = _space(spelling)

    def action(warp: Warp, addresses: Array) -> None:
        for address in set(addresses.tolist()):
            block, offset = owner(warp, space, address)
            _retire(block, find(warp, block, offset).offset)
            block.shared.data[offset : offset + 8] = poison(8)

    return Form(action, "[]", Kind.ORDERED)


@instruction("mbarrier.expect_tx", "mbarrier.complete_tx")
def _transaction(spelling: Spelling) -> Form:
    space, sign = _space(spelling), 1 if spelling.name == "mbarrier.expect_tx" else -1

    def action(warp: Warp, addresses: Array, sizes: Array) -> None:
        for address, size in zip(addresses.tolist(), sizes.tolist()):
            find(warp, *owner(warp, space, address)).expect(sign * size)

    return Form(action, "[] u32", Kind.ORDERED)


@instruction("mbarrier.arrive")
def _arrive(spelling: Spelling) -> Form:
    """The state that it returns is the number of the phase."""
    relaxed, wide = spelling.flag("relaxed"), spelling.flag("cluster")
    expects, space = spelling.flag("expect_tx"), _space(spelling)

    def action(warp: Warp, addresses: Array, amounts: Array | None = None) -> Generator[Wait, None, list[int]]:
        arrivals = list(zip(addresses.tolist(), [1] * len(addresses) if amounts is None else amounts.tolist()))
        phases, ended = {}, False
        for (address, amount), lanes in Counter(arrivals).items():
            block, offset = owner(warp, space, address)
            mbarrier = find(warp, block, offset)
            phases[address] = mbarrier.phase
            if warp.races:
                warp.visit(block, warp.clock.now)
                # Writes reach another block only if both the arrival and the wait have the cluster's scope.
                releases_here = not relaxed and block is warp.block
                releases_afar = not relaxed and block is not warp.block and wide
                mbarrier.arrived = warp.clock.publish(mbarrier.arrived, writes=releases_here, afar=releases_afar)
            if expects:
                mbarrier.expect(amount * lanes)
            mbarrier.arrive(lanes if expects else amount * lanes)
            ended |= mbarrier.phase != phases[address]
        if ended:
            yield PAUSE
        return [phases[address] for address, _ in arrivals]

    return Form(action, "=b64 [] u32" if expects or len(spelling.shapes) > 2 else "=b64 []", Kind.BLOCKING)


@instruction("mbarrier.try_wait", "mbarrier.test_wait")
def _wait(spelling: Spelling) -> Form:
    """Both block, and fail only when nothing else can happen."""
    relaxed, wide = spelling.flag("relaxed"), spelling.flag("cluster")
    by_parity, space = spelling.flag("parity"), _space(spelling)

    def passes(mbarrier: MBarrier, token: int) -> bool:
        return (mbarrier.phase ^ token) & 1 == 1 if by_parity else mbarrier.phase > token

    def action(warp: Warp, addresses: Array, tokens: Array, *_: Array) -> Generator[Wait, None, bool | list[bool]]:
        keys = list(zip(addresses.tolist(), tokens.tolist()))
        waits = {key: find(warp, *owner(warp, space, key[0])) for key in dict.fromkeys(keys)}
        pending = [(mbarrier, token) for (_, token), mbarrier in waits.items() if not passes(mbarrier, token)]
        if pending:
            yield Wait(
                lambda: any(passes(*wait) for wait in pending) if len(pending) > 1 else passes(*pending[0]),
                lambda: " and ".join(mbarrier.describe() for mbarrier, _ in pending),
                tuple(mbarrier for mbarrier, _ in pending),
                expires=True,
            )
        passed = {key: passes(mbarrier, key[1]) for key, mbarrier in waits.items()}
        for key, mbarrier in waits.items():
            mbarrier.observed |= passed[key]
            if warp.races and passed[key] and not relaxed:
                warp.clock.acquire(mbarrier.released, wide)
        return passed[keys[0]] if len(passed) == 1 else [passed[key] for key in keys]

    time_limit = only_if(len(spelling.shapes) > 3, "u32")
    return Form(action, f"=pred [] {'u32' if by_parity else 'b64'} {time_limit}", Kind.BLOCKING)
