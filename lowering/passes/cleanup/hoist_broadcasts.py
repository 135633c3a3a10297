"""Works out once, in a statement of its own, what an elementwise statement would repeat for each element."""

from turnout.dsl.ir.expressions import Apply, Expr, Value, values_in, with_args
from turnout.dsl.ir.statements import Assign, Block, Stmt, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import (
    CopyVectors,
    LoadMatrices,
    LoadVectors,
    Registers,
    StoreMatrices,
    StoreVectors,
    spreads_of,
)


def hoist_broadcasts(launch: Launch) -> None:
    def hoisted(stmt: Stmt) -> Block | None:
        if isinstance(stmt, Assign) and stmt.target.shape:
            full, spreads = stmt.target.shape, spreads_of(stmt.target)
        elif isinstance(stmt, LoadVectors | StoreVectors | CopyVectors | LoadMatrices | StoreMatrices):
            full, spreads = None, ()
        else:
            return None
        before: dict[Expr, Assign] = {}

        def within(expr: Expr, outer: tuple[int, ...] | None) -> Expr:
            if not isinstance(expr, Apply) or expr.op == "rearrange" or not values_in(expr):
                return expr
            repeated = expr.shape != outer and (full is not None or not expr.shape)
            inner = with_args(expr, tuple(within(arg, expr.shape if repeated else outer) for arg in expr.args))
            if not repeated:
                return inner
            if inner not in before:
                kept = launch.threads.projected(spreads, expr.shape)
                value = Registers("", expr.dtype, expr.shape, spreads=kept) if expr.shape else Value("", expr.dtype)
                before[inner] = Assign(value, inner, **stmt.at)
            return before[inner].target

        user = stmt.map(lambda expr: within(expr, full))
        return [*before.values(), user]

    launch.body = transform(launch.body, hoisted)
