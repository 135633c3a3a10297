"""Puts an MMA atom on each matmul, and decides whether the launch's loads may have a producer.

A matmul gets the first of its target's atoms that takes its dtype and whose warps the schedule has, one below the
other. A copy's atom depends on layouts that are not known yet, so the pass that makes each copy chooses that.
A right operand that the kernel computes is put in shared memory here, unless it is better left in registers.
"""

from turnout.dsl.ir.statements import Block, Matmul, Stmt, each, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.products import Product
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.layout.shared_operands import copy_crossed_operands, share_right_operands
from turnout.lowering.passes.properties import ATOMS_SELECTED, ONE_LOOP_OF_WORK
from turnout.lowering.targets.limits import WARPGROUP
from turnout.lowering.targets.mma_atoms import MmaAtom


@contract(needs=[ONE_LOOP_OF_WORK], leaves=[ATOMS_SELECTED])
def select_atoms(launch: Launch) -> None:
    def selected(stmt: Stmt) -> Block | None:
        if not isinstance(stmt, Matmul):
            return None
        return [Product(stmt.target, stmt.a, stmt.b, stmt.accumulate, atom=_atom_for(launch, stmt), **stmt.at)]

    launch.body = transform(launch.body, selected)
    products = each(Product, launch.body)
    launch.mma_atoms = {product.atom for product in products}
    launch.heights = {product.target.shape[0] for product in products}
    launch.may_have_producer = _wants_producer(launch, products) and _can_have_producer(launch)
    launch.body = share_right_operands(launch)
    launch.body = copy_crossed_operands(launch)


def _atom_for(launch: Launch, product: Matmul) -> MmaAtom:
    dtype, warps = product.a.dtype, launch.schedule.warps
    atoms = launch.target.mma_atoms_for(dtype)
    for atom in atoms:
        if warps[0] % atom.warps == 0:
            return atom
    if not atoms:
        raise launch.refuse(f"no matrix instruction multiplies {dtype}; convert with .to()", product.source)
    raise launch.refuse(
        f"@ on {dtype} needs {atoms[-1].instruction}, so warps[0] must be a multiple of {atoms[-1].warps}, and the "
        f"schedule has warps={warps}",
        product.source,
    )


def _wants_producer(launch: Launch, products: list[Product]) -> bool:
    """A producer costs a block 128 threads, which pays where it keeps the fastest matrix instructions fed.

    A schedule whose warps rule those out was written for an older card, and keeps that card's loads too. The dynamic
    tile scheduler always needs a producer.
    """
    are_fastest = [product.atom is launch.target.mma_atoms_for(product.a.dtype)[0] for product in products]
    return launch.schedule.balance or (bool(products) and all(are_fastest))


def _can_have_producer(launch: Launch) -> bool:
    """Registers are traded, and slots released, by whole warpgroups."""
    return launch.target.tma_load is not None and launch.schedule.threads % WARPGROUP == 0
