"""Sends each arithmetic opcode to the integer or the floating-point table, by its type."""

from turnout.sim.isa import floating, integer
from turnout.sim.isa.forms import Form, Spelling, instruction
from turnout.sim.numerics.dtypes import FLOATS, INTEGERS


@instruction(*floating.NAMES | integer.NAMES)
def _arithmetic(spelling: Spelling) -> Form:
    floats = (*FLOATS, "f32x2") if spelling.name in floating.NAMES else ()
    integers = (*INTEGERS, "s16x2", "u16x2") if spelling.name in integer.NAMES else ()
    type_name = spelling.one_of(*floats, *integers)
    return (floating.decode if type_name in floats else integer.decode)(spelling, type_name)
