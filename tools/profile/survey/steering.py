"""Finds the statements that steer a work item."""

from collections.abc import Iterable, Iterator

from turnout.dsl.ir import statements as ir
from turnout.dsl.ir.expressions import Value, values_in


def steering(body: ir.Block, with_coordinates: bool) -> set[ir.Stmt]:
    """Those that its trips, its branches and its waits depend on, and if asked the coordinates of its accesses."""
    writers: dict[Value, list[ir.Stmt]] = {}
    for stmt in ir.walk(body):
        for value in stmt.writes:
            writers.setdefault(value, []).append(stmt)

    found: set[ir.Stmt] = set()
    queue = list(_roots(body, with_coordinates))
    while queue:
        for stmt in writers.pop(queue.pop(), ()):
            found.add(stmt)
            queue += stmt.reads
    return found


def _roots(body: ir.Block, with_coordinates: bool) -> Iterator[Value]:
    for stmt in ir.walk(body):
        if isinstance(stmt, ir.Region | ir.Wait | ir.Signal):
            yield from stmt.reads
        elif isinstance(stmt, ir.Access) and with_coordinates:
            for expr in stmt.access.expressions():
                yield from values_in(expr)


def tensors_read(statements: Iterable[ir.Stmt]) -> set[str]:
    return {stmt.access.tensor.name for stmt in statements if isinstance(stmt, ir.Load | ir.Atomic)}
