"""Works out once, in a statement of its own, what an elementwise statement would repeat for each element.

p = exp2(s - row_max * scale)       becomes       t = row_max * scale;  p = exp2(s - t)
"""

from collections.abc import Iterator

from turnout.dsl.ir.expressions import Apply, Expr, Shape, Value, values_in, with_args
from turnout.dsl.ir.statements import Assign, Block, Stmt, transform, walk
from turnout.lowering.ir.accesses import CopyVectors, LoadMatrices, LoadVectors, StoreMatrices, StoreVectors
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.values import Registers, layouts_of
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import ADDRESSED, LAYOUTS_INFERRED

_ACCESSES = (LoadVectors, StoreVectors, CopyVectors, LoadMatrices, StoreMatrices)


@holds_if_none("no statement repeats a smaller tile's arithmetic for each of its own elements")
def NOTHING_IS_REPEATED(launch: Launch) -> Iterator[Stmt]:
    return (stmt for stmt in walk(launch.body) if len(_hoisted(launch, stmt)) > 1)


@contract(needs=[ADDRESSED, LAYOUTS_INFERRED], leaves=[NOTHING_IS_REPEATED])
def hoist_broadcasts(launch: Launch) -> None:
    launch.body = transform(launch.body, lambda stmt: _hoisted(launch, stmt))


def _hoisted(launch: Launch, stmt: Stmt) -> Block:
    """From an access only scalars are hoisted, since its addresses have no register layout."""
    tile = stmt.target if isinstance(stmt, Assign) and stmt.target.shape else None
    if tile is None and not isinstance(stmt, _ACCESSES):
        return [stmt]
    before: dict[Expr, Assign] = {}

    def within(expr: Expr, outer: Shape | None) -> Expr:
        """`outer` is the shape of the statement that the expression ends up in."""
        if not isinstance(expr, Apply) or expr.op == "rearrange" or not values_in(expr):
            return expr
        is_repeated = expr.shape != outer and (tile is not None or not expr.shape)
        inner = with_args(expr, tuple(within(arg, expr.shape if is_repeated else outer) for arg in expr.args))
        if not is_repeated:
            return inner
        if inner not in before:
            value = Value("", expr.dtype)
            if tile is not None and expr.shape:
                layouts = launch.threads.projected(layouts_of(tile), expr.shape)
                value = Registers("", expr.dtype, expr.shape, axis_layouts=layouts)
            before[inner] = Assign(value, inner, **stmt.at)
        return before[inner].target

    user = stmt.map(lambda expr: within(expr, tile.shape if tile else None))
    return [*before.values(), user]
