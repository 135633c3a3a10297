"""Folds what is provable, drops what is unused, and joins single-use steps into larger expressions."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from turnout.dsl.ir.expressions import Apply, Const, Expr, Value, is_op, nodes, substitute
from turnout.dsl.ir.statements import (
    Assign,
    Block,
    Declare,
    Load,
    Loop,
    Reduce,
    Region,
    Stmt,
    When,
    count_uses,
    each,
    transform,
    writes,
)
from turnout.lowering.ir.launch import Launch
from turnout.lowering.passes.cleanup.dead_code import without_dead_code
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import NO_DEAD_CODE

INLINE_NODES = 16


@holds_if_none("no branch has a condition that is provably true or false")
def BRANCHES_ARE_OPEN(launch: Launch) -> Iterator[Stmt]:
    ranges = launch.ranges()
    return (branch for branch in each(When, launch.body) if ranges.decide(branch.condition) is not None)


@contract(needs=[], leaves=[NO_DEAD_CODE, BRANCHES_ARE_OPEN])
def simplify(launch: Launch) -> None:
    launch.body = _propagate(launch.body, {})
    ranges = launch.ranges()

    def decided(stmt: Stmt) -> Block | None:
        if isinstance(stmt, When) and (known := ranges.decide(stmt.condition)) is not None:
            return stmt.body if known else []
        return [] if isinstance(stmt, Loop) and ranges.holds(stmt.stop <= stmt.start) else None

    body = without_dead_code(transform(launch.body, decided))
    launch.body = _inline(body, count_uses(body))


def _propagate(block: Block, known: dict[Value, Expr]) -> Block:
    """Replaces scalars that are constants, and values that are other names for one."""
    result: Block = []
    for stmt in block:
        if any(value in known for value in stmt.reads):
            stmt = stmt.map(lambda expr: substitute(expr, known))
        if isinstance(stmt, Region):
            stmt = stmt.but(body=_propagate(stmt.body, known))
        if isinstance(stmt, Assign) and not stmt.target.mutable and not stmt.target.shape:
            value = stmt.value
            if isinstance(value, Const) or (isinstance(value, Value) and not value.mutable):
                known[stmt.target] = value
                continue
        result.append(stmt)
    return result


def _inline(block: Block, uses: Counter[Value]) -> Block:
    """Moves each value that is used once into its use, unless a variable that it reads changes between the two."""
    result: dict[Stmt, None] = {}  # in order, and quick to delete from
    offered: dict[Value, Assign] = {}  # the definitions that could still move down to their one use
    watching: dict[Value, list[Value]] = {}  # variable -> the offers that read it
    for stmt in block:
        taken = {offered[value] for value in stmt.reads if value in offered and _can_inline(offered[value], stmt)}
        if taken:
            for definition in taken:
                del result[definition]
            replacements = {definition.target: definition.value for definition in taken}
            stmt = stmt.map(partial(substitute, replacements=replacements))
        if isinstance(stmt, Region):
            stmt = stmt.but(body=_inline(stmt.body, uses))
        for variable in writes([stmt]):
            for value in watching.pop(variable, ()):
                offered.pop(value, None)
        if isinstance(stmt, Assign) and _is_offered(stmt, uses):
            offered[stmt.target] = stmt
            for value in stmt.reads:
                watching.setdefault(value, []).append(stmt.target)
        result[stmt] = None
    return list(result)


def _is_offered(stmt: Assign, uses: Counter[Value]) -> bool:
    target = stmt.target
    return not target.mutable and uses[target] == 1 and not is_op(stmt.value, "rearrange")


def _reads_better_apart(definition: Assign, user: Stmt) -> bool:
    """Whether a step keeps its own line in the emitted code, since the kernel named it or it is long."""
    if isinstance(user, Assign) and user.target.mutable and user.value is definition.target:
        return False  # The variable names it. Later passes also look here for `acc = acc + ...`.
    is_named = bool(definition.target.name) and isinstance(definition.value, Apply)
    return is_named or sum(1 for _ in nodes(definition.value)) > INLINE_NODES


def _can_inline(definition: Assign, user: Stmt) -> bool:
    if _reads_better_apart(definition, user):
        return False
    target, value = definition.target, definition.value
    reads_variable = any(read.mutable for read in definition.reads)
    if not target.shape:
        # Addresses and bounds read only immutable values, so that later passes can move and repeat them.
        return not reads_variable or (isinstance(user, Assign) and user.stage == definition.stage)
    if user.stage != definition.stage or isinstance(user, Declare | Load):
        return False
    if isinstance(user, Assign) and not is_op(user.value, "rearrange"):
        return True
    return isinstance(user, Reduce | Assign) and isinstance(value, Value) and value.shape == target.shape
