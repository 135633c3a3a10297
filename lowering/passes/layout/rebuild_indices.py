"""Rebuilds constant and index tiles at each use, so that one of them never needs two layouts.

A rebuilt tile keeps only the axes along which it varies: a row index costs a thread one value for each row. Indices
that are looked up in a table, as pages are, are rebuilt too, by whichever threads do the access.
"""

from dataclasses import replace

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.dependencies import definitions, depends_on
from turnout.dsl.ir.expressions import Expr, Value, is_op, nodes, substitute, values_in
from turnout.dsl.ir.statements import (
    Assign,
    Block,
    Load,
    Stated,
    Stmt,
    Store,
    each,
    reads,
    stored_tensors,
    transform,
    walk,
)
from turnout.lowering.ir.launch import Launch

INLINE_NODES = 24


def rebuild_indices(launch: Launch) -> None:
    recipes = _recipes(launch.body)
    order = {value: n for n, value in enumerate(recipes)}

    def rebuilt(user: Stmt) -> Block | None:
        if isinstance(user, Assign | Load) and user.target in recipes:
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
            recipe = recipes[value]
            if isinstance(recipe, Load):
                built[value] = replace(value)
                block.append(
                    recipe.map(lambda expr: substitute(expr, built)).but(target=built[value], stage=user.stage)
                )
                continue
            expr = recipe.value
            if is_op(expr, "rearrange"):  # It relabels a tile of the full shape.
                (tile,) = recipe.reads
                built[value] = stated(value, substitute(expr, {tile: stated(tile, built[tile], True)}), True)
                continue
            expr = substitute(expr, built)
            built[value] = expr if sum(1 for _ in nodes(expr)) <= INLINE_NODES else stated(value, expr, False)
        broadcasts = isinstance(user, Load) or (isinstance(user, Assign) and not is_op(user.value, "rearrange"))
        if not broadcasts:
            built = {value: stated(value, built[value], True) for value in dict.fromkeys(user.reads) if value in built}
        return [*block, user.map(lambda expr: substitute(expr, built))]

    launch.body = transform(launch.body, rebuilt)


def _recipes(body: Block) -> dict[Value, Assign | Load]:
    coordinates = [expr for stmt in walk(body) if isinstance(stmt, Load | Store) for expr in stmt.access.expressions()]
    needed = depends_on((value for expr in coordinates for value in values_in(expr) if value.shape), definitions(body))
    looked_up, stored = {value for value in needed if value.dtype is i32}, stored_tensors(body)
    stated = reads(each(Stated, body))
    recipes: dict[Value, Assign | Load] = {}
    for stmt in walk(body):
        if not isinstance(stmt, Assign | Load) or not stmt.target.shape or stmt.target.mutable or stmt.target in stated:
            continue
        if isinstance(stmt, Load) and (stmt.target not in looked_up or stmt.access.tensor in stored):
            continue
        if all(value in recipes or not (value.shape or value.mutable) for value in stmt.reads):
            recipes[stmt.target] = stmt
    return recipes
