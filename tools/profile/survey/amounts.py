"""What one statement of a traced program amounts to, each time that it runs."""

import math
from typing import NamedTuple

from turnout.dsl.ir import statements as ir

_LANES = 128  # the elements that a multiprocessor computes in a cycle
_OPERATIONS_IN_A_CYCLE = 4096
_BYTES_IN_A_CYCLE = 64

# The reference interpreter's time, in what it takes for one element of a sum.
_EFFORT_OF_A_STATEMENT, _EFFORT_OF_AN_ACCESS, _OPERATIONS_IN_AN_EFFORT = 5000, 10, 30


class Amounts(NamedTuple):
    weight: float
    """Roughly its cycles. Only ratios of weights are used: to scale a sample, and to place an access in time."""
    operations: float
    """Of tensor cores."""
    loaded: float
    """The bytes of its whole box, even where that passes an edge."""
    stored: float
    effort: float
    """How long the reference interpreter takes over it."""


WEIGHT, OPERATIONS, LOADED, STORED, EFFORT = range(len(Amounts._fields))


def amounts_of(stmt: ir.Stmt) -> Amounts:
    if isinstance(stmt, ir.Declare | ir.Stated | ir.Region):
        return Amounts(0, 0, 0, 0, 0)
    if isinstance(stmt, ir.Matmul):
        operations = 2 * math.prod(stmt.result_shape) * stmt.a.shape[1]
        effort = _EFFORT_OF_A_STATEMENT + operations / _OPERATIONS_IN_AN_EFFORT
        return Amounts(operations / _OPERATIONS_IN_A_CYCLE, operations, 0, 0, effort)
    if isinstance(stmt, ir.Access):
        elements = math.prod(stmt.access.shape)
        size = elements * stmt.access.tensor.dtype.bytes
        loaded, stored = (size, 0) if isinstance(stmt, ir.Load | ir.Wait) else (0, size)
        effort = _EFFORT_OF_AN_ACCESS * (_EFFORT_OF_A_STATEMENT + elements)
        return Amounts(max(size / _BYTES_IN_A_CYCLE, 1), 0, loaded, stored, effort)
    elements = largest_tile(stmt)
    return Amounts(max(elements / _LANES, 1), 0, 0, 0, _EFFORT_OF_A_STATEMENT + elements)


def largest_tile(stmt: ir.Stmt) -> int:
    """The elements of the largest value that it reads or writes."""
    return max((math.prod(value.shape) for value in (*stmt.reads, *stmt.writes)), default=1)
