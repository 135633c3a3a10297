"""Follows a trace's sums and products of scalars, to tell when two of them differ by a static amount."""

from collections import Counter
from collections.abc import Hashable

from turnout.dsl.ir.expressions import Apply, Const, Expr, Value
from turnout.dsl.ir.statements import Assign, Region, Stmt
from turnout.dsl.operations import wrapped

Sum = Counter[Hashable]
"""The factor of each term. The constant is that of the term 1."""

MOST_TERMS = 32  # A longer sum counts as one term, so that a long chain of additions is quick to trace.


class Arithmetic:
    def __init__(self) -> None:
        self.sums: dict[Value, Sum] = {}
        self.variables: dict[Value, Value] = {}  # the variable that each of these was read from
        self.last_read: dict[Value, Value] = {}  # for a variable that has not changed since it was read
        self.numbers: dict[Hashable, str] = {}  # for each operation that is not linear

    def note(self, stmt: Stmt) -> None:
        if isinstance(stmt, Region):  # It may have changed any variable, or do so before a later trip.
            self.last_read.clear()
        if not isinstance(stmt, Assign):
            return
        target, value = stmt.target, stmt.value
        self.last_read.pop(target, None)
        if isinstance(value, Value) and value.mutable:
            self.variables[target] = value
            value = self.last_read.setdefault(value, target)
        if target.dtype.kind == "int" and not (target.shape or target.mutable):
            found = self.sum_of(value)
            if len(found) <= MOST_TERMS:
                self.sums[target] = found

    def distance(self, start: Expr, stop: Expr) -> int | None:
        """`stop - start`, if that is static."""
        difference = _combined(self.sum_of(stop), self.sum_of(start), -1)
        return wrapped(difference[1], stop.dtype) if difference.keys() <= {1} and start.dtype is stop.dtype else None

    def sum_of(self, expr: Expr) -> Sum:
        if isinstance(expr, Const) and expr.dtype.kind == "int":
            return Counter({1: expr.value})
        if not isinstance(expr, Apply):
            return self.sums.get(expr, Counter([expr])) if isinstance(expr, Value) else Counter([expr])
        parts = [self.sum_of(arg) for arg in expr.args]
        if expr.op in ("add", "sub"):
            return _combined(parts[0], parts[1], 1 if expr.op == "add" else -1)
        for factor, other in (parts, parts[::-1]) if expr.op == "mul" else ():
            if factor.keys() <= {1}:
                return _combined(Counter(), other, factor[1])
        key = (expr.op, expr.dtype, expr.detail, *(frozenset(part.items()) for part in parts))
        return Counter([self.numbers.setdefault(key, f"term {len(self.numbers)}")])


def _combined(a: Sum, b: Sum, times: int) -> Sum:
    """`a + times * b`, in the 64 bits that are the most any integer has."""
    factors = {term: (a[term] + times * b[term]) % 2**64 for term in a.keys() | b.keys()}
    return Counter({term: factor for term, factor in factors.items() if factor})
