"""Random tiles: one call of the generator for each run of counters that a thread holds."""

from turnout.lowering.emit.tiles import TileEmitter
from turnout.lowering.ir.tiles import Draw
from turnout.lowering.ir.values import counts_of


def emit_draw(tiles: TileEmitter, stmt: Draw) -> None:
    code, target, run = tiles.code, stmt.target, stmt.served

    def drawn(index: list[str]) -> str:
        first = [f"{at} * {run}" if n == stmt.axis and run > 1 else at for n, at in enumerate(index)]
        return f"random_run({code.typed(stmt.seed)}, {code.typed(stmt.counters, first)}, {run}, {target.dtype.cute})"

    if run == 1:
        tiles.elementwise(target, lambda index: f"{drawn(index)}[0]")
        return
    runs = tiles.out.names(stmt, "runs")
    counts = [count // run if n == stmt.axis else count for n, count in enumerate(counts_of(target))]
    tiles.out.line(f"{runs} = tabulate({counts}, {tiles.function(len(counts), drawn)})")

    def element(index: list[str]) -> str:
        number = [f"{at} // {run}" if n == stmt.axis else at for n, at in enumerate(index)]
        return f"{runs}[{', '.join(number)}][{index[stmt.axis]} % {run}]"

    tiles.elementwise(target, element)
