"""Who does the work: the roles of a block's warps, and the tile scheduler that hands work items to blocks."""

from dataclasses import dataclass
from typing import Literal

from turnout.dsl.ir.expressions import Expr, Value
from turnout.dsl.ir.statements import Region, Stmt
from turnout.lowering.ir.pipelines import PipelineStmt


@dataclass(frozen=True, eq=False)
class Role(Region):
    """What some of a block's warps do. Each role becomes one function of the emitted file."""

    name: Literal["produce", "transpose", "compute"]
    threads: range
    """Their numbers in the block."""


@dataclass(frozen=True, eq=False)
class ItemLoop(Region):
    """The static tile scheduler: a block takes the item of its own number, and then one in every grid's worth."""

    target: Value
    first: Expr
    total: Expr
    cluster: int
    """The blocks that take an item together."""


@dataclass(frozen=True, eq=False)
class While(Region):
    """Repeats its body for as long as the condition, which reads a variable, holds."""

    condition: Expr


@dataclass(frozen=True, eq=False)
class DrawItem(Stmt):
    """The dynamic tile scheduler: takes the number of the next free item from a counter that all blocks share."""

    target: Value
    counter: Expr
    total: Expr


@dataclass(frozen=True, eq=False)
class DrawTogether(Stmt):
    """All threads of a block get one number from that counter, through the word of shared memory at `address`."""

    target: Value
    counter: Expr
    draws: Expr
    """How many the whole launch makes."""
    address: Expr


@dataclass(frozen=True, eq=False)
class PostItem(PipelineStmt):
    """Writes an item's number into a slot of the scheduler's pipeline."""

    item: Expr


@dataclass(frozen=True, eq=False)
class ReadItem(PipelineStmt):
    target: Value
