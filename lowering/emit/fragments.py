"""How a register tile is stored, if matrix instructions read or write it. `device/fragments.py` has the orders."""

from turnout.dsl.ir.expressions import Value
from turnout.lowering.emit.expressions import held_as
from turnout.lowering.ir.values import Fragment, layouts_of
from turnout.lowering.layouts.matrices import is_turned
from turnout.lowering.targets.limits import WORD_BYTES


def fragment_code(tile: Value, paired: bool) -> str:
    """The code that makes its registers. `paired` is for the accumulator of instructions that come in pairs."""
    turned = is_turned(tile)
    rows, columns = layouts_of(tile)[::-1] if turned else layouts_of(tile)
    arguments = f"{rows.count}, {columns.count}, {held_as(tile.dtype)}"
    if paired:
        return f"paired_tile({arguments})"
    if isinstance(tile, Fragment) and tile.side == "B":
        return f"right_fragment_tile({arguments})"
    if tile.dtype.bytes == WORD_BYTES and columns.run == 1:
        arguments += ", run=1"
    return f"turned(fragment_tile({arguments}))" if turned else f"fragment_tile({arguments})"
