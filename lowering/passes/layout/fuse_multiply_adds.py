"""Makes one fma of an f32 product and the sum that is its only use.

    t = a * b
    y = t + c           becomes         y = fma(a, b, c)

The rule looks only at how values flow, so it is the same whether or not the kernel gives the product a name. That is
why this pass runs first, while each operation is still a statement of its own. Of two products in one sum, the one with
more elements is fused, or else the left one. A kernel that needs a product rounded calls `tn.rounded_mul`.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from turnout.dsl.ir.expressions import Apply, Expr, Value, apply, is_f32_sum, is_op, rewrite
from turnout.dsl.ir.statements import Assign, Block, Matmul, Region, Scan, Stmt, count_uses, each, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import PRODUCTS_STAND_ALONE


@holds_if_none("no sum is the only use of a product in its own block and stage")
def NOTHING_TO_FUSE(launch: Launch) -> Iterator[Stmt]:
    uses = count_uses(launch.body)
    for region in each(Region, launch.body):
        yield from (old for old, new in zip(region.body, _fused_block(region.body, uses)) if old is not new)


@contract(needs=[PRODUCTS_STAND_ALONE], leaves=[NOTHING_TO_FUSE])
def fuse_multiply_adds(launch: Launch) -> None:
    uses = count_uses(launch.body)

    def fused(stmt: Stmt) -> Block | None:
        if isinstance(stmt, Region):
            return [stmt.but(body=_fused_block(stmt.body, uses))]
        if isinstance(stmt, Scan):  # Its function is one expression, with its products written out in it.
            return [stmt.map(lambda expr: rewrite(expr, lambda node: _as_fma(node, {})))]
        return None

    launch.body = transform(launch.body, fused)


def _fused_block(block: Block, uses: Counter[Value]) -> Block:
    """A product stays in its own block and stage, so that fusing moves no work. `simplify` drops what is left of it."""
    definitions: dict[Value, Stmt] = {}
    result: Block = []
    for stmt in block:
        if isinstance(stmt, Assign) and is_op(stmt.value, "add", "sub"):
            operands = [definitions[value] for value in stmt.reads if value in definitions and uses[value] == 1]
            near = [operand for operand in operands if operand.stage == stmt.stage]
            # Adding a matmul's result is left to the tensor cores, which do it for free.
            if not any(isinstance(operand, Matmul) for operand in near):
                products = {operand.target: operand.value for operand in near if isinstance(operand, Assign)}
                fused = _as_fma(stmt.value, products)
                stmt = stmt if fused is stmt.value else stmt.but(value=fused)
        definitions.update(dict.fromkeys(stmt.defines, _seen_through(stmt, definitions, uses)))
        result.append(stmt)
    return result


def _seen_through(stmt: Stmt, definitions: Mapping[Value, Stmt], uses: Counter[Value]) -> Stmt:
    """A copy that is a product's only use stands for the product. `tn.vjp` makes one of its argument."""
    if not (isinstance(stmt, Assign) and isinstance(stmt.value, Value) and uses[stmt.value] == 1):
        return stmt
    source = definitions.get(stmt.value)
    if not (isinstance(source, Assign) and is_op(source.value, "mul") and source.stage == stmt.stage):
        return stmt
    is_the_same = stmt.target.shape == source.target.shape and not (stmt.target.mutable or source.target.mutable)
    return stmt.but(value=source.value) if is_the_same else stmt


def _as_fma(expr: Expr, definitions: Mapping[Value, Expr]) -> Expr:
    """`definitions` has the values that may be looked through."""
    if not is_f32_sum(expr):
        return expr
    left, right = expr.args
    sides = [definitions.get(side, side) if isinstance(side, Value) else side for side in expr.args]
    products = [side for side in sides if isinstance(side, Apply) and side.op == "mul"]
    if not products:
        return expr
    product = max(products, key=lambda side: math.prod(side.shape))
    a, b = product.args
    if product is sides[0]:
        return apply("fma", a, b, right if expr.op == "add" else apply("neg", right))
    return apply("fma", a if expr.op == "add" else apply("neg", a), b, left)
