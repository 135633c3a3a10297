"""In a checked launch, holds a warp to `wgmma`'s rules for registers.

Until its wait, an accumulator may only be moved, or chained on by a `wgmma` of the same shape. A register that anything
else has written needs a `wgmma.fence` before a `wgmma` uses it, and so does an accumulator that starts afresh, since
the assembler may give it any registers.
"""

from collections.abc import Callable

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.isa.forms import Role
from turnout.sim.loading.steps import SLOTS, Operand, Step
from turnout.sim.machine.state import Warp
from turnout.sim.numerics.dtypes import Array


def guard(steps: list[Step], carriers: Array) -> Callable[[Warp], None]:
    """What runs before a batch."""
    first = steps[0]
    if first.role is Role.MULTIPLY:
        return lambda warp: _multiply(warp, first)
    if first.role in (Role.FENCE, Role.COMMIT):
        return lambda warp: _fence(warp, first.role is Role.FENCE)
    reads = _words([operand for step in steps for operand in step.reads])
    writes = _words([operand for step in steps for operand in step.writes])
    if first.role is Role.MOVE and len(reads) == len(writes) == len(steps):
        return lambda warp: warp.unfenced.put(writes, warp.unfenced[reads])
    exposed = np.intersect1d(reads, carriers)

    def before(warp: Warp) -> None:
        if exposed.size and warp.multiplies.by_tag and _owner(warp, exposed):
            for step in steps:
                if owner := _owner(warp, _words(step.reads)):
                    warp.statement = step.statement
                    raise Fault(f"it reads an accumulator that {owner} still owns: no wait has completed that")
        warp.unfenced[writes] = True

    return before


def _words(operands: list[Operand]) -> Array:
    return np.array([slot for operand in operands if operand.file == 4 for slot in operand.slots], np.intp)


def _owner(warp: Warp, slots: Array) -> str | None:
    """The `wgmma` in flight, if any, whose accumulator is in one of these registers."""
    owner = warp.multiplies.owner(warp.words, slots)
    return str(owner.statement) if owner else None


def _fence(warp: Warp, is_fence: bool) -> None:
    warp.multiplies.fenced = is_fence
    if is_fence:
        warp.unfenced[:] = warp.block.resources.layout.constant_words


def _multiply(warp: Warp, step: Step) -> None:
    warp.statement = step.statement
    held, a, _, flag = step.reads
    accumulator = _words([held])
    operand = _words([a] if a.view == SLOTS else [])  # A has no registers if it is in shared memory.
    accumulates = warp.views[flag.view][flag.slots[0], 0]
    if owner := _owner(warp, operand):
        raise Fault(f"its A registers are an accumulator that {owner} still owns")
    starts_a_chain = accumulates and not warp.multiplies.chained(warp.words[accumulator])
    if starts_a_chain and (owner := _owner(warp, accumulator)):
        raise Fault(f"its accumulator overlaps that of {owner}, which is in flight and has another shape")
    accumulator_is_unfenced = warp.unfenced[accumulator].any() if accumulates else not warp.multiplies.fenced
    if accumulator_is_unfenced or warp.unfenced[operand].any():
        raise Fault("no `wgmma.fence` lies between it and the last other access to its registers")
    warp.unfenced[accumulator] = False
