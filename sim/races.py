"""Tells the shadows of each access that a checked launch makes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from turnout.runtime.device import Span
from turnout.sim.dtypes import Array
from turnout.sim.faults import Fault
from turnout.sim.memory import Memory
from turnout.sim.order import Epoch
from turnout.sim.ptx import Statement
from turnout.sim.shadow import Access, Shadow

if TYPE_CHECKING:
    from turnout.sim.machine import Block, Warp

LARGEST_TENSOR = 1 << 26  # bytes; a shadow takes several times as many


class Races:
    """One launch's. Of global memory it follows the tensors that the launch may write."""

    def __init__(self, statements: Sequence[Statement], spans: Sequence[Span]) -> None:
        self.statements, self.clusters = statements, 0
        self.tensors = [
            (span, Shadow("global", f"`{span.name}`", span.size, statements))
            for span in spans
            if span.writable and not span.unordered and 0 < span.size <= LARGEST_TENSOR
        ]

    def access(
        self,
        warp: "Warp",
        kind: str,
        memory: Memory,
        addresses: Array,
        size: int,
        epoch: Epoch | None = None,
        statements: Array | None = None,
        record: bool = True,
    ) -> None:
        """Of addresses that are known to be in bounds. With no `epoch`, it is the warp's own access."""
        numbers = warp.statement.number if statements is None else statements
        access = Access(kind, warp.clock, epoch or warp.clock.now, numbers)
        if memory.name == "shared":
            block = next(block for block in warp.block.cluster.blocks if block.shared is memory)
            self.visit(warp, block, access.epoch)
            block.shadow.access(access, addresses - memory.origin, size, record)
        elif memory.name == "global":
            for span, shadow in self.tensors:
                if (inside := (addresses >= span.address) & (addresses < span.address + span.size)).any():
                    own = access._replace(statements=np.broadcast_to(numbers, inside.shape)[inside])
                    shadow.access(own, addresses[inside] - span.address, size, record)

    @staticmethod
    def visit(warp: "Warp", block: "Block", epoch: Epoch) -> None:
        """Another block's memory exists only from its start to its exit."""
        if block is not warp.block:
            if not any(warp.clock.follows(Epoch(other.clock.own, 1)) for other in block.warps):
                raise Fault(f"it touches the shared memory of block {block.index}, which may not have started")
            block.visits[epoch.channel] = epoch, warp.statement

    @staticmethod
    def check_exit(block: "Block") -> None:
        for epoch, statement in block.visits.values():
            if not any(warp.clock.follows(epoch) for warp in block.warps):
                raise Fault(f"the block may exit before another block's {statement} reaches its shared memory")
