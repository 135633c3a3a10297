"""Rebuilds constant and index tiles at each use, so that one of them never needs two layouts.

A rebuilt tile keeps only the axes along which it varies: a row index costs a thread one value for each row. Indices
that are looked up in a table, as pages are, are rebuilt too, by whichever threads do the access.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from turnout.dsl.ir.dependencies import definitions, depends_on
from turnout.dsl.ir.expressions import (
    Apply,
    Expr,
    Shape,
    Value,
    iota,
    is_op,
    nodes,
    rearranged,
    substitute,
    values_in,
    with_args,
)
from turnout.dsl.ir.statements import (
    Access,
    Assign,
    Block,
    Load,
    Stated,
    Stmt,
    each,
    reads,
    stored_tensors,
    transform,
    walk,
)
from turnout.lowering.ir.launch import Launch
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import NARROW_COORDINATES

INLINE_NODES = 24


@holds_if_none("no tile of constants or indices is read by two statements that do other work")
def INDICES_ARE_PRIVATE(launch: Launch) -> Iterator[Stmt]:
    recipes = _recipes(launch.body)
    readers: dict[Value, Stmt] = {}
    for stmt in walk(launch.body):
        if not any(value in recipes for value in stmt.writes):
            yield from (
                stmt for value in stmt.reads if value in recipes and readers.setdefault(value, stmt) is not stmt
            )


@contract(needs=[NARROW_COORDINATES], leaves=[INDICES_ARE_PRIVATE])
def rebuild_indices(launch: Launch) -> None:
    recipes = _recipes(launch.body)
    order = {value: n for n, value in enumerate(recipes)}

    def rebuilt(user: Stmt) -> Block | None:
        if isinstance(user, Assign | Load) and user.target in recipes:
            return []
        needed = sorted(_ingredients(user, recipes), key=order.__getitem__)
        return _with_own_copies(user, [recipes[value] for value in needed]) if needed else None

    launch.body = transform(launch.body, rebuilt)


def _ingredients(user: Stmt, recipes: Mapping[Value, Stmt]) -> set[Value]:
    """The rebuildable tiles that a statement reads, and those that they are made from."""
    found: set[Value] = set()
    pending = list(user.reads)
    while pending:
        value = pending.pop()
        if value in recipes and value not in found:
            found.add(value)
            pending += recipes[value].reads
    return found


def _with_own_copies(user: Stmt, recipes: list[Assign | Load]) -> Block:
    block: Block = []
    built: dict[Value, Expr] = {}
    sources = {recipe.target: recipe.source for recipe in recipes}

    def defined(value: Value, expr: Expr, shape: Shape) -> Value:
        copy = replace(value, shape=shape)
        block.append(Assign(copy, expr, source=sources[value], stage=user.stage))
        return copy

    for recipe in recipes:
        value = recipe.target
        if isinstance(recipe, Load):
            built[value] = replace(value)
            block.append(recipe.map(lambda expr: substitute(expr, built)).but(target=built[value], stage=user.stage))
        elif is_op(recipe.value, "rearrange"):  # That relabels the axes of a tile, which must have all of them.
            (tile,) = recipe.reads
            if any(part.shape for part in values_in(built[tile])):
                expr = substitute(recipe.value, {tile: defined(tile, built[tile], tile.shape)})
            else:
                expr = _relabelled(built[tile], rearranged(recipe.value)[1], value.shape)
            built[value] = defined(value, expr, value.shape)
        else:
            expr = substitute(recipe.value, built)
            is_small = sum(1 for _ in nodes(expr)) <= INLINE_NODES
            built[value] = expr if is_small else defined(value, expr, expr.shape)
    broadcasts = isinstance(user, Load) or (isinstance(user, Assign) and not is_op(user.value, "rearrange"))
    if not broadcasts:
        built = {
            value: defined(value, built[value], value.shape) for value in dict.fromkeys(user.reads) if value in built
        }
    return [*block, user.map(lambda expr: substitute(expr, built))]


def _relabelled(expr: Expr, axes: tuple[int | None, ...], shape: Shape) -> Expr:
    """An expression of coordinates along other axes. The range analysis sees through this, and not a rearranging."""
    if not isinstance(expr, Apply):
        return expr
    if expr.op == "iota":
        return iota(shape, next(n for n, axis in enumerate(axes) if axis == expr.detail))
    return with_args(expr, tuple(_relabelled(arg, axes, shape) for arg in expr.args))


def _recipes(body: Block) -> dict[Value, Assign | Load]:
    """The tiles that follow from scalars alone, or from tables of indices, each with the statement that makes it."""
    coordinates = [expr for stmt in walk(body) if isinstance(stmt, Access) for expr in stmt.access.expressions()]
    needed = depends_on((value for expr in coordinates for value in values_in(expr) if value.shape), definitions(body))
    looked_up, stored = {value for value in needed if value.dtype.kind == "int"}, stored_tensors(body)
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
