"""Program slices: what a value comes from, and so whether another warp, or an earlier trip, can work it out too."""

from collections.abc import Iterable

from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.statements import (
    Assign,
    Atomic,
    Block,
    Load,
    Loop,
    Region,
    Stmt,
    Tensor,
    Wait,
    each,
    stored_tensors,
    walk,
    writes,
)
from turnout.lowering.ir.pipelines import Fill, SharedLoad, TmaLoad
from turnout.lowering.ir.tiles import StagedStore


def written_tensors(block: Block) -> set[Tensor]:
    return stored_tensors(block) | {store.tensor_map.tensor for store in each(StagedStore, block)}


def is_pure(stmt: Stmt, written: set[Tensor]) -> bool:
    """Whether any warp gets the same result from the statement, at any time, given what it reads."""
    return isinstance(stmt, Assign) or (isinstance(stmt, Load) and stmt.access.tensor not in written)


def recomputable_part(body: Block, written: set[Tensor]) -> Block:
    """The scalars in a loop's body that follow from its index and from values that it leaves alone."""
    local = writes(body)
    part: Block = []
    for stmt in body:
        free = local.isdisjoint(stmt.reads)
        if free and is_pure(stmt, written) and not any(value.shape or value.mutable for value in stmt.writes):
            part.append(stmt)
            local.difference_update(stmt.writes)
    return part


class Sources:
    """Follows values back. A variable comes from whatever sets it, and from the loops and branches around that."""

    def __init__(self, body: Block) -> None:
        self.writers: dict[Value, list[Stmt]] = {}
        self.around: dict[Stmt, tuple[Region, ...]] = {}
        self._visit(body, ())

    def _visit(self, block: Block, around: tuple[Region, ...]) -> None:
        for stmt in block:
            self.around[stmt] = around
            for value in stmt.writes:
                self.writers.setdefault(value, []).append(stmt)
            if isinstance(stmt, Region):
                self._visit(stmt.body, (*around, stmt))

    def __call__(self, values: Iterable[Value]) -> dict[Value, list[Stmt]]:
        """The values and all that they need, nearest first, each with the statements that write it."""
        found: dict[Value, list[Stmt]] = {}
        queue = list(values)
        for value in queue:
            if value not in found:
                found[value] = self.writers.get(value, [])
                for writer in found[value]:
                    # A loop's index does not depend on whether the loop ends early.
                    own = writer.but(condition=None) if isinstance(writer, Loop) else writer
                    queue += [v for stmt in (own, *self.around[writer] * value.mutable) for v in stmt.reads]
        return found


def loaded_tensors(block: Block) -> set[Tensor]:
    """The tensors that a block reads, by any kind of load."""
    tensors = set()
    for stmt in walk(block):
        match stmt:
            case Load(access=box) | Atomic(access=box) | Wait(access=box) | Fill(box=box):
                tensors.add(box.tensor)
            case SharedLoad():
                tensors.update(box.tensor for box in stmt.boxes)
            case TmaLoad():
                tensors.add(stmt.tensor_map.tensor)
    return tensors
