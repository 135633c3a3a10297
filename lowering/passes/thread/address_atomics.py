"""Gives atomics and flags their byte addresses. Of the threads that hold copies of an element, the first acts."""

from turnout.dsl.core import Layout
from turnout.dsl.ir.expressions import apply
from turnout.dsl.ir.statements import Atomic, Block, Signal, Stmt, Wait, transform
from turnout.lowering.ir.atomics import AtomicAt, SignalAt, WaitAt
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.values import define, layouts_of, thread_offset
from turnout.lowering.layouts.global_addresses import GlobalAddresses
from turnout.lowering.passes.contracts import contract, none_left
from turnout.lowering.passes.properties import BARRIERS_ASSIGNED, LAYOUTS_INFERRED

ATOMICS_ADDRESSED = none_left("every atomic and flag has its byte addresses", Atomic, Signal, Wait)


@contract(needs=[LAYOUTS_INFERRED, BARRIERS_ASSIGNED], leaves=[ATOMICS_ADDRESSED])
def address_atomics(launch: Launch) -> None:
    if not any(ATOMICS_ADDRESSED.breaches(launch)):
        return
    in_tensor, threads = GlobalAddresses(launch), launch.threads

    def addressed(stmt: Stmt) -> Block | None:
        if not isinstance(stmt, Atomic | Signal | Wait):
            return None
        before: Block = []
        layouts = layouts_of(stmt.target) if isinstance(stmt, Atomic) else ()
        addresses = in_tensor(stmt.access, layouts, before)
        spare = [n for n in range(len(threads.radices)) if not any(n in along.digits for along in layouts)]
        number_of_copy = thread_offset(threads.axis_layout(threads.strides(spare, 1), Layout(1)))
        addresses = addresses.but(mask=define(before, "is_first", apply("eq", number_of_copy, 0)) & addresses.mask)
        if isinstance(stmt, Atomic):
            before.append(AtomicAt(stmt.target, addresses, stmt.op, stmt.operands, stmt.orders_memory))
        else:
            before.append(
                SignalAt(addresses, stmt.amount) if isinstance(stmt, Signal) else WaitAt(addresses, stmt.count)
            )
        return [part.but(**stmt.at) for part in before]

    launch.body = transform(launch.body, addressed)
