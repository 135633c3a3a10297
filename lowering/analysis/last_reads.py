"""Finds where a block is finished with some shared tiles, so that their slots may be filled again."""

from collections.abc import Collection

from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.statements import Block, Matmul, Share, reads


def done_reading_at(body: Block, tiles: Collection[Value]) -> int | None:
    """The index of a matmul before which all threads have made their own last reads of the tiles, if there is one.

    It is the first with an operand that was put in shared memory after those reads. A barrier must stand between that
    `tn.shared` and the matmul, so it comes for free.
    """
    found = None
    shared_since: set[Value] = set()
    for n, stmt in enumerate(body):
        if isinstance(stmt, Matmul):
            if found is None and not shared_since.isdisjoint(stmt.reads):
                found = n
        elif not reads([stmt]).isdisjoint(tiles):
            found, shared_since = None, set()
        if isinstance(stmt, Share):
            shared_since.add(stmt.target)
    return found


def last_reader(body: Block, tiles: Collection[Value]) -> int:
    """The index of the last statement that reads any of the tiles, itself or in its own body."""
    return next(n for n in reversed(range(len(body))) if not reads([body[n]]).isdisjoint(tiles))
