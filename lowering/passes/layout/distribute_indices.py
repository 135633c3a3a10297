"""Splits each index into a thread's offset and static steps, and moves the offset across comparisons.

`column < limit` becomes `step < limit - offset`: one compare with a constant for each element, and no register for
each column. Where the limit never cuts a thread's vector, the vector's elements share one compare.
"""

import math
from collections.abc import Iterator, Sequence

from turnout.dsl.core.layout import from_modes
from turnout.dsl.dtypes import I32_RANGE, i32
from turnout.dsl.ir.expressions import ZERO, Apply, Const, Expr, Shape, apply, is_op, nodes, rewrite, wide
from turnout.dsl.ir.statements import Assign, Atomic, Block, Load, Stmt, Store, transform, walk
from turnout.dsl.operations import COMPARISONS
from turnout.lowering.analysis.narrowing import Narrowing
from turnout.lowering.analysis.ranges import RangeAnalysis
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.tiles import ReadAt
from turnout.lowering.ir.values import layouts_of, steps, thread_offset
from turnout.lowering.layouts.axis_layouts import AxisLayout
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import LAYOUTS_INFERRED


@holds_if_none("every index is a thread's offset plus static steps")
def INDICES_ARE_PER_THREAD(launch: Launch) -> Iterator[Stmt]:
    for stmt in walk(launch.body):
        if any(is_op(node, "iota") for expr in stmt.expressions() for node in nodes(expr)):
            yield stmt


@contract(needs=[LAYOUTS_INFERRED], leaves=[INDICES_ARE_PER_THREAD])
def distribute_indices(launch: Launch) -> None:
    ranges = launch.ranges()
    launch.body = transform(launch.body, lambda stmt: _distributed(stmt, ranges))


def _distributed(stmt: Stmt, ranges: RangeAnalysis) -> Block | None:
    if not isinstance(stmt, Assign | Load | Store | Atomic | ReadAt):
        return None
    axis_layouts = layouts_of(stmt.value if isinstance(stmt, Store) else stmt.target)

    def split(expr: Expr) -> Expr:
        if isinstance(expr, Apply) and expr.op == "iota":
            axis = expr.detail
            assert isinstance(axis, int)
            offset = thread_offset(axis_layouts[axis])
            if isinstance(offset, Const):  # One thread holds the whole axis, so the index would be a Python number.
                offset = Apply("at_run_time", (offset,), i32, ())
            return steps(expr.shape, axis, axis_layouts[axis].values) + offset
        if isinstance(expr, Apply) and expr.op in COMPARISONS and expr.shape and expr.args[0].dtype is i32:
            return _isolate_steps(expr, _busiest_axis(expr.shape, axis_layouts), ranges)
        return expr

    return [stmt.map(lambda expr: rewrite(expr, split))] if axis_layouts else None


def _terms(expr: Expr, sign: int) -> list[tuple[int, Expr]]:
    if isinstance(expr, Apply) and expr.op in ("add", "sub") and expr.shape:
        return _terms(expr.args[0], sign) + _terms(expr.args[1], sign if expr.op == "add" else -sign)
    return [(sign, expr)]


def _busiest_axis(shape: Shape, axis_layouts: Sequence[AxisLayout]) -> int:
    """The last of the axes along which a thread holds the most values. For a transposed accumulator it is the first."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    if len(shape) != len(axis_layouts):
        return max(axes, default=0)
    return max(axes, key=lambda axis: (axis_layouts[axis].count, axis), default=0)


def _isolate_steps(comparison: Apply, axis: int, ranges: RangeAnalysis) -> Expr:
    """Leaves one axis's steps alone on one side, if nothing else varies along it and that side cannot wrap."""
    left, right = comparison.args
    terms = _terms(left, 1) + _terms(right, -1)
    varying = [n for n, (_, term) in enumerate(terms) if term.shape and term.shape[axis] > 1]
    if len(varying) != 1 or not is_op(terms[varying[0]][1], "steps"):
        return comparison
    side, alone = terms.pop(varying[0])
    bound: Expr = ZERO
    for sign, term in sorted(terms, key=lambda item: (item[0] == side, not item[1].shape)):
        bound = bound - term if sign == side else bound + term
    true_bound = wide(alone) - (wide(left) - wide(right)) * side
    if ranges.divisor(true_bound - wide(bound)) != 0:
        # Something may wrap. If the steps' own side does not, a bound just outside their range serves as well.
        first_left, first_right = (rewrite(arg, lambda node: ZERO if node == alone else node) for arg in (left, right))
        own, other = map(wide, (first_left, first_right) if side > 0 else (first_right, first_left))
        if ranges.divisor(true_bound - (other - own)) != 0:
            return comparison
        bound = Narrowing(ranges).low_bits(apply("min", apply("max", other, own - 1) - own, I32_RANGE[-1]))
    if comparison.op in (("lt", "ge") if side > 0 else ("gt", "le")):
        alone = _rounded_down(alone, ranges.divisor(bound))
    return apply(comparison.op, alone, bound) if side > 0 else apply(comparison.op, bound, alone)


def _rounded_down(tile: Expr, divisor: int) -> Expr:
    """Gives neighbours their first one's step, where no multiple of `divisor` parts them."""
    assert isinstance(tile, Apply) and isinstance(tile.detail, tuple)
    axis, values = tile.detail
    (size, stride), *others = values.flat_modes
    run = math.gcd(divisor, size, *(stride for _, stride in others))
    if stride != 1 or run == 1:
        return tile
    return steps(tile.shape, axis, from_modes([(run, 0), (size // run, run), *others]))
