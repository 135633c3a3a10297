"""Instructions that exchange values among the lanes of a warp."""

from functools import lru_cache

import numpy as np

from turnout.sim.isa.forms import Action, Form, Kind, Spelling, instruction, nothing, only_if
from turnout.sim.machine.lanes import LANE, WARP
from turnout.sim.machine.state import Warp
from turnout.sim.numerics.dtypes import Array

_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
# mode → the result, from the lanes that voted true and the lanes that voted
_VOTES: dict[str, Action] = {
    "ballot": lambda yes, members: yes,
    "any": lambda yes, members: yes != 0,
    "all": lambda yes, members: yes == members,
    "uni": lambda yes, members: (yes == 0) | (yes == members),
}


@lru_cache(256)
def _sources(mode: str, packed_offsets: bytes, packed_bounds: bytes) -> tuple[Array, Array]:
    """For a batch of shuffles: the flat index that each lane reads, and whether its source was in range."""
    offset, bounds = (np.frombuffer(packed, np.int32).reshape(-1, WARP) for packed in (packed_offsets, packed_bounds))
    offset, segment = offset & 31, bounds >> 8 & 31
    first = LANE & segment
    last = first | bounds & 31 & ~segment
    source = {"up": LANE - offset, "down": LANE + offset, "bfly": LANE ^ offset, "idx": first | offset & ~segment}[mode]
    valid = source >= last if mode == "up" else source <= last
    return np.where(valid, source, LANE) + WARP * np.arange(len(offset))[:, None], valid


@instruction("shfl")
def _shfl(spelling: Spelling) -> Form:
    spelling.require("sync", "b32")
    mode, two = spelling.one_of("up", "down", "bfly", "idx"), "|" in spelling.shapes

    def action(x: Array, offset: Array, bounds: Array, _members: Array) -> Array | tuple[Array, Array]:
        index, valid = _sources(mode, offset.tobytes(), bounds.tobytes())
        return (x.take(index), valid) if two else x.take(index)

    return Form(action, f"=b32 {only_if(two, '=pred')} b32 b32 b32 @", Kind.WARPWISE)


@instruction("vote")
def _vote(spelling: Spelling) -> Form:
    mode = spelling.one_of(*_VOTES)
    result = "b32" if mode == "ballot" else "pred"
    spelling.require("sync", result)

    def action(warp: Warp, votes: Array, members: Array) -> Array:
        outcome: Array = _VOTES[mode](members & int(np.dot(votes, 1 << warp.lanes)), members & warp.active)
        return outcome

    return Form(action, f"={result} pred @", Kind.ORDERED)


def _peers(warp: Warp, members: Array) -> Array:
    """Whether the active lane of each row names that of each column."""
    named: Array = members[:, None] >> warp.lanes & 1 == 1
    return named


@instruction("elect")
def _elect(spelling: Spelling) -> Form:
    spelling.require("sync")

    def action(warp: Warp, members: Array) -> tuple[Array, Array]:
        leader = warp.lanes[_peers(warp, members).argmax(1)]
        return leader, leader == warp.lanes

    return Form(action, "=b32 =pred @", Kind.ORDERED)


@instruction("redux")
def _redux(spelling: Spelling) -> Form:
    spelling.require("sync")
    reduction, name = _REDUCTIONS[spelling.one_of(*_REDUCTIONS)], spelling.one_of("b32", "u32", "s32")

    def action(warp: Warp, x: Array, members: Array) -> Array:
        return np.array([reduction.reduce(x[row], dtype=x.dtype) for row in _peers(warp, members)])

    return Form(action, f"={name} {name} @", Kind.ORDERED)


@instruction("activemask")
def _activemask(spelling: Spelling) -> Form:
    spelling.require("b32")
    return Form(lambda warp: warp.active, "=b32", Kind.ORDERED)


@instruction("bar.warp.sync")
def _warp_sync(spelling: Spelling) -> Form:
    return Form(nothing, "@", Kind.ORDERED)
