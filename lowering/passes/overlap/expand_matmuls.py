"""Spells out each matmul whose atom takes both operands from registers, one instruction's worth of k at a time.

    acc += a @ b        becomes        fetch a, 0;  fetch b, 0;  mma 0;  fetch a, 1;  fetch b, 1;  mma 1;  ...

Where the atom's sums are short, each instruction of a long sum starts from zero, and its result is added in f32. That
takes four additions, which hide under the next instruction, and no registers for a second accumulator.
"""

from dataclasses import replace

from turnout.dsl.ir.expressions import Expr, Value, const, rearrange, rearranged, substitute
from turnout.dsl.ir.statements import Assign, Block, Declare, Stmt, each, replace_values, transform
from turnout.lowering.analysis.transposed import transposes_in
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.products import Fetch, Mma, Product
from turnout.lowering.ir.values import Fragment, Side
from turnout.lowering.layouts import matmuls
from turnout.lowering.layouts.matmuls import SharedOperand
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.properties import ATOMS_SELECTED, LAYOUTS_INFERRED, PRODUCTS_EXPANDED


@contract(needs=[ATOMS_SELECTED, LAYOUTS_INFERRED], leaves=[PRODUCTS_EXPANDED])
def expand_matmuls(launch: Launch) -> None:
    products = [product for product in each(Product, launch.body) if not product.atom.reads_shared]
    if not products:
        return
    transposed = transposes_in(launch.body)
    steps: dict[Stmt, Block] = {product: _steps(launch, product, transposed) for product in products}
    body = transform(launch.body, steps.get)
    # Each step adds to the result, which makes that a variable.
    results = [product.target for product in products if not product.target.mutable]
    launch.body = replace_values(body, {value: replace(value, mutable=True) for value in results})


def _steps(launch: Launch, product: Product, transposed: dict[Value, Expr]) -> Block:
    target, at = product.target, product.at
    block: Block = []
    if not target.mutable:
        block.append(Declare(target, **at))
    if not product.accumulate:
        block.append(Assign(target, const(0, target.dtype), **at))

    fetches: list[Fetch] = []
    in_registers: list[Value] = []
    for side, operand in matmuls.operands(product).items():
        if shared := matmuls.shared_operand(product, side):
            fetches.append(_first_fetch(launch, product, side, shared))
            operand = fetches[-1].target
            block.append(Declare(operand, **at))
        elif side == "B":  # The instruction takes it as (n, k), which is often how the kernel made it.
            operand, axes = rearranged(substitute(operand, transposed))
            if axes != (1, 0):
                fragment = _fragment(launch, product, side, "right")
                block += [Declare(fragment, **at), Assign(fragment, rearrange(product.b, (1, 0)), **at)]
                operand = fragment
        assert isinstance(operand, Value)
        in_registers.append(operand)

    a, b = in_registers
    mma = Mma(target, a, b, 0, product.atom, matmuls.is_paired(product, "B"), _is_long_sum(launch, product), **at)
    for step in range(product.a.shape[1] // product.atom.k):
        block += [stmt.but(step=step) for stmt in (*fetches, mma)]
    return block


def _fragment(launch: Launch, product: Product, side: Side, name: str) -> Fragment:
    operand, layouts = matmuls.operands(product)[side], matmuls.fragment_layouts(launch, product, side)
    shape = operand.shape if side == "A" else operand.shape[::-1]
    return Fragment(f"{name}_fragment", operand.dtype, shape, mutable=True, axis_layouts=layouts, side=side)


def _first_fetch(launch: Launch, product: Product, side: Side, shared: SharedOperand) -> Fetch:
    operand, fragment = matmuls.operands(product)[side], _fragment(launch, product, side, shared.tile.name)
    atom = matmuls.fetch_atom(launch, operand.dtype, transposes=not shared.is_k_major)
    assert atom is not None  # `matmuls.check` saw to that.
    # The producer may have put the buffer in the left operand's order already.
    permutes = product.permuted_k and matmuls.is_paired(product, side)
    return Fetch(fragment, operand, 0, atom, permutes, **product.at)


def _is_long_sum(launch: Launch, product: Product) -> bool:
    period = launch.schedule.promote_every
    return product.atom.short_sums and period > 0 and (product.accumulate or product.a.shape[1] > period)
