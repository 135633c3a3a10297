"""The prover never claims what is false, and proves what the main loops depend on."""

import itertools
import random

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.expressions import Apply, Const, Input, Value, apply, as_expr, ceil_div, substitute
from turnout.dsl.ir.statements import Assign, Loop, Require, Tiles
from turnout.dsl.operations import exact_integer, wrapped
from turnout.lowering.analysis.ranges import RangeAnalysis
from turnout.runtime.limits import MAX_EXTENT

SIZE, ANY, INDEX = Value("size", i32), Value("any", i32), Value("index", i32)
HOST = [Assign(SIZE, Input("extent", "x", 0, i32)), Assign(ANY, Input("scalar", "any", 0, i32))]


def evaluate(expr, values):
    if isinstance(expr, Apply):
        return wrapped(exact_integer(expr.op, i32, [evaluate(arg, values) for arg in expr.args]), i32)
    return expr.value if isinstance(expr, Const) else values[expr]


def random_expr(rng, leaves, depth):
    if depth == 0:
        return rng.choice([*leaves, as_expr(rng.randint(-4, 8)), as_expr(rng.choice([2**16, 2**30, 2**31 - 1]))])
    op = rng.choice(["add", "sub", "mul"] * 2 + ["min", "max", "floordiv", "mod", "where", "abs", "and", "xor", "shr"])
    a, b = (random_expr(rng, leaves, rng.randrange(depth)) for _ in range(2))
    if op in ("floordiv", "mod", "shr"):
        b = rng.choice([as_expr(2), as_expr(3), as_expr(-2), apply("max", b, 1), apply("max", b, 0)])
    if op == "abs":
        return apply(op, a)
    return apply("where", a < b, a, rng.choice(leaves)) if op == "where" else apply(op, a, b)


def test_every_claim_holds():
    rng, decided = random.Random(0), 0
    sizes, others = [0, 1, 2, 5, 2**16, MAX_EXTENT], [-(2**31), -3, -1, 0, 2, 2**30, 2**31 - 1]
    for _ in range(600):
        stop, required = random_expr(rng, [SIZE, ANY], 2), random_expr(rng, [SIZE, ANY], 1) <= rng.randint(0, 5)
        ranges = RangeAnalysis([*HOST, Require(required, "")], [Loop(INDEX, as_expr(-1), stop)], (), {})
        expr = random_expr(rng, [SIZE, ANY, INDEX], 3)
        condition = apply(rng.choice(["lt", "ge"]), expr, random_expr(rng, [SIZE, INDEX], 1))
        claim, divisor = ranges.decide(condition), ranges.divisor(expr)
        decided += claim is not None
        for size, other in itertools.product(sizes, others):
            values = {SIZE: size, ANY: other}
            trips = range(-1, evaluate(stop, values)) if evaluate(required, values) else ()
            for index in (*trips[:3], *trips[-2:]):
                values[INDEX] = index
                assert claim in (None, bool(evaluate(condition, values)))
                assert evaluate(expr, values) % divisor == 0 if divisor else evaluate(expr, values) == 0
    assert decided > 60


def test_whole_blocks_lie_inside_and_at_most_one_is_ragged():
    stop = apply("max", ceil_div(SIZE, 64), 1)
    ranges = RangeAnalysis(HOST, [Loop(INDEX, as_expr(0), apply("min", stop, SIZE // 64))], (), {})
    assert ranges.holds(INDEX * 64 + 63 < SIZE)
    assert ranges.holds(stop - 1 <= SIZE // 64)
    assert not ranges.holds(INDEX * 64 + 64 < SIZE)


def test_a_bound_is_kept_only_where_nothing_wraps():
    row, column = Value("row", i32), Value("column", i32)
    ranges = RangeAnalysis(HOST, [Tiles((row, column), (ANY, SIZE), as_expr(1))], (), {})
    assert ranges.holds(SIZE + 2**19 >= 0)
    assert not ranges.holds(SIZE + 2**20 >= 0)
    assert not ranges.holds(SIZE * 3 >= 0)
    assert ranges.divisor(SIZE * 12) == 4
    assert ranges.holds(row * SIZE + column >= 0)
    assert not ranges.holds(row * ANY + column >= 0)


def test_a_substitution_applies_once():
    assert substitute(INDEX + 1, {INDEX: INDEX - 1}) is INDEX
