"""Puts a proxy fence between threads' own accesses to shared memory and the later ones of TMA or wgmma.

Those two go by the async proxy, and a barrier alone does not order them after an ordinary read or write. The other
direction needs no fence. `expand_staging` has placed those of TMA's stores already.
"""

from turnout.dsl.ir.statements import Block, Stmt, each, reads, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Await, Filler, Pipeline, Publish, Release
from turnout.lowering.ir.products import Product
from turnout.lowering.ir.sync import Barrier, Fence
from turnout.lowering.ir.values import Shared
from turnout.lowering.ir.work import Role
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.properties import BARRIERS_PLACED, FENCES_PLACED, ROLES_ASSIGNED


@contract(needs=[BARRIERS_PLACED, ROLES_ASSIGNED], leaves=[FENCES_PLACED])
def place_fences(launch: Launch) -> None:
    read_by_products = reads(product for product in each(Product, launch.body) if product.atom.asynchronous)
    operands = [tile.buffer for tile in read_by_products if isinstance(tile, Shared)]
    threads_write_operands = any(not buffer.asynchronous for buffer in operands)

    def fenced(stmt: Stmt, role: Role) -> Block | None:
        fence = Fence(**stmt.at)
        match stmt:
            case Barrier() if threads_write_operands:
                return [fence, stmt]
            case Publish(on_landing=False) if operands:  # The transposer has stored an operand.
                return [fence, stmt]
            case Await(pipeline=Pipeline(filler=Filler.PRODUCER)) if operands and role.name == "compute":
                return [stmt, fence]  # The producer does not wait for its cp.async, so it cannot fence them itself.
            case Release(every_thread=True, pipeline=Pipeline(uses_tma=True)):  # TMA overwrites what was read.
                return [fence, stmt]
        return None

    def with_fences(role: Role) -> Role:
        return role.but(body=transform(role.body, lambda stmt: fenced(stmt, role)))

    launch.body = [with_fences(role) for role in each(Role, launch.body)]
