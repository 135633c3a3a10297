"""Which statements a value comes from."""

from collections.abc import Iterable

from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.statements import Block, Stmt, walk


def definitions(block: Block) -> dict[Value, Stmt]:
    return {value: stmt for stmt in walk(block) for value in stmt.defines}


def depends_on(values: Iterable[Value], defined: dict[Value, Stmt]) -> dict[Value, None]:
    """The values, and every value that their definitions read, nearest first."""
    found = dict.fromkeys(values)
    queue = list(found)
    for value in queue:
        for needed in defined[value].reads if value in defined else ():
            if needed not in found:
                found[needed] = None
                queue.append(needed)
    return found
