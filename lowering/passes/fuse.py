"""Makes `acc += a @ b` one accumulating matmul, and a product that feeds a sum one fma."""

import math
from collections import Counter

from turnout.dsl.dtypes import f32
from turnout.dsl.ir.expressions import Apply, Expr, Value, apply, is_op, rewrite
from turnout.dsl.ir.statements import Assign, Block, Matmul, Region, Stmt, transform, walk
from turnout.lowering.launch import Launch


def fuse(launch: Launch) -> None:
    uses = Counter(value for stmt in walk(launch.body) for value in stmt.reads)
    body = transform(launch.body, lambda s: [s.but(body=_accumulate(s.body, uses))] if isinstance(s, Region) else None)
    launch.body = transform(body, lambda s: [s.map(lambda e: rewrite(e, _fma))] if isinstance(s, Assign) else None)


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
    """ptxas would fuse these anyway, and the simulator would then round differently from the card."""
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
