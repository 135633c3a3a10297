"""Makes the two sides of an 8-bit wgmma agree on the order of k.

Of each 16 columns, lane t of an accumulator holds 2t, 2t + 1, 2t + 8 and 2t + 9, where an 8-bit left operand should
hold 4t to 4t + 3. A sum does not care about its order, so a right operand that is transposed anyway is woven to match,
at no cost. Otherwise the lanes trade bytes.
"""

from dataclasses import replace

from turnout.dsl.dtypes import e4m3
from turnout.dsl.ir.expressions import Value, rearranged
from turnout.dsl.ir.statements import Block, Matmul, Stmt, each, transform, walk
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import Registers, Shared, Unweave


def permute_k(launch: Launch) -> None:
    products = [p for p in each(Matmul, launch.body) if isinstance(p.a, Registers) and p.a.dtype is e4m3]
    read_otherwise = {value for stmt in walk(launch.body) if stmt not in products for value in stmt.reads}
    trades: dict[Value, Unweave] = {}
    changed: dict[Stmt, Block] = {}
    for product in products:
        left, right = product.a, rearranged(product.b)[0]
        assert isinstance(left, Registers) and isinstance(right, Shared)
        right.buffer.woven = right.buffer.raw is not None and right not in read_otherwise
        if not right.buffer.woven:
            trade = trades.setdefault(left, Unweave(replace(left, name=f"{left.name}_in_order"), left))
            changed[product] = [product.but(a=trade.target)]

    def traded(stmt: Stmt) -> Block:
        """The trade follows the operand's own statement, so that it runs under other matmuls."""
        return changed.get(stmt, [stmt]) + [trades[value].but(**stmt.at) for value in stmt.defines if value in trades]

    launch.body = transform(launch.body, traded)
