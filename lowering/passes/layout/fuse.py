"""Makes `acc += a @ b` one accumulating matmul, and a product that feeds a sum one fma.

A product that has a statement of its own is rounded there. Left free, the backend would fuse it into a later sum
behind the simulator's back, and keep both its factors in registers until then.
"""

import math
from collections import Counter

from turnout.dsl.dtypes import f32
from turnout.dsl.ir.expressions import Apply, Expr, Value, apply, is_op, nodes, rewrite
from turnout.dsl.ir.statements import Assign, Block, Matmul, Region, Scan, Stmt, each, transform, walk
from turnout.lowering.ir.launch import Launch


def fuse(launch: Launch) -> None:
    uses = Counter(value for stmt in walk(launch.body) for value in stmt.reads)
    body = transform(launch.body, lambda s: [s.but(body=_accumulate(s.body, uses))] if isinstance(s, Region) else None)
    body = transform(body, lambda s: [s.map(lambda e: rewrite(e, _fma))] if isinstance(s, Assign | Scan) else None)
    sums = [node for stmt in each(Assign, body) for node in nodes(stmt.value) if isinstance(node, Apply)]
    addends = {arg for node in sums if node.op in ("add", "sub") and node.dtype is f32 for arg in node.args}

    def rounded(stmt: Stmt) -> Block | None:
        if isinstance(stmt, Assign) and stmt.target in addends and isinstance(stmt.value, Apply):
            return [stmt.but(value=apply("rounded_mul", *stmt.value.args))] if stmt.value.op == "mul" else None
        return None

    launch.body = transform(body, rounded)


def _accumulate(block: Block, uses: Counter[Value]) -> Block:
    """Moves a matmul down to the assignment that is its one use. Its operands are immutable, so it can."""
    result: dict[Stmt, None] = {}
    products: dict[Expr, Matmul] = {}

    def take(value: Expr, stmt: Assign) -> Matmul | None:
        product = products.get(value) if isinstance(value, Value) else None
        if product is None or product.stage != stmt.stage or product.target.shape != stmt.target.shape:
            return None
        del result[product]
        return product

    def fused(stmt: Assign) -> Block:
        if stmt.value is stmt.target:
            return []
        if product := take(stmt.value, stmt):
            return [product.but(target=stmt.target)]
        if isinstance(stmt.value, Apply) and stmt.value.op == "add":
            for rest, addend in (stmt.value.args, stmt.value.args[::-1]):
                if product := take(addend, stmt):
                    return [*fused(stmt.but(value=rest)), product.but(target=stmt.target, accumulate=True)]
        return [stmt]

    for stmt in block:
        if isinstance(stmt, Matmul) and uses[stmt.target] == 1:
            products[stmt.target] = stmt
        replaced = fused(stmt) if isinstance(stmt, Assign) and stmt.target.mutable else [stmt]
        result.update(dict.fromkeys(replaced))
    return list(result)


def _fma(expr: Expr) -> Expr:
    if not (isinstance(expr, Apply) and expr.op in ("add", "sub") and expr.dtype is f32):
        return expr
    left, right = expr.args
    products = [side for side in expr.args if is_op(side, "mul")]
    if not products:
        return expr
    product = max(products, key=lambda side: math.prod(side.shape))
    assert isinstance(product, Apply)
    a, b = product.args
    if product is left:
        return apply("fma", a, b, right if expr.op == "add" else apply("neg", right))
    return apply("fma", a if expr.op == "add" else apply("neg", a), b, left)
