"""Makes the two operands of a product of 8 or 32 bits agree on the order of k.

Of each 16 columns, lane t of an accumulator holds 2t, 2t + 1, 2t + 8 and 2t + 9, where an 8-bit left operand should
hold 4t to 4t + 3, and a 32-bit one t, t + 4, t + 8 and t + 12. A sum does not care about the order of its terms. So a
right operand that is transposed anyway is put in the accumulator's order, at no cost, as FlashAttention-3 does with V.
Otherwise the left operand's lanes trade elements.
"""

from dataclasses import replace

from turnout.dsl.ir.expressions import Value, rearranged
from turnout.dsl.ir.statements import Block, Stmt, each, transform, walk
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.products import PermuteK, Product
from turnout.lowering.ir.values import Registers, Shared
from turnout.lowering.layouts import matmuls
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import ATOMS_SELECTED, LAYOUTS_INFERRED


@holds_if_none("the operands of each product agree on the order of k")
def ORDERS_AGREE(launch: Launch) -> list[Product]:
    return [product for product in _out_of_order(launch) if not product.permuted_k]


@contract(needs=[LAYOUTS_INFERRED, ATOMS_SELECTED], leaves=[ORDERS_AGREE])
def permute_k(launch: Launch) -> None:
    products = _out_of_order(launch)
    read_otherwise = {value for stmt in walk(launch.body) if stmt not in products for value in stmt.reads}
    trades: dict[Value, PermuteK] = {}
    changed: dict[Stmt, Stmt] = {}
    for product in products:
        left, right = product.a, rearranged(product.b)[0]
        assert isinstance(left, Registers)
        if isinstance(right, Shared):
            right.buffer.permuted_k = right.buffer.raw is not None and right not in read_otherwise
            if right.buffer.permuted_k or matmuls.is_transposed_on_fetch(product, "B"):
                changed[product] = product.but(permuted_k=True)
                continue
        if left not in trades:
            in_order = matmuls.left_operand_layouts(launch, left.shape, product.atom.a)
            trades[left] = PermuteK(replace(left, name=f"{left.name}_in_order", axis_layouts=in_order), left)
        changed[product] = product.but(a=trades[left].target)

    def traded(stmt: Stmt) -> Block:
        """The trade follows the operand's own statement, so that it runs under other matmuls."""
        following = [trades[value].but(**stmt.at) for value in stmt.defines if value in trades]
        return [changed.get(stmt, stmt), *following]

    launch.body = transform(launch.body, traded)


def _out_of_order(launch: Launch) -> list[Product]:
    return [product for product in each(Product, launch.body) if not matmuls.holds_k_as_the_atom_does(launch, product)]
