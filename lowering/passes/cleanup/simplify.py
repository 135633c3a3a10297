"""Folds what is provable, drops what is unused, and joins single-use steps into larger expressions."""

from collections import Counter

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
    Tiles,
    When,
    transform,
    walk,
    writes,
)
from turnout.lowering.ir.launch import Launch

INLINE_NODES = 16


def simplify(launch: Launch) -> None:
    launch.body = _propagate(launch.body, {})
    facts = launch.facts()

    def decided(stmt: Stmt) -> Block | None:
        if isinstance(stmt, When) and (known := facts.decide(stmt.condition)) is not None:
            return stmt.body if known else []
        return [] if isinstance(stmt, Loop) and facts.holds(stmt.stop <= stmt.start) else None

    body = without_dead_code(transform(launch.body, decided))
    launch.body = _inline(body, Counter(value for stmt in walk(body) for value in stmt.reads))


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


def without_dead_code(block: Block) -> Block:
    """Keeps the statements with an effect, and those that they need."""
    writers: dict[Value, list[Stmt]] = {}
    parents: dict[Stmt, Stmt] = {}
    pending = []
    for stmt in walk(block):
        for value in stmt.writes:
            writers.setdefault(value, []).append(stmt)
        if isinstance(stmt, Region):
            parents.update(dict.fromkeys(stmt.body, stmt))
        if isinstance(stmt, Tiles) or not (stmt.writes or isinstance(stmt, When)):
            pending.append(stmt)
    live = set(pending)
    while pending:
        stmt = pending.pop()
        needed = [writer for value in (*stmt.reads, *stmt.writes) for writer in writers.pop(value, ())]
        for other in needed + [parents[stmt]] if stmt in parents else needed:
            if other not in live:
                live.add(other)
                pending.append(other)

    def kept(block: Block) -> Block:
        return [s.but(body=kept(s.body)) if isinstance(s, Region) else s for s in block if s in live]

    return kept(block)


def _inline(block: Block, uses: Counter[Value]) -> Block:
    result: dict[Stmt, None] = {}
    offered: dict[Value, Assign] = {}  # Definitions that could still move down to their one use.
    watching: dict[Value, list[Value]] = {}  # variable -> the offers that read it
    for stmt in block:
        taken = {v: offered[v] for v in stmt.reads if v in offered and _can_inline(offered[v], stmt)}
        if taken:
            for definition in taken.values():
                del result[definition]
            stmt = stmt.map(lambda expr, taken=taken: substitute(expr, {v: d.value for v, d in taken.items()}))  # type: ignore[misc]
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
