"""Accesses to memory once they have byte addresses. Each says what one thread does."""

from dataclasses import dataclass

from turnout.dsl.ir.expressions import TRUE, Expr, Shape, Value
from turnout.dsl.ir.statements import Node, Stmt
from turnout.lowering.ir.values import Buffer, TensorMap
from turnout.lowering.targets.copy_atoms import CopyAtom, Space


@dataclass(frozen=True)
class Addresses(Node):
    """Where a thread's part of a tile lies, as vectors of `width` neighbours along `axis`.

    `address` and `mask` are tiles with one element for each vector. A vector whose mask is false is left alone.
    """

    address: Expr
    mask: Expr = TRUE
    axis: int = 0
    width: int = 1


@dataclass(frozen=True, eq=False)
class LoadVectors(Stmt):
    target: Value
    addresses: Addresses
    space: Space
    fill: Expr | None = None


@dataclass(frozen=True, eq=False)
class StoreVectors(Stmt):
    addresses: Addresses
    value: Expr
    space: Space
    add: bool = False


@dataclass(frozen=True)
class Edges(Node):
    """Positions along a row, counted from a thread's first element. None stands for an edge that is never reached."""

    start: Expr | None
    stop: Expr | None


@dataclass(frozen=True)
class Runs(Node):
    """Where a thread's runs of neighbours along `axis` lie, if they may be unaligned, or an edge may cut them.

    `address`, `mask` and `edges` have one element for each row. The address is that of the thread's first element.
    """

    address: Expr
    mask: Expr
    edges: Edges
    axis: int
    counts: Shape
    """How many rows a thread has along each other axis."""
    firsts: tuple[int, ...]
    """The position at which each run starts."""
    length: int
    width: int
    """The elements in an aligned vector. It divides a run's length."""
    shifts: tuple[int, ...]
    """The bytes by which the runs may start past an aligned address."""


@dataclass(frozen=True, eq=False)
class LoadSpans(Stmt):
    """Loads the aligned vectors that each run between the `readable` edges starts in, and `overhang` more words."""

    target: Value
    runs: Runs
    readable: Edges
    overhang: int
    fill: Expr


@dataclass(frozen=True, eq=False)
class Realign(Stmt):
    """Shifts each run out of its span. It loads the runs that have none, an element at a time."""

    target: Value
    spans: Value
    axis: int


@dataclass(frozen=True, eq=False)
class StoreRuns(Stmt):
    """Stores aligned vectors. Shifted ones are put together by groups of so many `lanes`, whose runs are neighbours."""

    runs: Runs
    value: Expr
    lane: Expr
    lanes: int


@dataclass(frozen=True, eq=False)
class CopyVectors(Stmt):
    """Starts copies of 16 bytes to shared memory, `counts` of them along each axis. A false mask brings zeros."""

    destination: Expr
    addresses: Addresses
    counts: Shape
    atom: CopyAtom


@dataclass(frozen=True, eq=False)
class LoadMatrices(Stmt):
    """ldmatrix, with an address for each block of 16 rows by 32 bytes: the blocks of one `step` along k, or all."""

    target: Value
    address: Expr
    atom: CopyAtom
    step: int | None = None
    permuted_k: bool = False


@dataclass(frozen=True, eq=False)
class StoreMatrices(Stmt):
    """stmatrix, with an address for each such block."""

    address: Expr
    atom: CopyAtom
    value: Expr


@dataclass(frozen=True, eq=False)
class TransposeMatrices(Stmt):
    """ldmatrix and then stmatrix, with two addresses for each of `counts` blocks of bytes."""

    origin: Expr
    destination: Expr
    counts: Shape


@dataclass(frozen=True, eq=False)
class StagePanel(Stmt):
    """stmatrix of one `panel` of a warpgroup's accumulator, into one of the `slots` that it has from `start` on."""

    buffer: Buffer
    start: Expr
    slots: int
    value: Expr
    panel: int
    atom: CopyAtom


@dataclass(frozen=True, eq=False)
class TmaStore(Stmt):
    """Starts TMA on one box at an address in shared memory, which it stores to a tensor, or adds to it."""

    tensor_map: TensorMap
    address: Expr
    coordinates: tuple[Expr, ...]
    add: bool = False
