"""The steps of a scan. Its function becomes a lambda of two tuples, which the helpers apply."""

from turnout.dsl.ir.expressions import Apply, Expr, Value, rewrite
from turnout.lowering.emit.tiles import Element, TileEmitter
from turnout.lowering.ir.tiles import CarryIn, FoldRuns, ScanRuns, ScanStep
from turnout.lowering.ir.values import counts_of


def emit_scan(tiles: TileEmitter, stmt: ScanStep) -> None:
    code, out = tiles.code, tiles.out

    def group(members: tuple[Expr, ...]) -> str:
        return f"({list(counts_of(members[0]))}, [{', '.join(map(code.name, members))}])"

    common = f"{_function(tiles, stmt)}, {stmt.reverse}"
    if isinstance(stmt, ScanRuns):
        helper = "fold_runs" if isinstance(stmt, FoldRuns) else "scan_runs"
        work, groups = f"{helper}, {common}, {list(stmt.levels)}", group(stmt.values)
    else:
        assert isinstance(stmt, CarryIn)
        places = ", ".join(code.typed(stmt.first + stmt.steps(n)) for n in range(stmt.steps.size))
        work, groups = f"carry_in, {common}, [{places}]", f"{group(stmt.values)}, {group(stmt.totals)}"
    tables = out.names(stmt, "scanned")
    out.line(f"{tables} = along({stmt.axis}, {stmt.reverse}, functools.partial({work}), {groups})")

    def element_of(number: int) -> Element:
        return lambda index: f"{tables}[{number}][{', '.join(index)}]"

    for number, target in enumerate(stmt.target):
        tiles.elementwise(target, element_of(number))


def _function(tiles: TileEmitter, stmt: ScanStep) -> str:
    sides = ("earlier", "later")
    operands = [Value(side, value.dtype) for side in sides for value in stmt.values]

    def named(expr: Expr) -> Expr:
        match expr:
            case Apply(op="operand", detail=int(number)):
                return operands[number]
        return expr

    results = "".join(f"{tiles.code.typed(rewrite(expr, named))}, " for expr in stmt.combine).rstrip()
    name = tiles.out.names((stmt, "function"), "combine")
    tiles.out.line(f"{name} = of_tuples(lambda {', '.join(map(tiles.code.name, operands))}: ({results}))")
    return name
