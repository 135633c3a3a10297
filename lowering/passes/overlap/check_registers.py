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
from turnout.lowering.ir.machine import Fragment, Mma, Registers

BESIDE_A_WGMMA = 26  # what ptxas demands on top of one instruction's own registers


def check_registers(launch: Launch) -> None:
    plan, budget = launch.schedule, register_budget.for_compute(launch)
    cause = f"warps={plan.warps}" + f" and resident={plan.resident}" * (plan.resident > 1)
    cause += ", beside a producer warpgroup," * bool(launch.rings)
    if launch.block_threads * plan.resident > launch.target.resident_threads:
        raise launch.refuse(
            f"a multiprocessor holds {launch.target.resident_threads} threads, and {cause} would need "
            f"{launch.block_threads * plan.resident}. Give the schedule fewer warps or resident blocks"
        )
    way_out = "Give the schedule a smaller tile" + ", or fewer resident blocks" * (plan.resident > 1)
    for stmt, held in _held(launch.body[-1:], set()):
        tiles = sorted((v for v in held if isinstance(v, Registers)), key=lambda tile: (-taken_by(tile), tile.name))
        if (needed := sum(map(taken_by, tiles))) > budget:
            listed = ", ".join(f"{tile.name or 'a tile'} {tile.shape} takes {taken_by(tile)}" for tile in tiles)
            raise launch.refuse(
                f"each thread must hold {needed} registers here ({listed}), and with {cause} it has {budget}. "
                + way_out,
                stmt.source,
            )
    for product in each(Matmul, launch.body):
        (m, n), share = product.target.shape, register_budget.at_entry(launch)
        columns = n // launch.for_product(m).warps[1]
        if (needed := columns // 2 + BESIDE_A_WGMMA + 4 * isinstance(product.a, Registers)) > share:
            raise launch.refuse(
                f"a wgmma of {columns} columns needs {needed} registers in each thread, and with {cause} threads "
                f"start with {share}. {way_out}",
                product.source,
            )


def _held(block: Block, outer: set[Value]) -> Iterator[tuple[Stmt, set[Value]]]:
    """Each matmul and loop, with the tiles that are whole while it runs. `outer` has those of the loops around."""
    for stmt in block:
        if isinstance(stmt, Matmul | Mma):
            yield stmt, outer | {stmt.target}
        elif isinstance(stmt, Loop):
            local = {inner.target for inner in each(Declare, stmt.body)}
            carried = {v for v in reads(stmt.body) - local if v.mutable and not isinstance(v, Fragment)}
            yield stmt, outer | carried
            yield from _held(stmt.body, outer | carried)
        elif isinstance(stmt, Region):
            yield from _held(stmt.body, outer)
