"""`atom` and `red`. Lanes that name one address take turns, lowest first."""

import numpy as np

from turnout.sim.isa.access import cache_policy, measure, route, space_of
from turnout.sim.isa.floating import maximum, minimum, paired
from turnout.sim.isa.forms import Action, Form, Kind, Spelling, instruction, repeated
from turnout.sim.isa.ordering import after_strong_access, semantics
from turnout.sim.machine.memory import UNITS
from turnout.sim.machine.state import Warp
from turnout.sim.numerics.dtypes import DTYPES, FLOATS, Array
from turnout.sim.numerics.rounding import flush

TYPES = ("b16", "b32", "b64", "u32", "u64", "s32", "s64", *FLOATS)
# name → the new value, from the old one and the operands
OPERATIONS: dict[str, Action] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


def combiner(operation: str, type_name: str) -> Action:
    if type_name in FLOATS and operation in ("min", "max"):
        return paired(minimum if operation == "min" else maximum, type_name)
    return paired(OPERATIONS[operation], type_name)


def _flushing_add(a: Array, b: Array) -> Array:
    return flush(flush(a) + flush(b))


@instruction("atom", "red")
def _atomic(spelling: Spelling) -> Form:
    how = semantics(spelling, spelling.option("relaxed", "acquire", "release", "acq_rel") or "relaxed")
    spelling.flag("noftz")
    space, operation, name = space_of(spelling), spelling.one_of(*OPERATIONS), spelling.one_of(*TYPES)
    count = int((spelling.option("v2", "v4") or "v1")[1])
    dtype, combine = DTYPES[name], combiner(operation, name)
    arity = 2 if operation == "cas" else 1
    size, flushes = count * dtype.itemsize, (operation, name) == ("add", "f32")

    def action(warp: Warp, address: Array, *operands: Array) -> Array:
        if warp.meter:
            measure(warp, space, address, size, writes=True)
        found = np.empty((len(address), count), dtype)
        for memory, part, within in route(warp, space, address):
            lanes, index = np.arange(len(address))[part], memory.locate(within, size, True)
            before = memory.units[size].take(index)
            while len(lanes):
                now = np.unique(index, return_index=True)[1]
                old = found[lanes[now]] = memory.units[size][index[now], None].view(dtype)
                add = _flushing_add if flushes and memory.name == "global" else combine
                new = add(old, *(np.ascontiguousarray(operand.T[lanes[now]]) for operand in operands[:arity]))
                memory.units[size][index[now]] = new.view(UNITS[size])[:, 0]
                lanes, index = np.delete(lanes, now), np.delete(index, now)
            after_strong_access(warp, how, memory, within, before)
        return found.T

    value = f"{name}*{count}"
    inputs = f"[] {repeated(value, arity)} {cache_policy(spelling)}"
    return Form(action, f"={value} {inputs}" if spelling.name == "atom" else inputs, Kind.ORDERED)
