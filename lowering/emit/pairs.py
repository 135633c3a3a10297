"""Arithmetic on pairs of 16-bit floats, each pair in one register."""

from turnout.dsl.ir.expressions import Apply, Expr
from turnout.dsl.ir.statements import Assign
from turnout.dsl.operations import IN_PAIRS
from turnout.lowering.emit.tiles import TileEmitter
from turnout.lowering.ir.values import counts_of
from turnout.lowering.layouts.pairs import axis_of_pairs


def emit_pairs(tiles: TileEmitter, stmt: Assign) -> None:
    target, axis = stmt.target, axis_of_pairs(stmt.target)
    assert axis is not None

    def along(index: list[str], at: str) -> list[str]:
        return [*index[:axis], at, *index[axis + 1 :]]

    def word(expr: Expr, index: list[str]) -> str:
        if isinstance(expr, Apply) and expr.op in IN_PAIRS:
            operands = ", ".join(word(arg, index) for arg in expr.args)
            return f'on_pairs("{expr.op.removesuffix("_halves")}", "{target.dtype.ptx}", {operands})'
        low, high = (
            tiles.code.typed(expr, along(index, at)) for at in (f"2 * {index[axis]}", f"2 * {index[axis]} + 1")
        )
        return f"pair_of({low}, {high})"

    pairs = tiles.out.names(stmt, "pairs")
    counts = [count // 2 if n == axis else count for n, count in enumerate(counts_of(target))]
    tiles.out.line(
        f"{pairs} = tabulate({counts}, {tiles.function(len(counts), lambda index: word(stmt.value, index))})"
    )

    def element(index: list[str]) -> str:
        pair = ", ".join(along(index, f"{index[axis]} // 2"))
        return f"half_of({pairs}[{pair}], {index[axis]} % 2, {target.dtype.cute})"

    tiles.elementwise(target, element)
