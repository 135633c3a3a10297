"""Refuses a launch whose tiles cannot fit its registers.

It counts only what a thread must hold whole: accumulators, and variables that are carried through a loop. The
assembler streams other tiles, and if it must spill a little, `turnout compile` says so.
"""

from collections.abc import Iterator

from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.statements import Block, Declare, Loop, Matmul, Region, Stmt, each, reads
from turnout.lowering.analysis import register_budget
from turnout.lowering.analysis.register_budget import taken_by
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.products import Mma, Product
from turnout.lowering.ir.values import Fragment, Registers
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.properties import LAYOUTS_INFERRED, ROLES_ASSIGNED
from turnout.lowering.targets.limits import WARP
from turnout.lowering.targets.mma_atoms import WARP_ROWS

BESIDE_A_WGMMA = 26  # what ptxas demands on top of one instruction's own registers
LEFT_OPERAND = 4  # the registers of one instruction's left operand


@contract(needs=[ROLES_ASSIGNED, LAYOUTS_INFERRED], leaves=[])
def check_registers(launch: Launch) -> None:
    threads, most = launch.block_threads * launch.schedule.resident, launch.target.cards.resident_threads
    if threads > most:
        raise launch.refuse(
            f"a multiprocessor holds {most} threads, and {_cause(launch)} would need {threads}. "
            "Give the schedule fewer warps or resident blocks"
        )
    for stmt, held in _held(launch.compute.body, set()):
        _check_tiles(launch, stmt, held)
    for product in each(Product, launch.body):
        _check_instruction(launch, product)


def _check_tiles(launch: Launch, stmt: Stmt, held: set[Value]) -> None:
    tiles = [value for value in held if isinstance(value, Registers)]
    needed, budget = sum(map(taken_by, tiles)), register_budget.for_compute(launch)
    if needed > budget:
        tiles.sort(key=lambda tile: (-taken_by(tile), tile.name))
        listed = ", ".join(f"{tile.name or 'a tile'} {tile.shape} takes {taken_by(tile)}" for tile in tiles)
        raise launch.refuse(
            f"each thread must hold {needed} registers here ({listed}), and with {_cause(launch)} it has {budget}. "
            + _way_out(launch),
            stmt.source,
        )


def _check_instruction(launch: Launch, product: Product) -> None:
    """ptxas holds one wgmma against the registers that threads start with, before any are traded."""
    rows, all_columns = product.target.shape
    columns = all_columns // launch.for_product(rows).warps[1]
    needed = columns * WARP_ROWS // WARP + BESIDE_A_WGMMA
    if isinstance(product.a, Registers):
        needed += LEFT_OPERAND
    share = register_budget.at_entry(launch)
    if needed > share:
        raise launch.refuse(
            f"a {product.atom.instruction} of {columns} columns needs {needed} registers in each thread, and with "
            f"{_cause(launch)} threads start with {share}. {_way_out(launch)}",
            product.source,
        )


def _cause(launch: Launch) -> str:
    cause = f"warps={launch.schedule.warps}"
    if launch.schedule.resident > 1:
        cause += f" and resident={launch.schedule.resident}"
    return f"{cause}, beside a producer warpgroup," if launch.pipelines else cause


def _way_out(launch: Launch) -> str:
    way_out = "Give the schedule a smaller tile"
    return f"{way_out}, or fewer resident blocks" if launch.schedule.resident > 1 else way_out


def _held(block: Block, outer: set[Value]) -> Iterator[tuple[Stmt, set[Value]]]:
    """Each matmul and loop, with the tiles that are whole while it runs. `outer` has those of the loops around."""
    for stmt in block:
        if isinstance(stmt, Matmul | Mma):
            yield stmt, outer | {stmt.target}
        elif isinstance(stmt, Loop):
            from_outside = reads(stmt.body) - {inner.target for inner in each(Declare, stmt.body)}
            carried = {value for value in from_outside if value.mutable and not isinstance(value, Fragment)}
            yield stmt, outer | carried
            yield from _held(stmt.body, outer | carried)
        elif isinstance(stmt, Region):
            yield from _held(stmt.body, outer)
