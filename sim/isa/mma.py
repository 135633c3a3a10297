"""A warp's matrix instructions: `mma`, `ldmatrix` and `stmatrix`."""

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.isa.access import load, space_of, store
from turnout.sim.isa.forms import Form, Kind, Spelling, instruction
from turnout.sim.machine.lanes import ALL, WARP
from turnout.sim.machine.memory import UNITS
from turnout.sim.machine.state import Warp
from turnout.sim.numerics import fragments
from turnout.sim.numerics.dtypes import DTYPES, FP8, Array
from turnout.sim.numerics.fp8_sums import MMA_ADDERS

INT8 = ("s8", "u8")


def require_whole(warp: Warp) -> None:
    if warp.active != ALL:
        raise Fault(f"it needs all {WARP} lanes, and some have exited")


@instruction("mma")
def _mma(spelling: Spelling) -> Form:
    spelling.require("sync", "aligned", "row", "col")
    shape = spelling.one_of("m16n8k8", "m16n8k16", "m16n8k32")
    if shape == "m16n8k32" and spelling.flag("s32"):
        return _mma_of_integers(spelling)
    if shape == "m16n8k8" and spelling.flag("tf32"):
        return _mma_of_tf32(spelling)
    if shape == "m16n8k32":
        return _mma_of_fp8(spelling)
    return _mma_of_halves(spelling, depth=2 if shape == "m16n8k16" else 1)


def _mma_of_integers(spelling: Spelling) -> Form:
    spelling.require("s32")
    a_type, b_type = DTYPES[spelling.one_of(*INT8)], DTYPES[spelling.one_of(*INT8)]
    saturates = spelling.flag("satfinite")

    def action(a: Array, b: Array, c: Array) -> Array:
        left, right = fragments.operand(a, 2, a_type), fragments.operand(b, 1, b_type)
        total = fragments.integer_sum(left, right, fragments.accumulator_matrix(c), saturates)
        return fragments.accumulator_registers(total)

    return Form(action, "=s32*4 b32*4 b32*2 s32*4", Kind.WARPWISE, aligned=True)


def _mma_of_tf32(spelling: Spelling) -> Form:
    spelling.require("f32", "tf32", "f32")

    def action(a: Array, b: Array, c: Array) -> Array:
        left, right = fragments.operand(a, 2, DTYPES["f32"]), fragments.operand(b, 1, DTYPES["f32"])
        total: Array = fragments.accumulator_registers(fragments.product(left, right)) + c
        return total

    return Form(action, "=f32*4 b32*4 b32*2 f32*4", Kind.WARPWISE, aligned=True)


def _mma_of_fp8(spelling: Spelling) -> Form:
    spelling.flag("kind::f8f6f4")  # For 8-bit operands it is another spelling of the same instruction.
    spelling.require("f32", "f32")
    a_type, b_type = DTYPES[spelling.one_of(*FP8)], DTYPES[spelling.one_of(*FP8)]
    adder = MMA_ADDERS.get(spelling.capability)

    def action(a: Array, b: Array, c: Array) -> Array:
        left, right = fragments.operand(a, 2, a_type), fragments.operand(b, 1, b_type)
        accumulator = fragments.accumulator_matrix(c)
        if adder:
            total = adder.multiply_add(left, a_type, right, b_type, accumulator)
        else:
            total = fragments.product(left, right) + accumulator
        return fragments.accumulator_registers(total)

    return Form(action, "=f32*4 b32*4 b32*2 f32*4", Kind.WARPWISE, aligned=True)


def _mma_of_halves(spelling: Spelling, depth: int) -> Form:
    """`depth` is the number of registers that B takes."""
    result, source = spelling.one_of("f32", "f16"), spelling.one_of("f16", "bf16")
    spelling.require(source, result)
    dtype = DTYPES[source]

    def action(a: Array, b: Array, c: Array) -> Array:
        product = fragments.product(fragments.operand(a, 2, dtype), fragments.operand(b, 1, dtype))
        if result == "f32":
            total: Array = fragments.accumulator_registers(product) + c
            return total
        # Packed in pairs, the accumulator lies as a 16 x 8 operand does.
        total = product + fragments.operand(c, 2, dtype)
        return np.reshape(total.astype(dtype).view(np.uint32), c.shape)

    accumulator = "f32*4" if result == "f32" else "b32*2"
    return Form(action, f"={accumulator} b32*{2 * depth} b32*{depth} {accumulator}", Kind.WARPWISE, aligned=True)


def _transposed(tiles: Array) -> Array:
    """Each register's 8 x 8 tile of 16-bit values."""
    return np.ascontiguousarray(tiles.view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2)).view(np.uint32)


@instruction("ldmatrix", "stmatrix")
def _move_matrices(spelling: Spelling) -> Form:
    """Lanes 8i to 8i + 7 give the addresses of the rows of register i's tile."""
    spelling.require("sync", "aligned", "m8n8", "b16")
    count, transpose, space = int(spelling.one_of("x1", "x2", "x4")[1]), spelling.flag("trans"), space_of(spelling)

    def read(warp: Warp, address: Array) -> Array:
        require_whole(warp)
        rows = load(warp, space, address[:, : 8 * count], 16)
        return (_transposed(rows) if transpose else rows.view(np.uint32)).reshape(-1, count, WARP)

    def write(warp: Warp, address: Array, registers: Array) -> None:
        require_whole(warp)
        rows = (_transposed(registers) if transpose else registers).view(UNITS[16])
        store(warp, space, address[:, : 8 * count], rows.reshape(-1, 8 * count))

    if spelling.name == "ldmatrix":
        return Form(read, f"=b32*{count} []", Kind.LOAD, aligned=True)
    return Form(write, f"[] b32*{count}", Kind.STORE, aligned=True)
