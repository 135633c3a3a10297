"""Where all compute threads are known to be done with the tiles that they read from shared memory themselves."""

from collections.abc import Collection

from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.statements import Block, Matmul, Share, reads


def met_after(body: Block, tiles: Collection[Value]) -> int | None:
    """The first matmul with an operand that is shared after their last such read. A barrier and a fence precede it."""
    found, shared = None, set[Value]()
    for n, stmt in enumerate(body):
        if isinstance(stmt, Matmul):
            found = n if found is None and not shared.isdisjoint(stmt.reads) else found
        elif not reads([stmt]).isdisjoint(tiles):
            found, shared = None, set()
        if isinstance(stmt, Share):
            shared.add(stmt.target)
    return found
