"""What lowering adds to the IR: tiles with a place, rings of shared buffers, and the statements that move them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property

from turnout.dsl.core import Layout, Swizzle, SwizzledLayout, coalesce
from turnout.dsl.dtypes import DType, i32
from turnout.dsl.ir.expressions import TRUE, ZERO, Apply, Expr, Shape, Source, Value, as_expr, values_in
from turnout.dsl.ir.statements import Box, Matmul, Node, Region, Share, Stmt, Tensor
from turnout.lowering.layouts.axis_layouts import Spread

# Indices that every role has. THREAD counts the role's own threads, through all the blocks that share tiles.
THREAD = Value("thread", i32)
GROUP = Value("group", i32)
WARP_INDEX = Value("warp_index", i32)
BLOCK = Value("block", i32)
SHARED_BASE = Value("smem", i32)


@dataclass(eq=False)
class Registers(Value):
    """A tile that threads hold."""

    spreads: tuple[Spread, ...] = ()

    @property
    def counts(self) -> Shape:
        """The shape of one thread's part."""
        return tuple(spread.count for spread in self.spreads)


@dataclass(eq=False)
class Fragment(Registers):
    """An operand of mma.sync that ldmatrix fills: (m, k) on side "A", and (n, k) on side "B"."""

    side: str = "A"


def spreads_of(value: Expr) -> tuple[Spread, ...]:
    return value.spreads if isinstance(value, Registers) else ()


def steps(shape: Shape, axis: int, values: Layout) -> Expr:
    """The static part of a coordinate or an offset: `values` of a thread's index along one axis."""
    if values.size == 1:
        return ZERO
    return Apply("steps", (), i32, tuple(size if n == axis else 1 for n, size in enumerate(shape)), (axis, values))


@cache
def thread_offset(spread: Spread) -> Expr:
    """The coordinate of a thread's first value."""
    return as_expr(coalesce(spread.threads)(THREAD))


@dataclass(eq=False)
class Buffer:
    """Shared memory for `depth` tiles of one layout."""

    name: str
    dtype: DType
    layout: SwizzledLayout  # from a tile's coordinates to elements
    source: Source | None
    depth: int = 1
    asynchronous: bool = False  # A producer fills it or TMA reads it, so it is guarded apart and shares no memory.
    pipelined: bool = False  # cp.async fills it ahead of a loop, which orders its own accesses.
    raw: Buffer | None = None  # where its tiles land, if they must be transposed on their way here
    woven: bool = False  # Along k, each 16 elements lie in the order in which an accumulator's lanes hold them.
    offset: int = 0

    @property
    def alignment(self) -> int:
        """The period of the swizzle, in bytes."""
        swizzle = self.byte_swizzle
        return max(128, 1 << (swizzle.bits + swizzle.base + abs(swizzle.shift)) if swizzle.bits else 0)

    @property
    def byte_swizzle(self) -> Swizzle:
        swizzle = self.layout.swizzle
        return Swizzle(swizzle.bits, swizzle.base + self.dtype.bytes.bit_length() - 1, swizzle.shift)

    @property
    def slot_bytes(self) -> int:
        return int(-(-self.layout.cosize * self.dtype.bytes // self.alignment) * self.alignment)

    @property
    def bytes(self) -> int:
        return self.depth * self.slot_bytes

    def overlaps(self, other: Buffer) -> bool:
        return self.offset < other.offset + other.bytes and other.offset < self.offset + self.bytes

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, kw_only=True)
class Shared(Value):
    """A tile in one slot of a buffer."""

    buffer: Buffer


@dataclass(eq=False)
class Ring:
    """Buffers that are filled and released together, slot by slot.

    The engine says who fills them: the producer, by "tma" or by cp.async ("copy"); the warps that "transpose" what the
    `raw` ring brings; or the compute warps, by cp.async, "ahead" of the trip or just "here".
    """

    name: str
    depth: int
    engine: str
    raw: Ring | None = None
    writers: int = 1  # arrivals that fill a slot
    readers: int = 0  # arrivals that release it
    multicast: bool = False
    offset: int = 0  # of its barriers: `depth` full ones, then `depth` empty ones

    @property
    def has_barriers(self) -> bool:
        return self.engine not in ("ahead", "here")

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor. `dimensions` orders the tensor's, innermost first.

    Boxes can stop short along `end`, which takes two more dimensions. To make room, one may be `folded` into those.
    """

    tensor: Tensor
    dimensions: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    end: int | None = None
    folded: int | None = None

    def __repr__(self) -> str:
        return f"{self.tensor.name}{list(self.box)}"


@dataclass(frozen=True)
class Addresses(Node):
    """Each thread's accesses to a tile: `width` neighbours along `axis` at a time, at a byte address, if `mask`."""

    address: Expr
    mask: Expr = TRUE
    axis: int = 0
    width: int = 1


@dataclass(frozen=True, eq=False)
class Lift(Stmt):
    """Loads into shared memory, before it is decided who starts them and when."""

    target: tuple[Shared, ...]
    ring: Ring
    boxes: tuple[Box, ...]


@dataclass(frozen=True, eq=False)
class Bind(Stmt):
    """Names the tiles that lie in one slot of their buffers."""

    target: tuple[Shared, ...]
    slot: Expr


@dataclass(frozen=True, eq=False)
class ShareInto(Share):
    """A `Share` whose buffer has several slots, which it fills in turn."""

    slot: Expr


@dataclass(frozen=True, eq=False)
class Read(Stmt):
    """From a shared tile, perhaps rearranged, into registers."""

    target: Value
    value: Expr


@dataclass(frozen=True, eq=False)
class Shuffle(Stmt):
    """Folds the values of the lanes that differ in some bits."""

    target: Value
    op: str
    value: Expr
    bits: tuple[int, ...]


Level = int | tuple[int, ...]
"""Some digits of a coordinate: a count of a thread's own values, or the masks of lane bits."""


@dataclass(frozen=True, eq=False)
class ScanStep(Stmt):
    """A part of a `Scan`, with its fields."""

    target: tuple[Value, ...]
    values: tuple[Expr, ...]
    axis: int
    combine: tuple[Expr, ...]
    reverse: bool


@dataclass(frozen=True, eq=False)
class ScanRuns(ScanStep):
    """Scans each run of the axis that one warp holds. Any targets after the prefixes take the runs' totals."""

    levels: tuple[Level, ...]


@dataclass(frozen=True, eq=False)
class CarryIn(ScanStep):
    """Folds the totals of the earlier runs into each run's prefixes. A thread's runs lie at `first + steps`."""

    totals: tuple[Expr, ...]
    first: Expr
    steps: Layout


@dataclass(frozen=True, eq=False)
class Pool(Stmt):
    """Each group of `lanes` neighbours pools its addresses, so that all have the first of each, then the second..."""

    target: Value
    value: Value
    lanes: int


@dataclass(frozen=True, eq=False)
class Vote(Stmt):
    """Whether any element that a warp holds is true."""

    target: Value
    value: Expr


@dataclass(frozen=True, eq=False)
class Fill(Stmt):
    """Starts cp.async into a slot. Unless `wanted`, it reads nothing. A `steady` one is ordered by its own loop."""

    buffer: Buffer
    slot: Expr
    box: Box
    wanted: Expr = TRUE
    steady: bool = False
    by_producer: bool = False


@dataclass(frozen=True, eq=False)
class Commit(Stmt):
    """Closes a group of cp.async copies."""


@dataclass(frozen=True, eq=False)
class AwaitCopies(Stmt):
    pending: int


@dataclass(frozen=True, eq=False)
class Barrier(Stmt):
    """All compute threads meet, in all the blocks that share tiles."""


@dataclass(frozen=True, eq=False)
class Fetch(Stmt):
    """ldmatrix: 16 columns of a matmul's operand, from shared memory into its fragment."""

    target: Fragment
    operand: Expr
    step: int


@dataclass(frozen=True, eq=False)
class Mma(Stmt):
    """mma.sync: adds the product of 16 columns of two fragments."""

    target: Value
    a: Value
    b: Value
    step: int

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        return (self.a, self.b, self.target)


@dataclass(frozen=True, eq=False, kw_only=True)
class MatmulSlice(Matmul):
    """wgmma for a part of a product: some of each warpgroup's `columns`, summed over some `terms` along k."""

    columns: range
    terms: range

    @property
    def groups_across(self) -> int:
        """The warpgroups that stand side by side."""
        return self.target.shape[1] // len(self.columns)

    @property
    def result_shape(self) -> Shape:
        return self.a.shape[0], len(self.columns) * self.groups_across


@dataclass(frozen=True, eq=False)
class Promote(Stmt):
    """`target = target * factor + part` in f32, for the columns of each warpgroup that start at `first_column`."""

    target: Value
    part: Value
    first_column: int = 0
    factor: Expr | None = None

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        return (self.target, self.part, *(values_in(self.factor) if self.factor else ()))


@dataclass(frozen=True, eq=False)
class Unweave(Stmt):
    """Trades bytes between lanes, from an accumulator's order to that of an 8-bit left operand."""

    target: Value
    value: Value


@dataclass(frozen=True, eq=False)
class Transpose(Stmt):
    """Moves a tile of bytes from a slot of `buffer.raw` to the same slot of `buffer`."""

    buffer: Buffer
    slot: Expr


@dataclass(frozen=True, eq=False)
class AwaitMatmuls(Stmt):
    pending: int


@dataclass(frozen=True, eq=False)
class Turn(Stmt):
    """Waits for this warpgroup's turn on the tensor cores, or passes it on."""

    take: bool


@dataclass(frozen=True, eq=False)
class RingStmt(Stmt):
    """`count` is how many times this role has gone through the ring's slots."""

    ring: Ring
    count: Expr


@dataclass(frozen=True, eq=False)
class Acquire(RingStmt):
    """The producer waits until a slot is free."""


@dataclass(frozen=True, eq=False)
class Expect(RingStmt):
    """It announces the bytes that TMA will fill the slot with."""

    bytes: int


@dataclass(frozen=True, eq=False)
class Publish(RingStmt):
    """Each thread that fills a slot says when its part has landed."""


@dataclass(frozen=True, eq=False)
class TmaLoad(RingStmt):
    tensor_map: TensorMap
    buffer: Buffer
    offset: Expr  # bytes into the slot
    coordinates: tuple[Expr, ...]
    multicast: Expr | None = None  # a mask of blocks


@dataclass(frozen=True, eq=False)
class Await(RingStmt):
    """A consumer waits until a slot is full."""


@dataclass(frozen=True, eq=False)
class Release(RingStmt):
    """A consumer is done with a slot: one thread says so for a warpgroup, or `every_thread` for itself."""

    every_thread: bool = False


@dataclass(frozen=True, eq=False)
class TmaStore(Stmt):
    """An accumulator leaves through shared memory, a warpgroup's panel at a time."""

    tensor_map: TensorMap
    buffer: Buffer
    coordinates: tuple[Expr, ...]
    value: Expr
    repeated: bool = False  # An earlier trip's may write the same elements, so it must land first.


@dataclass(frozen=True, eq=False)
class AwaitStaging(Stmt):
    """A warpgroup waits until TMA has read all that it staged."""


@dataclass(frozen=True, eq=False)
class TmaAdd(Stmt):
    """Once a warpgroup has staged its part of a tile, adds that to a tensor. Each box is an offset, and its corner."""

    tensor_map: TensorMap
    tile: Shared
    boxes: tuple[tuple[Expr, tuple[Expr, ...]], ...]


@dataclass(frozen=True, eq=False)
class LoadVectors(Stmt):
    target: Value
    addresses: Addresses
    space: str  # "gmem" or "smem"
    fill: Expr | None = None


@dataclass(frozen=True, eq=False)
class StoreVectors(Stmt):
    addresses: Addresses
    value: Expr
    space: str
    add: bool = False


@dataclass(frozen=True, eq=False)
class LoadMatrices(Stmt):
    """ldmatrix, at an address for each 16 x 16 block: of one `step` of 16 columns, or of all."""

    target: Value
    address: Expr
    transposed: bool
    step: int | None = None


@dataclass(frozen=True, eq=False)
class StoreMatrices(Stmt):
    address: Expr
    transposed: bool
    value: Expr


@dataclass(frozen=True, eq=False)
class TransposeMatrices(Stmt):
    """ldmatrix, then stmatrix, at two addresses for each block of 16 x 32 bytes."""

    origin: Expr
    destination: Expr
    counts: Shape


@dataclass(frozen=True, eq=False)
class CopyVectors(Stmt):
    """cp.async of 16 bytes, `counts` times along each axis. Where the mask is false, zeros arrive."""

    destination: Expr
    addresses: Addresses
    counts: Shape


@dataclass(frozen=True, eq=False)
class Role(Region):
    """What some of a block's warps do: "produce", "transpose" or "compute"."""

    name: str
    threads: range  # their numbers in the block


@dataclass(frozen=True, eq=False)
class Items(Region):
    """Runs the body for each of a block's work items, numbered below `total`."""

    target: Value
    total: Expr
