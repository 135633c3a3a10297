"""Finds the neighbouring counters of random numbers that one call of the generator serves.

Those are the runs that count up by one from a multiple of their length. Each thread is then given whole runs.
"""

import math
from collections.abc import Iterator

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.expressions import ZERO, Apply, Expr, Shape, apply, cast, iota, rewrite
from turnout.dsl.ir.statements import Block, Random, Stmt, each, transform
from turnout.dsl.operations import OPERATIONS
from turnout.dsl.philox import CALL_BYTES
from turnout.lowering.analysis.ranges import RangeAnalysis
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.tiles import Draw
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import NO_DEAD_CODE

DEEPEST = 8  # levels of arithmetic that are looked through


@holds_if_none("each random tile says which of its elements share a call")
def COUNTERS_GROUPED(launch: Launch) -> Iterator[Stmt]:
    return (stmt for stmt in each(Random, launch.body) if not isinstance(stmt, Draw))


@contract(needs=[NO_DEAD_CODE], leaves=[COUNTERS_GROUPED])
def group_counters(launch: Launch) -> None:
    if not each(Random, launch.body):
        return
    ranges = launch.ranges()

    def grouped(stmt: Stmt) -> Block | None:
        if not isinstance(stmt, Random):
            return None
        shape, most = stmt.target.shape, CALL_BYTES // stmt.target.dtype.bytes
        lows = [_low_bits(stmt.counters, axis, ranges, DEEPEST) for axis in range(len(shape))]
        runs = [(math.gcd(most, _run(low, shape, axis, ranges)), axis) for axis, low in enumerate(lows)]
        run, axis = max(runs, default=(1, 0))
        return [Draw(stmt.target, stmt.seed, stmt.counters, axis, run, **stmt.at)]

    launch.body = transform(launch.body, grouped)


def _run(counters: Expr, shape: Shape, axis: int, ranges: RangeAnalysis) -> int:
    """The counters must be the coordinate along the axis, plus a start that is the same all along it."""
    coordinate = iota(shape, axis)
    start = rewrite(counters, lambda node: ZERO if node == coordinate else node)
    if ranges.divisor(counters - coordinate - start) or _varies(start, axis, ranges, DEEPEST):
        return 1
    return math.gcd(shape[axis], ranges.divisor(start))


def _varies(expr: Expr, axis: int, ranges: RangeAnalysis, depth: int) -> bool:
    """Whether a tile may differ along an axis. One that is broadcast along it does not, whatever its shape."""
    expr = ranges.resolve(expr)
    if not expr.shape or expr.shape[axis] == 1:
        return False
    if depth and isinstance(expr, Apply) and expr.op in OPERATIONS:
        return any(_varies(arg, axis, ranges, depth - 1) for arg in expr.args)
    return True


def _low_bits(expr: Expr, axis: int, ranges: RangeAnalysis, depth: int) -> Expr:
    """The same sum in i32 throughout. A part that may wrap before it is widened would otherwise hide its terms."""
    definition = ranges.resolve(expr)
    if depth and isinstance(definition, Apply):
        # A product that varies along the axis may do so in its high word alone, which an i32 would hide.
        if definition.op in ("add", "sub") or (definition.op == "mul" and not _varies(expr, axis, ranges, depth)):
            return apply(definition.op, *(_low_bits(arg, axis, ranges, depth - 1) for arg in definition.args))
        if definition.op == "cast" and all(
            x.dtype.kind == "int" and x.dtype.bits >= 32 for x in (expr, *definition.args)
        ):
            return _low_bits(definition.args[0], axis, ranges, depth)
        if definition.op == "iota":
            return definition
    return cast(expr, i32)
