"""The `wgmma` instructions. `turnout.sim.machine.warpgroup` holds the operations in flight."""

import math
from collections.abc import Generator

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.isa.forms import Form, Kind, Role, Spelling, instruction, nothing, repeated
from turnout.sim.isa.mma import INT8, require_whole
from turnout.sim.isa.sync import uniform
from turnout.sim.machine.barriers import Wait
from turnout.sim.machine.lanes import runs
from turnout.sim.machine.state import Warp
from turnout.sim.machine.warpgroup import ROWS, WARPS, Issued, Multiply, Tile, redeem
from turnout.sim.numerics import fragments
from turnout.sim.numerics.dtypes import DTYPES, FP8, Array
from turnout.sim.races.clocks import Epoch
from turnout.sim.races.shadow import READ

_SHAPES = {f"m64n{n}k{k}": (n, k) for k in (8, 16, 32) for n in range(8, 257, 8)}
_FLOATS = {8: ("tf32",), 16: ("f16", "bf16"), 32: FP8}  # by k
_TYPES = DTYPES | {"tf32": DTYPES["f32"]}


@instruction("wgmma.mma_async")
def _multiply(spelling: Spelling) -> Form:
    spelling.require("sync", "aligned")
    n, k = _SHAPES[spelling.one_of(*_SHAPES)]
    is_integer = spelling.one_of("f32", "s32") == "s32"
    if is_integer and (k != 32 or (n > 24 and n % 16)):
        raise Fault(f"an integer `wgmma` has a k of 32, and an n of 8, 24 or a multiple of 16, not m64n{n}k{k}")
    types = INT8 if is_integer else _FLOATS[k]
    a_type, b_type = _TYPES[spelling.one_of(*types)], _TYPES[spelling.one_of(*types)]
    in_registers = spelling.length(1) > 0
    signs = [] if is_integer else [spelling.literal(4), spelling.literal(5)]
    sign = math.prod(signs)
    # The last operands say which of A and B is transposed. Only a tile of 16 bits in shared memory has such a flag.
    tiles_in_shared = 1 if in_registers else 2
    flags = [bool(spelling.literal(6 + i)) for i in range(tiles_in_shared)] if k == 16 else []
    a_mn_major, b_mn_major = (False, False, *flags)[-2:]

    def action(warp: Warp, held: Array, a: Array, b: Array, accumulate: Array) -> Array:
        require_whole(warp)
        left = None if in_registers else Tile(uniform(a, "A's descriptor"), ROWS, a_type, a_mn_major)
        multiply = _join(warp, left, Tile(uniform(b, "B's descriptor"), n, b_type, b_mn_major), sign)
        queue, part, borrowed = warp.multiplies, warp.index % WARPS, None
        if in_registers:
            words = warp.words[a]
            multiply.left[part], borrowed = fragments.operand(words, 2, a_type), (a, words.tobytes())
            multiply.left_type = a_type
        if uniform(accumulate, "whether to accumulate"):
            multiply.addends[part] = queue.chained(held) or held.view(multiply.dtype).copy()
        else:
            multiply.addends[part] = None
        queue.open.append(Issued(multiply, borrowed))
        queue.by_tag[multiply.tag] = multiply
        return multiply.tickets()

    a_operand = "&b32*4" if in_registers else "b64"
    signature = f"+b32*{n // 2} {a_operand} b64 pred {repeated('#', len(signs) + len(flags))}"
    return Form(action, signature, Kind.ORDERED, aligned=True, role=Role.MULTIPLY)


def _epoch(warp: Warp, multiply: Multiply) -> Epoch:
    name = f"a `wgmma` of warpgroup {warp.index // WARPS}{warp.block.suffix}"
    return Epoch(warp.clock.channels(name, is_async=True), multiply.number + 1)


def _join(warp: Warp, a: Tile | None, b: Tile, sign: int) -> Multiply:
    """The warp's next operation, which the first warp of the four to issue it creates."""
    started, number = warp.group.multiplies, warp.multiplies.count
    warp.multiplies.count += 1
    if number not in started:
        started[number] = Multiply(warp.statement, number, a, b, sign, warp.block.shared)
    multiply = started[number]
    if multiply.statement is not warp.statement:
        raise Fault(f"another warp of the warpgroup issued {multiply.statement} instead")
    if (multiply.a, multiply.b) != (a, b):
        raise Fault("the warps of the warpgroup disagree on a matrix descriptor")
    if warp.races:  # Any of the four may start it.
        shared, chunks = warp.block.shared, np.concatenate([index.ravel() for index in multiply.chunks])
        first = not multiply.addends
        warp.check_access(READ, shared, shared.origin + chunks * 16, 16, _epoch(warp, multiply), record=first)
    if len(multiply.addends) == WARPS - 1:
        del started[number]
    return multiply


@instruction("wgmma.fence")
def _fence(spelling: Spelling) -> Form:
    spelling.require("sync", "aligned")
    return Form(nothing, "", Kind.ORDERED, aligned=True, role=Role.FENCE)


@instruction("wgmma.commit_group")
def _commit(spelling: Spelling) -> Form:
    spelling.require("sync", "aligned")

    def action(warp: Warp) -> None:
        warp.multiplies.groups.append(warp.multiplies.open)
        warp.multiplies.open = []

    return Form(action, "", Kind.ORDERED, aligned=True, role=Role.COMMIT)


@instruction("wgmma.wait_group")
def _wait(spelling: Spelling) -> Form:
    spelling.require("sync", "aligned")
    newest = spelling.literal(0)

    def action(warp: Warp) -> Generator[Wait, None, None]:
        queue = warp.multiplies
        due = [issued for _ in range(len(queue.groups) - newest) for issued in queue.groups.popleft()]
        if not due:
            return
        last = due[-1].multiply
        if len(last.addends) < WARPS:
            yield Wait(lambda: len(last.addends) == WARPS, lambda: _stragglers(warp, last))
        words = warp.words
        for multiply, borrowed in due:
            if borrowed and words[borrowed[0]].tobytes() != borrowed[1]:
                raise Fault(f"the A registers of {multiply.statement} were written while it was in flight")
            multiply.result()
            del queue.by_tag[multiply.tag]
        if warp.races:
            warp.clock.complete(_epoch(warp, last))
        redeem(words, warp.block.resources.carriers, [multiply for multiply, _ in due], warp.index % WARPS)

    return Form(action, "#", Kind.BLOCKING, aligned=True)


def _stragglers(warp: Warp, multiply: Multiply) -> str:
    absent = [warp.index // WARPS * WARPS + part for part in range(WARPS) if part not in multiply.addends]
    return f"warps {runs(absent)} to issue {multiply.statement}"
