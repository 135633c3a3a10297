"""Values with a place: the indices that every thread has, tiles in registers, and tiles in shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Literal

from turnout.dsl.core import Layout, Swizzle, SwizzledLayout, coalesce
from turnout.dsl.dtypes import DType, i32
from turnout.dsl.ir.expressions import ZERO, Apply, Const, Expr, Shape, Source, Value, as_expr
from turnout.dsl.ir.statements import Assign, Block, Tensor
from turnout.lowering.layouts.axis_layouts import AxisLayout
from turnout.lowering.layouts.register_layouts import thread_value_layout

THREAD = Value("thread", i32)
"""A thread's number within its role. Where several blocks share tiles, it counts on through all of them."""
GROUP = Value("group", i32)
"""Its warpgroup's number within its role."""
WARP_INDEX = Value("warp_index", i32)
BLOCK = Value("block", i32)
SHARED_BASE = Value("smem", i32)
"""The address at which the block's shared memory starts."""
BUILT_IN = (THREAD, GROUP, WARP_INDEX, BLOCK, SHARED_BASE)
IS_DEPENDENT = Value("is_dependent", i32)
"""The last parameter, on cards that have programmatic dependent launch: whether the launcher is using it."""


@dataclass(eq=False)
class Remarked(Value):
    """A scalar with a remark, such as what lies at that address, which the emitted code has as a comment."""

    remark: str = ""


@dataclass(eq=False)
class SlotOffset(Value):
    """A slot's number times a count of bytes. It is added to an address last, so the rest can be kept in registers."""


def define(block: Block, name: str, expr: Expr, remark: str = "") -> Expr:
    """Gives a scalar a name, by a statement at the end of the block. A tile or a plain number is left as it is."""
    if expr.shape or isinstance(expr, Const):
        return expr
    value = Remarked(name, expr.dtype, remark=remark) if remark else Value(name, expr.dtype)
    block.append(Assign(value, expr))
    return value


@dataclass(eq=False)
class Registers(Value):
    """A tile that threads hold, with a layout for each of its axes."""

    axis_layouts: tuple[AxisLayout, ...] = ()

    @property
    def counts(self) -> Shape:
        """The shape of one thread's part."""
        return counts_of(self)

    @property
    def place(self) -> str:
        return str(thread_value_layout(self.axis_layouts, self.shape)) if self.shape else ""


@dataclass(eq=False)
class Fragment(Registers):
    """An operand of mma.sync that ldmatrix fills. Its axes are (m, k) on side "A", and (n, k) on side "B"."""

    side: Side = "A"


Side = Literal["A", "B"]


def layouts_of(value: Expr) -> tuple[AxisLayout, ...]:
    return value.axis_layouts if isinstance(value, Registers) else ()


def counts_of(value: Expr) -> Shape:
    """How many values one thread holds along each axis."""
    return tuple(axis_layout.count for axis_layout in layouts_of(value))


def steps(shape: Shape, axis: int, values: Layout) -> Expr:
    """The part of a coordinate or an offset that is the same in every thread, and known before the kernel runs.

    It is a tile. For a thread's value number `n` along `axis`, it holds `values(n)`.
    """
    if values.size == 1:
        return ZERO
    return Apply("steps", (), i32, tuple(size if n == axis else 1 for n, size in enumerate(shape)), (axis, values))


@cache
def thread_offset(axis_layout: AxisLayout) -> Expr:
    """The coordinate of a thread's first value. Adding `steps` gives the coordinates of all its values."""
    return as_expr(coalesce(axis_layout.threads)(THREAD))


@dataclass(eq=False)
class Buffer:
    """Shared memory for `depth` tiles of one layout. The room for one tile is called a slot."""

    name: str
    dtype: DType
    layout: SwizzledLayout
    """From a tile's coordinates to its elements' offsets within a slot."""
    source: Source | None
    depth: int = 1
    asynchronous: bool = False
    """Whether a producer fills it or TMA reads it. Such a buffer has its own barriers."""
    pipelined: bool = False
    """Whether cp.async fills it some trips ahead, in a loop that orders all accesses to it."""
    only_runs_ahead: bool = False
    """Whether its tiles would go straight into registers, but for their depth. They then lie there as if they did."""
    raw: Buffer | None = None
    """If its tiles must be transposed on their way here, the buffer that they first land in."""
    permuted_k: bool = False
    """Whether each 16 elements along k lie in the order in which an accumulator's lanes hold them."""
    offset: int = 0
    """Where it starts in the block's shared memory, in bytes."""

    @property
    def alignment(self) -> int:
        """The bytes after which the swizzle's pattern repeats."""
        swizzle = self.byte_swizzle
        period = 1 << (swizzle.bits + swizzle.base + abs(swizzle.shift)) if swizzle.bits else 0
        return max(128, period)

    @property
    def byte_swizzle(self) -> Swizzle:
        """The layout's swizzle, for offsets in bytes."""
        swizzle = self.layout.swizzle
        return Swizzle(swizzle.bits, swizzle.base + self.dtype.bytes.bit_length() - 1, swizzle.shift)

    @property
    def slot_bytes(self) -> int:
        return round_up(int(self.layout.cosize) * self.dtype.bytes, self.alignment)

    @property
    def bytes(self) -> int:
        return self.depth * self.slot_bytes

    def overlaps(self, other: Buffer) -> bool:
        return self.offset < other.offset + other.bytes and other.offset < self.offset + self.bytes

    def __repr__(self) -> str:
        return self.name


def round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple


@dataclass(eq=False, kw_only=True)
class Shared(Value):
    """A tile in one slot of a buffer."""

    buffer: Buffer

    @staticmethod
    def of(buffer: Buffer, shape: Shape) -> Shared:
        return Shared(buffer.name, buffer.dtype, shape, shared=True, buffer=buffer)

    @property
    def place(self) -> str:
        return str(self.buffer.layout)


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor, which the launcher encodes for each call."""

    tensor: Tensor
    dimensions: tuple[int, ...]
    """The tensor's dimensions in the map's order, innermost first."""
    box: tuple[int, ...]
    """The elements that one instruction moves along each of those."""
    swizzle: int
    """The span of the swizzle in bytes, or 0 for none."""
    end: int | None = None
    """The dimension along which a box can stop short of the tensor's edge. That takes two more in the map."""
    folded: int | None = None
    """A dimension that is merged into those two, where the map would otherwise have too many."""

    def __repr__(self) -> str:
        return f"{self.tensor.name}{list(self.box)}"
