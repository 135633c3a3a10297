"""Which 16-bit values of a tile share a register."""

from turnout.dsl.ir.expressions import Expr
from turnout.lowering.ir.values import layouts_of


def axis_of_pairs(tile: Expr) -> int | None:
    """The last axis along which a thread's values come as pairs of neighbours, if there is one."""
    return max((axis for axis, along in enumerate(layouts_of(tile)) if along.run % 2 == 0), default=None)
