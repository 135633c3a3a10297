"""For `promote_to_shared`: moves the loads that follow a `tn.break_if` up before it, so that they can run ahead.

What follows a break stands in a branch, from which no load is started early. But that branch is taken in every trip
except the last, so little is loaded in vain.
"""

from collections.abc import Callable

from turnout.dsl.ir.statements import Assign, Block, Load, Loop, Stmt, When, stored_tensors, transform
from turnout.lowering.analysis.early_addresses import address_within
from turnout.lowering.analysis.slices import loaded_tensors


def loads_past_breaks(body: Block, should_move: Callable[[Load], bool]) -> Block:
    stored = stored_tensors(body)

    def lifted(block: Block, loop: Loop) -> Block:
        goes_on = [stmt.value for stmt in block if isinstance(stmt, Assign) and stmt.target is loop.condition]
        result: Block = []
        for stmt in block:
            if isinstance(stmt, When) and stmt.condition in goes_on:
                rest = lifted(stmt.body, loop)
                moved = movable(rest)
                result += [inner for inner in rest if inner in moved]
                stmt = stmt.but(body=[inner for inner in rest if inner not in moved])
            result.append(stmt)
        return result

    def movable(block: Block) -> set[Stmt]:
        found: set[Stmt] = set()
        for n, load in enumerate(block):
            address = address_within(block[:n], load) if isinstance(load, Load) and should_move(load) else None
            if address is not None and stored.isdisjoint(loaded_tensors([*address, load])):
                found.update((*address, load))
        return found

    def in_loop(stmt: Stmt) -> Block | None:
        return [stmt.but(body=lifted(stmt.body, stmt))] if isinstance(stmt, Loop) and stmt.condition else None

    return transform(body, in_loop)
