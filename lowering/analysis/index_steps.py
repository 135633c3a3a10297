"""How a tile of indices changes along each of its axes, and what it is where some of its coordinates are zero."""

from dataclasses import replace

from turnout.dsl.dtypes import I32_RANGE, i32, i64
from turnout.dsl.ir.expressions import ZERO, Apply, Const, Expr, Value, rearrange, with_args
from turnout.dsl.ir.statements import Assign, Block, each, transform
from turnout.lowering.analysis.ranges import RangeAnalysis

DEEPEST = 40  # definitions that an index is followed through


class IndexSteps:
    def __init__(self, body: Block, ranges: RangeAnalysis) -> None:
        self.ranges = ranges
        self.defined: dict[Value, Assign] = {}
        self.known: dict[tuple[Value, int], int | None] = {}
        self.firsts: dict[Value, dict[frozenset[int], Assign]] = {}
        depths: dict[Value, int] = {}
        for stmt in each(Assign, body):
            depth = 1 + max((depths.get(value, 0) for value in stmt.reads), default=0)
            if stmt.target.shape and not stmt.target.mutable and depth <= DEEPEST:
                self.defined[stmt.target], depths[stmt.target] = stmt, depth

    def step(self, expr: Expr, axis: int) -> int | None:
        """What each element adds to the one before it, in the wrapping arithmetic of its dtype, if that is static."""
        if not expr.shape or expr.shape[axis] == 1:
            return 0
        if isinstance(expr, Value):
            if (expr, axis) not in self.known:
                self.known[expr, axis] = self.step(self.defined[expr].value, axis) if expr in self.defined else None
            return self.known[expr, axis]
        assert isinstance(expr, Apply)
        if expr.op == "iota":
            return 1
        if expr.op == "rearrange":
            assert isinstance(expr.detail, tuple)
            return self.step(expr.args[0], expr.detail[axis])
        if expr.op == "bitcast":
            return None
        steps = [step for arg in expr.args if (step := self.step(arg, axis)) is not None]
        if len(steps) < len(expr.args):
            return None
        if not any(steps):
            return 0
        return self.through(expr, steps) if expr.dtype in (i32, i64) else None

    def through(self, expr: Apply, steps: list[int]) -> int | None:
        """The step of an operation, from those of its operands."""
        match expr.op, [self.ranges.resolve(arg) for arg in expr.args]:
            case "add", _:
                return steps[0] + steps[1]
            case "sub", _:
                return steps[0] - steps[1]
            case "mul", [Const(value=factor), _] | [_, Const(value=factor)]:
                return sum(steps) * int(factor)
            case "shl", [_, Const(value=int(bits))] if 0 <= bits < 31:
                return steps[0] << bits
            case "cast", _ if expr.dtype is i32:
                return steps[0]
            case "cast", _ if steps[0] > 0 and self.ranges.holds(expr.args[0] <= I32_RANGE[-1] - steps[0]):
                return steps[0]  # No step wraps, so it is the same in 64 bits.
        return None

    def first(self, expr: Expr, axes: frozenset[int]) -> Expr:
        """The elements at coordinate 0 of some axes, along which the step is static. `with_firsts` defines them."""
        axes = frozenset(axis for axis in axes if expr.shape and expr.shape[axis] > 1)
        if not axes:
            return expr
        if isinstance(expr, Value):
            firsts = self.firsts.setdefault(expr, {})
            if axes not in firsts:
                value = self.first(self.defined[expr].value, axes)
                firsts[axes] = self.defined[expr].but(target=replace(expr, shape=value.shape), value=value)
            return firsts[axes].value if isinstance(firsts[axes].value, Const) else firsts[axes].target
        assert isinstance(expr, Apply)
        if expr.op == "iota":
            return ZERO
        if expr.op == "rearrange":
            assert isinstance(expr.detail, tuple)
            inner = self.first(expr.args[0], frozenset(expr.detail[axis] for axis in axes))
            return rearrange(inner, expr.detail)
        return with_args(expr, tuple(self.first(arg, axes) for arg in expr.args))

    def with_firsts(self, body: Block) -> Block:
        """Each stands beside the tile that it is a part of, where any variable that they read has the same value."""
        added = {value: list(firsts.values()) for value, firsts in self.firsts.items()}
        return transform(
            body, lambda stmt: [stmt, *(first for value in stmt.defines for first in added.get(value, []))]
        )
