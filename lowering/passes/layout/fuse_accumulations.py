"""Makes one accumulating matmul of a product and the variable that it is added to.

t = a @ b
acc = acc + t       becomes         acc += a @ b
"""

from collections import Counter

from turnout.dsl.ir.expressions import Apply, Expr, Value
from turnout.dsl.ir.statements import Assign, Block, Matmul, Region, Stmt, transform, walk
from turnout.lowering.ir.launch import Launch


def fuse_accumulations(launch: Launch) -> None:
    uses = Counter(value for stmt in walk(launch.body) for value in stmt.reads)

    def fused(stmt: Stmt) -> Block | None:
        return [stmt.but(body=_accumulate(stmt.body, uses))] if isinstance(stmt, Region) else None

    launch.body = transform(launch.body, fused)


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
