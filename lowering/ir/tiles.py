"""Statements on whole tiles that lowering adds to those of the traced kernel."""

import math
from dataclasses import dataclass

from turnout.dsl.core import Layout
from turnout.dsl.ir.expressions import Expr, Value
from turnout.dsl.ir.statements import Node, Random, Share, Stmt
from turnout.lowering.ir.values import Buffer, Shared, TensorMap, layouts_of
from turnout.lowering.targets.copy_atoms import CopyAtom


@dataclass(frozen=True, eq=False)
class ShareInto(Share):
    """A `Share` whose buffer has several slots, which it fills in turn."""

    slot: Expr


@dataclass(frozen=True, eq=False)
class Read(Stmt):
    """Copies a shared tile, perhaps rearranged, into registers."""

    target: Value
    value: Expr


@dataclass(frozen=True, eq=False)
class ReadAt(Read):
    """Copies some elements of it. `indices` means what it does in a `Lookup`."""

    indices: tuple[Expr | int, ...]


@dataclass(frozen=True, eq=False)
class Exchange(Stmt):
    """The same tile in another layout. `expand_regroups` finds it a way there."""

    target: Value
    value: Expr
    reason: str
    field: str | None = None
    """Which operand it is, where the statement that needs it could read the same tile as another too."""


@dataclass(frozen=True, eq=False)
class Pick(Stmt):
    """Each of a thread's values is one that it, or another lane of its warp, holds of the `values`."""

    target: Value
    values: tuple[Expr, ...]
    numbers: tuple[int, ...]
    """For each value of the target, which of a thread's values it is, counted through all the tiles."""
    partners: tuple[int, ...] = ()
    """And whose, if not the thread's own: that of lane `lane & kept ^ partner`."""
    kept: int = 31


@dataclass(frozen=True, eq=False)
class Draw(Random):
    """Each `run` neighbours along one axis have their bits from one call of the generator."""

    axis: int
    run: int

    @property
    def served(self) -> int:
        """How many of a thread's values share a call, once the tile has a layout."""
        return math.gcd(self.run, layouts_of(self.target)[self.axis].run) if self.target.shape else 1


@dataclass(frozen=True, eq=False)
class Shuffle(Stmt):
    """Folds together the values of the lanes whose numbers differ only in these `bits`."""

    target: Value
    op: str
    value: Expr
    bits: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Vote(Stmt):
    """Whether any element that a warp holds is true."""

    target: Value
    value: Expr


@dataclass(frozen=True, eq=False)
class Pool(Stmt):
    """Each group of `lanes` neighbours pools the addresses that they worked out, so that each of them has all.

    In the result, the first address of every lane comes first, then the second of every lane, and so on.
    """

    target: Value
    value: Value
    lanes: int


Level = int | tuple[int, ...]
"""Some neighbouring digits of a coordinate: a count of a thread's own values, or the masks of some lane bits."""


@dataclass(frozen=True, eq=False)
class ScanStep(Stmt):
    """A part of a `Scan`. These fields mean what they do there."""

    target: tuple[Value, ...]
    values: tuple[Expr, ...]
    axis: int
    combine: tuple[Expr, ...]
    reverse: bool


@dataclass(frozen=True, eq=False)
class ScanRuns(ScanStep):
    """Scans each run of the axis that lies within one warp. Any targets after the prefixes take the runs' totals."""

    levels: tuple[Level, ...]


@dataclass(frozen=True, eq=False)
class FoldRuns(ScanRuns):
    """The same, with only the totals as targets."""


@dataclass(frozen=True, eq=False)
class CarryIn(ScanStep):
    """Folds the totals of the earlier runs into each run's prefixes. A thread's runs are numbers `first + steps`."""

    totals: tuple[Expr, ...]
    first: Expr
    steps: Layout


@dataclass(frozen=True, eq=False)
class StagedStore(Stmt):
    """Stores an accumulator through shared memory, from where TMA takes it. `expand_staging` spells it out."""

    atom: CopyAtom
    tensor_map: TensorMap
    buffer: Buffer
    coordinates: tuple[Expr, ...]
    value: Expr
    repeated: bool = False
    """Whether an earlier trip's store may write the same elements, and so must land first."""


@dataclass(frozen=True)
class StagedBox(Node):
    """A part of a staged tile that one TMA instruction moves."""

    offset: Expr
    """Bytes from the start of the buffer."""
    coordinates: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class AwaitStaging(Stmt):
    """A warpgroup waits until TMA has read all that it staged, so that it may write the buffer again."""


@dataclass(frozen=True, eq=False)
class StagedAdd(Stmt):
    """Has TMA add a warpgroup's part of a shared tile to a tensor."""

    tensor_map: TensorMap
    tile: Shared
    boxes: tuple[StagedBox, ...]
