"""Which scalars can be worked out again: by another warp, or for another trip."""

from turnout.dsl.ir.statements import Assign, Block, Load, Loop, Stmt, Store, Tensor, Tiles, each
from turnout.lowering.machine import TmaStore


def stored_tensors(block: Block) -> set[Tensor]:
    return {stmt.access.tensor for stmt in each(Store, block)} | {
        stmt.tensor_map.tensor for stmt in each(TmaStore, block)
    }


def is_recomputable(stmt: Stmt, stored: set[Tensor]) -> bool:
    """Whether any warp can work the statement's scalar out again, at any time, from what it reads."""
    if isinstance(stmt, Loop | Tiles):
        return True
    if not isinstance(stmt, Assign | Load) or stmt.target.shape or stmt.target.mutable:
        return False
    return isinstance(stmt, Assign) or stmt.access.tensor not in stored


def recomputable_part(body: Block, stored: set[Tensor]) -> Block:
    """The scalars in a loop's body that follow from its index and from constant values outside it."""
    local = {value for stmt in body for value in stmt.defines}
    part: Block = []
    for stmt in body:
        free = not any(value in local or value.mutable for value in stmt.reads)
        if free and isinstance(stmt, Assign | Load) and is_recomputable(stmt, stored):
            part.append(stmt)
            local.remove(stmt.target)
    return part
