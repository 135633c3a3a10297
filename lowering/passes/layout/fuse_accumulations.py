"""Makes one accumulating matmul of a product and the variable that it is added to.

t = a @ b
acc = acc + t       becomes         acc += a @ b
"""

from collections import Counter
from collections.abc import Iterator

from turnout.dsl.ir.expressions import Apply, Expr, Value
from turnout.dsl.ir.statements import Assign, Block, Matmul, Region, Stmt, count_uses, each, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import NO_DEAD_CODE


@holds_if_none("no matmul's only use is to be added to a variable in its own block and stage")
def NOTHING_TO_ACCUMULATE(launch: Launch) -> Iterator[Stmt]:
    uses = count_uses(launch.body)
    for region in each(Region, launch.body):
        kept = set(_accumulate(region.body, uses))
        yield from (stmt for stmt in region.body if isinstance(stmt, Matmul) and stmt not in kept)


@contract(needs=[NO_DEAD_CODE], leaves=[NOTHING_TO_ACCUMULATE])
def fuse_accumulations(launch: Launch) -> None:
    uses = count_uses(launch.body)

    def fused(stmt: Stmt) -> Block | None:
        return [stmt.but(body=_accumulate(stmt.body, uses))] if isinstance(stmt, Region) else None

    launch.body = transform(launch.body, fused)


def _accumulate(block: Block, uses: Counter[Value]) -> Block:
    """Moves a matmul down to the assignment that is its one use. Its operands are immutable, so it can."""
    result: dict[Stmt, None] = {}  # in order, and quick to delete from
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
        if isinstance(stmt, Matmul) and not stmt.target.mutable and uses[stmt.target] == 1:
            products[stmt.target] = stmt
        replaced = fused(stmt) if isinstance(stmt, Assign) and stmt.target.mutable else [stmt]
        result.update(dict.fromkeys(replaced))
    return list(result)
