"""Loads, stores and the conversion of addresses."""

from collections.abc import Iterator
from types import EllipsisType

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.isa.forms import Form, Kind, Spelling, instruction, nothing
from turnout.sim.isa.ordering import SCOPES, Semantics, after_strong_access, semantics
from turnout.sim.machine.memory import LANE_SHIFT, RANK_SHIFT, UNITS, WINDOW_SHIFT, WINDOWS, Memory
from turnout.sim.machine.state import Warp
from turnout.sim.numerics.dtypes import BITS, DTYPES, INTEGERS, Array
from turnout.sim.races.shadow import READ, WRITE

GENERIC = "generic"
_SPACES = {**{name: name for name in WINDOWS}, "shared::cta": "shared", "param::entry": "param"}
_WINDOW_SPACES = {WINDOWS[space]: space for space in ("global", "shared::cluster", "local", "param")}
_TYPES = ("b8", "u8", "s8", *BITS, *INTEGERS, "f32", "f64")
_EVICTION = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
PREFETCH_SIZES = ("L2::64B", "L2::128B", "L2::256B")


def space_of(spelling: Spelling) -> str:
    return _SPACES.get(spelling.option(*_SPACES) or "", GENERIC)


def cache_policy(spelling: Spelling) -> str:
    """The signature of the operand that `.L2::cache_hint` adds."""
    return "b64" if spelling.flag("L2::cache_hint") else ""


def from_generic(address: int) -> tuple[str, int]:
    """The space that a generic address is in, and its address there."""
    space = _WINDOW_SPACES.get(address >> WINDOW_SHIFT, "global")
    return space, address - (WINDOWS[space] << WINDOW_SHIFT)


def route(warp: Warp, space: str, address: Array) -> Iterator[tuple[Memory, Array | EllipsisType, Array]]:
    """The memories that accesses go to: each with a mask of its accesses, and their addresses in it."""
    if space in warp.spaces:
        yield warp.spaces[space], ..., address
    elif space == "local":
        yield warp.local, ..., address & (1 << LANE_SHIFT) - 1 | warp.lanes << LANE_SHIFT
    elif space == "shared::cluster":
        ranks = address >> RANK_SHIFT
        for rank in np.unique(ranks).tolist():
            yield warp.block.cluster.block(rank).shared, ranks == rank, address[ranks == rank]
    else:
        windows = address >> WINDOW_SHIFT
        for window in np.unique(windows).tolist():
            mine = windows == window
            space, first = from_generic(int(address[mine][0]))
            # The other accesses borrow a good address, so that the array keeps its lanes.
            within = np.where(mine, address - (int(address[mine][0]) - first), first)
            for memory, part, _ in route(warp, space, within):
                chosen = mine if part is ... else mine & part
                lanes = warp.lanes << LANE_SHIFT if space == "local" else 0
                yield memory, chosen, (within | lanes)[chosen]


def measure(warp: Warp, space: str, address: Array, size: int, writes: bool) -> None:
    """Tells the meter of a batch of accesses, before they are made."""
    assert warp.meter
    address = np.atleast_2d(address)
    if space == GENERIC:
        space, _ = from_generic(address.item(0))
    if space == "global":
        warp.meter.access_global(warp.spaces[space], warp.batch, address, size, writes)
    elif space.startswith("shared"):
        warp.meter.access_shared(warp.batch, warp.active, address, size)


def load(warp: Warp, space: str, address: Array, size: int) -> Array:
    if warp.meter:
        measure(warp, space, address, size, writes=False)
    if space in warp.spaces:
        values = warp.spaces[space].load(address, size)
    else:
        values = np.empty(address.shape, UNITS[size])
        for memory, part, within in route(warp, space, address):
            values[part] = memory.load(within, size)
    if warp.races and space != "param":
        _check_races(warp, READ, space, address, size)
    return values


def store(warp: Warp, space: str, address: Array, values: Array) -> None:
    if warp.meter:
        measure(warp, space, address, values.itemsize, writes=True)
    for memory, part, within in route(warp, space, address):
        memory.store(within, values[part])
    if warp.races:
        _check_races(warp, WRITE, space, address, values.itemsize)


def _check_races(warp: Warp, kind: str, space: str, address: Array, size: int) -> None:
    for memory, part, within in route(warp, space, address):
        warp.check_access(kind, memory, within, size, statements=np.broadcast_to(warp.batch, address.shape)[part])


@instruction("ld", "ldu", "st")
def _access(spelling: Spelling) -> Form:
    space, name = space_of(spelling), spelling.one_of(*_TYPES)
    count = int((spelling.option("v2", "v4") or "v1")[1])
    size, policy = count * DTYPES[name].itemsize, cache_policy(spelling)
    if size not in UNITS:
        raise Fault("an access has at most 16 bytes")
    order = spelling.option("volatile", "relaxed", "acquire", "release")
    strong = semantics(spelling, order) if order and space in ("global", GENERIC) else None
    # Caching changes no value where one warp runs at a time.
    for hints in (
        ("weak",),
        SCOPES,
        ("nc",),
        ("ca", "cg", "cs", "lu", "cv", "wb", "wt"),
        [f"L1::{priority}" for priority in _EVICTION],
        PREFETCH_SIZES,
    ):
        spelling.option(*hints)
    if strong:
        return _strong(spelling.name == "st", strong, space, name, count, policy)

    def read(warp: Warp, address: Array, *_: Array) -> Array:
        return load(warp, space, address, size)[..., None].view(DTYPES[name]).swapaxes(1, 2)

    def write(warp: Warp, address: Array, values: Array, *_: Array) -> None:
        store(warp, space, address, np.ascontiguousarray(values.swapaxes(1, 2)).view(UNITS[size])[..., 0])

    if spelling.name == "st":
        return Form(write, f"[] {name}*{count} {policy}", Kind.STORE)
    return Form(read, f"={name}*{count} [] {policy}", Kind.LOAD)


def _strong(is_store: bool, how: Semantics, space: str, name: str, count: int, policy: str) -> Form:
    """An access that may order others, so no batch takes them past it."""
    size = count * DTYPES[name].itemsize

    def read(warp: Warp, address: Array, *_: Array) -> Array:
        if warp.meter:
            measure(warp, space, address, size, writes=False)
        values = np.empty(address.shape, UNITS[size])
        for memory, part, within in route(warp, space, address):
            values[part] = memory.load(within, size)
            after_strong_access(warp, how, memory, within, values[part])
        return values[:, None].view(DTYPES[name]).T

    def write(warp: Warp, address: Array, values: Array, *_: Array) -> None:
        if warp.meter:
            measure(warp, space, address, size, writes=True)
        units = np.ascontiguousarray(values.T).view(UNITS[size])[:, 0]
        for memory, part, within in route(warp, space, address):
            found = memory.units[size].take(memory.locate(within, size, True))
            memory.store(within, units[part])
            after_strong_access(warp, how, memory, within, found)

    if is_store:
        return Form(write, f"[] {name}*{count} {policy}", Kind.ORDERED)
    return Form(read, f"={name}*{count} [] {policy}", Kind.ORDERED)


@instruction("cvta")
def _cvta(spelling: Spelling) -> Form:
    outwards = not spelling.flag("to")
    base = WINDOWS[_SPACES[spelling.one_of(*_SPACES)]] << WINDOW_SHIFT
    spelling.require("u64")
    return Form(lambda address: address + base if outwards else address - base, "=u64 u64")


@instruction("mapa")
def _mapa(spelling: Spelling) -> Form:
    """A rank outside the cluster is a fault only when the address is used."""
    spelling.flag("shared::cluster")
    name = spelling.one_of("u32", "u64")
    field = DTYPES[name].type(0xFF << RANK_SHIFT)
    return Form(lambda address, rank: address & ~field | np.minimum(rank, 0xFF) << RANK_SHIFT, f"={name} {name} u32")


@instruction("prefetch")
def _prefetch(spelling: Spelling) -> Form:
    space_of(spelling)
    spelling.one_of("L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap")
    return Form(nothing, "[]", Kind.ORDERED)
