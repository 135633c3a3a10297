"""Rebuilds constant and index tiles at each use, so that one of them never needs two layouts.

A rebuilt tile keeps only the axes along which it varies: a row index costs a thread one value for each row.
"""

from dataclasses import replace

from turnout.dsl.ir.expressions import Expr, Value, is_op, nodes, substitute
from turnout.dsl.ir.statements import Assign, Block, Load, Stmt, each, transform
from turnout.lowering.launch import Launch

INLINE_NODES = 24


def rebuild_indices(launch: Launch) -> None:
    recipes: dict[Value, Assign] = {}
    for stmt in each(Assign, launch.body):
        pure = all(value in recipes or not (value.shape or value.mutable) for value in stmt.reads)
        if pure and stmt.target.shape and not stmt.target.mutable:
            recipes[stmt.target] = stmt
    order = {value: n for n, value in enumerate(recipes)}

    def rebuilt(user: Stmt) -> Block | None:
        if isinstance(user, Assign) and user.target in recipes:
            return []
        needed = [value for value in user.reads if value in recipes]
        seen = set(needed)
        for value in needed:
            fresh = {other for other in recipes[value].reads if other in recipes} - seen
            seen |= fresh
            needed += fresh
        if not needed:
            return None
        block: Block = []
        built: dict[Value, Expr] = {}

        def stated(value: Value, expr: Expr, whole: bool) -> Value:
            copy = replace(value, shape=value.shape if whole else expr.shape)
            block.append(Assign(copy, expr, source=recipes[value].source, stage=user.stage))
            return copy

        for value in sorted(seen, key=order.__getitem__):
            expr = recipes[value].value
            if is_op(expr, "rearrange"):  # It relabels a tile of the full shape.
                (tile,) = recipes[value].reads
                built[value] = stated(value, substitute(expr, {tile: stated(tile, built[tile], True)}), True)
                continue
            expr = substitute(expr, built)
            built[value] = expr if sum(1 for _ in nodes(expr)) <= INLINE_NODES else stated(value, expr, False)
        broadcasts = isinstance(user, Load) or (isinstance(user, Assign) and not is_op(user.value, "rearrange"))
        if not broadcasts:
            built = {value: stated(value, built[value], True) for value in dict.fromkeys(user.reads) if value in built}
        return [*block, user.map(lambda expr: substitute(expr, built))]

    launch.body = transform(launch.body, rebuilt)
