"""Makes the descriptors of a loop's wgmmas seem to change from trip to trip, where they do not.

ptxas has the uniform registers to keep all the descriptors of one operand that stays. With more such operands, each
step along k costs two or three instructions, where it costs one for an operand that changes. So their slots get a zero
that depends on the trip, and that ptxas cannot see through.
"""

from collections.abc import Iterator

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.expressions import ZERO, Value, apply
from turnout.dsl.ir.statements import Assign, Block, Loop, Stmt, each, transform, writes
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Await
from turnout.lowering.ir.products import Product
from turnout.lowering.ir.values import Remarked, Side
from turnout.lowering.layouts import matmuls
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import ADDRESSED


@holds_if_none("at most one operand of a loop's wgmmas seems to lie in the same slot on every trip")
def DESCRIPTORS_VARY(launch: Launch) -> Iterator[Stmt]:
    return filter(_has_too_many, each(Loop, launch.body))


@contract(needs=[ADDRESSED], leaves=[DESCRIPTORS_VARY])
def vary_descriptors(launch: Launch) -> None:
    def varied(stmt: Stmt) -> Block | None:
        return [_varied(stmt)] if isinstance(stmt, Loop) and _has_too_many(stmt) else None

    launch.body = transform(launch.body, varied)


def _has_too_many(loop: Loop) -> bool:
    return len(_fixed_operands(loop)) > 1


def _fixed_operands(loop: Loop) -> list[tuple[Product, Side]]:
    """Those that have one slot, or were given theirs before the loop. An inner loop answers for its own."""
    inner = {product for other in each(Loop, loop.body) for product in each(Product, other.body)}
    products = [product for product in each(Product, loop.body) if product not in inner and not product.slot_zeros]
    renewed: set[Value] = writes(loop.body) if products else set()
    fixed = []
    for product in products:
        for side in matmuls.operands(product):
            operand = matmuls.shared_operand(product, side)
            if operand and (operand.tile.buffer.depth == 1 or operand.tile not in renewed):
                fixed.append((product, side))
    return fixed


def _varied(loop: Loop) -> Loop:
    zero = Remarked("same_slot", i32, remark="This is 0. ptxas steps a descriptor in fewer instructions if it varies.")
    fixed = _fixed_operands(loop)

    def with_zeros(stmt: Stmt) -> Block | None:
        if not isinstance(stmt, Product):
            return None
        zeros = tuple(zero if (stmt, side) in fixed else ZERO for side in matmuls.operands(stmt))
        return [stmt.but(slot_zeros=zeros)] if any(each_zero is zero for each_zero in zeros) else None

    # A pipeline's count is in a register anyway. ptxas may have replaced the index by a count of trips.
    counter = next((stmt.count for stmt in loop.body if isinstance(stmt, Await)), loop.target)
    definition = Assign(zero, apply("hidden_zero", counter), **loop.at)
    return loop.but(body=[definition, *transform(loop.body, with_zeros)])
