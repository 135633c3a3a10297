"""The instruction set. Each module registers the decoders of one family with `forms.instruction`."""

from functools import lru_cache

from turnout.sim.faults import Fault
from turnout.sim.isa import (
    access,
    arithmetic,
    atomics,
    bits,
    bulk,
    collectives,
    compare,
    convert,
    cp_async,
    mbarrier,
    mma,
    printing,
    sync,
    wgmma,
)
from turnout.sim.isa.forms import DECODERS, Form, Shape, Spelling

FAMILIES = (
    access,
    arithmetic,
    atomics,
    bits,
    bulk,
    collectives,
    compare,
    convert,
    cp_async,
    mbarrier,
    mma,
    printing,
    sync,
    wgmma,
)


@lru_cache(8192)
def decode(opcode: str, shapes: tuple[Shape, ...], capability: int) -> tuple[Form, tuple[int, ...]]:
    """An instruction's form, and the literal operands that went into it."""
    words = opcode.split(".")
    for count in range(len(words), 0, -1):
        name = ".".join(words[:count])
        if name in DECODERS:
            spelling = Spelling(name, words[count:], shapes, capability)
            form = DECODERS[name](spelling)
            spelling.finish()
            return form, tuple(spelling.literals)
    raise Fault(f"the simulator lacks the instruction `{words[0]}`")
