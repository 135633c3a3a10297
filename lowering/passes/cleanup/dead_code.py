"""Finds the statements that matter, for the passes that drop the others."""

from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.statements import Block, Region, Stmt, Tiles, When, walk


def live_statements(block: Block) -> set[Stmt]:
    """The statements with an effect, those that they need, and the loops and branches around them."""
    writers: dict[Value, list[Stmt]] = {}
    parents: dict[Stmt, Stmt] = {}
    pending = []
    for stmt in walk(block):
        for value in stmt.writes:
            writers.setdefault(value, []).append(stmt)
        if isinstance(stmt, Region):
            parents.update(dict.fromkeys(stmt.body, stmt))
        # A statement that writes no value is there for its effect, unless it is only a branch.
        if stmt.has_effect or isinstance(stmt, Tiles) or not (stmt.writes or isinstance(stmt, When)):
            pending.append(stmt)
    live = set(pending)
    while pending:
        stmt = pending.pop()
        needed = [writer for value in (*stmt.reads, *stmt.writes) for writer in writers.pop(value, ())]
        if stmt in parents:
            needed.append(parents[stmt])
        for other in needed:
            if other not in live:
                live.add(other)
                pending.append(other)
    return live


def without_dead_code(block: Block) -> Block:
    live = live_statements(block)

    def kept(block: Block) -> Block:
        return [stmt.but(body=kept(stmt.body)) if isinstance(stmt, Region) else stmt for stmt in block if stmt in live]

    return kept(block)
