"""Does exact index arithmetic in 32 bits wherever that provably gives the same result.

The compiler's own indices are written in i64, so that they cannot wrap. The low 32 bits of a sum or a product follow
from those of its operands, whatever their size. A comparison, an extreme or a quotient needs operands that fit.
"""

from turnout.dsl.dtypes import I32_RANGE, i32, i64
from turnout.dsl.ir.expressions import Apply, Const, Expr, Value, apply, cast, is_op, rearranged, wide, with_args
from turnout.dsl.ir.statements import Assign, Block
from turnout.dsl.operations import COMPARISONS
from turnout.lowering.analysis.ranges import RangeAnalysis

_MODULAR = ("add", "sub", "mul", "neg", "and", "or", "xor", "not", "rearrange")


class Narrowing:
    def __init__(self, ranges: RangeAnalysis) -> None:
        self.ranges = ranges
        self.twins: dict[Value, Expr] = {}  # i64 value -> its low 32 bits
        self.unnamed: set[Expr] = set()  # the twins that this made

    def with_twin(self, stmt: Assign) -> Block:
        """Defines an i64 both ways. Whichever nothing reads is dropped later."""
        whole, low = stmt.but(value=self.cheapest(stmt.value)), self.low_bits(stmt.value)
        if is_op(stmt.value, "rearrange"):  # It must stay a statement of its own, on a whole tile.
            whole = stmt
            if not isinstance(rearranged(low)[0], Value):
                return [whole]
        if stmt.target.mutable:
            return [whole]
        if isinstance(low, Value | Const) and low.shape == stmt.target.shape:
            self.twins[stmt.target] = low
            return [whole]
        twin = self.twins[stmt.target] = Value(stmt.target.name, i32, stmt.target.shape)
        self.unnamed.add(twin)
        return [whole, stmt.but(target=twin, value=low)]

    def renamed(self, stmt: Assign) -> Assign:
        """Where a kernel names a narrowed size, the statement that works it out takes the name."""
        value = self.cheapest(stmt.value)
        if value in self.unnamed and isinstance(value, Value):
            value.name = value.name or stmt.target.name
        return stmt.but(value=value)

    def cheapest(self, expr: Expr) -> Expr:
        """The same value, with as little of it in 64 bits as can be."""
        if expr.dtype is i64 and self.ranges.fits(expr):
            return wide(self.low_bits(expr))
        if not isinstance(expr, Apply) or not expr.args:
            return expr
        if expr.args[0].dtype is i64:
            if expr.op == "cast" and expr.dtype is i32:
                return self.low_bits(expr.args[0])
            if expr.op in COMPARISONS and all(map(self.ranges.fits, expr.args)):
                return apply(expr.op, *map(self.low_bits, expr.args))
        return with_args(expr, tuple(map(self.cheapest, expr.args)))

    def low_bits(self, expr: Expr) -> Expr:
        """An i64 as the i32 that it wraps to."""
        if not (isinstance(expr, Apply) and expr.args):
            return self.twins[expr] if isinstance(expr, Value) and expr in self.twins else cast(expr, i32)
        first, last = expr.args[0], expr.args[-1]
        if expr.op == "cast":  # A float saturates at the ends of the i64, so it must go through one.
            return cast(self.cheapest(first) if first.dtype.kind == "int" else expr, i32)
        if expr.op == "where":
            return apply("where", self.cheapest(first), *map(self.low_bits, expr.args[1:]))
        if expr.op == "min" and last == Const(I32_RANGE[-1], i64) and self.ranges.fits(first):
            return self.low_bits(first)
        if expr.op in _MODULAR or all(map(self.ranges.fits, expr.args)):
            return with_args(expr, tuple(map(self.low_bits, expr.args)))
        return cast(with_args(expr, tuple(map(self.cheapest, expr.args))), i32)
