"""Where there is no wgmma, spells a matmul out as ldmatrix and mma.sync steps of 16 columns."""

from dataclasses import replace

from turnout.dsl.ir.expressions import Expr, Value, const
from turnout.dsl.ir.statements import Assign, Block, Declare, Matmul, Stmt, each, replace_values, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import Fetch, Fragment, Mma
from turnout.lowering.layouts.matmuls import STEP, b_operand_spreads, operand_spreads, shared_operand


def expand_matmuls(launch: Launch) -> None:
    if launch.wgmma:
        return
    results = [product.target for product in each(Matmul, launch.body) if not product.target.mutable]
    variables: dict[Value, Expr] = {value: replace(value, mutable=True) for value in results}

    def expanded(product: Stmt) -> Block | None:
        if not isinstance(product, Matmul):
            return None
        target, at = product.target, product.at
        block: Block = [Declare(target, **at)] * (target in variables)
        block += [] if product.accumulate else [Assign(target, const(0, target.dtype), **at)]
        operands, fetched = [], []
        for side, operand in (("A", product.a), ("B", product.b)):
            if found := shared_operand(operand, side):
                shape = operand.shape if side == "A" else operand.shape[::-1]
                threads = launch.for_product(target.shape[0])
                spreads = operand_spreads(launch, shape) if side == "A" else b_operand_spreads(threads, shape)
                fragment = Fragment(f"{found[0].name}_fragment", operand.dtype, shape, True, spreads=spreads, side=side)
                block.append(Declare(fragment, **at))
                fetched.append((fragment, operand))
                operand = fragment
            assert isinstance(operand, Value)
            operands.append(operand)
        for step in range(product.a.shape[1] // STEP):
            block += [Fetch(fragment, operand, step, **at) for fragment, operand in fetched]
            block.append(Mma(target, operands[0], operands[1], step, **at))
        return block

    # A declaration defines its target even while that is immutable, so the values change last.
    launch.body = replace_values(transform(launch.body, expanded), variables)
