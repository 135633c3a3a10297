"""The matrix instructions, one row for each. As in CuTe, such a row is called an MMA atom.

An atom computes `C += A @ B.T`, with A of shape (m, k), B of (n, k) and C of (m, n). `select_atoms` puts one on each
matmul, and later passes ask it what they need to know.
"""

from dataclasses import dataclass, replace
from fractions import Fraction

from turnout.dsl.core import Layout
from turnout.dsl.dtypes import DType, f32, i32


@dataclass(frozen=True)
class FragmentLayout:
    """How one warp's registers hold a matrix: CuTe's layout from (lane, value) to a column-major index."""

    shape: tuple[int, int]
    layout: Layout


# In all of them, four neighbouring lanes share a row, and each of the four holds a few neighbouring columns:
#
#     columns    0 1 2 3 4 5 6 7
#     row 0      0 0 1 1 2 2 3 3     the lanes that hold an accumulator's first rows.
#     row 1      4 4 5 5 6 6 7 7     Row 8 is held by the same lanes as row 0.
ACCUMULATOR = FragmentLayout((16, 8), Layout(((4, 8), (2, 2)), ((32, 1), (16, 8))))
A_OF_32_BITS = FragmentLayout((16, 8), Layout(((4, 8), (2, 2)), ((16, 1), (8, 64))))
A_OF_16_BITS = FragmentLayout((16, 16), Layout(((4, 8), (2, 2, 2)), ((32, 1), (16, 8, 128))))
A_OF_8_BITS = FragmentLayout((16, 32), Layout(((4, 8), (4, 2, 2)), ((64, 1), (16, 8, 256))))
B_OF_32_BITS = FragmentLayout((8, 8), Layout(((4, 8), 2), ((8, 1), 32)))
B_OF_16_BITS = FragmentLayout((8, 16), Layout(((4, 8), (2, 2)), ((16, 1), (8, 64))))
B_OF_8_BITS = FragmentLayout((8, 32), Layout(((4, 8), (4, 2)), ((32, 1), (8, 128))))


@dataclass(frozen=True, kw_only=True)
class MmaAtom:
    instruction: str
    """PTX's name for it."""
    operand_kind: str
    operand_bits: int
    """It multiplies tiles whose dtypes are of this kind and width. Of an f32 it ignores the last 13 bits."""
    read_as: str | None = None
    """CuTe's type for the operands, if that is not their dtype's."""
    accumulator: DType
    shape: tuple[int, int, int]
    """m, n and k. Where n can vary, this is the least, and the others are its multiples up to `most_columns`."""
    most_columns: int
    wide_step: int = 8
    """From twice this many columns on, n must be a multiple of it."""
    warps: int
    """How many warps run one instruction together. They stand one below the other, and share its rows equally."""
    a: FragmentLayout
    """A left operand in registers. Every atom takes one there."""
    b: FragmentLayout | None
    """A right operand in registers, or None if the instruction reads its operands from shared memory itself."""
    c: FragmentLayout
    asynchronous: bool
    """Whether it runs on while the warps do other work, until they wait for it."""
    k_major_only: bool
    """Whether an operand in shared memory must be contiguous along k."""
    short_sums: bool
    """Whether it keeps fewer bits of a sum than f32 has, so that a long sum must be promoted into f32 in parts."""
    cute: str | None
    """Its operation in `cutlass.cute.nvgpu`, or in `emit/device`, with gaps that the emitter fills.

    With None, a mma.sync is spelled in PTX. CuTe has no operation for integers, nor for two kinds of FP8.
    """
    sass: str
    """How its opcode starts in a disassembly."""
    rate: int | Fraction
    """Its peak, as a multiple of the card's `tensor_operations`."""

    @property
    def k(self) -> int:
        return self.shape[2]

    @property
    def reads_shared(self) -> bool:
        return self.b is None

    def has_width(self, columns: int) -> bool:
        return columns < 2 * self.wide_step or columns % self.wide_step == 0

    def takes(self, dtype: DType) -> bool:
        return (dtype.kind, dtype.bits) == (self.operand_kind, self.operand_bits)

    def __repr__(self) -> str:
        m, n, k = self.shape
        return f"{self.instruction}.m{m}n{n if n == self.most_columns else 'N'}k{k}"


MMA_SYNC = MmaAtom(
    instruction="mma.sync",
    operand_kind="float",
    operand_bits=16,
    accumulator=f32,
    shape=(16, 8, 16),
    most_columns=8,
    warps=1,
    a=A_OF_16_BITS,
    b=B_OF_16_BITS,
    c=ACCUMULATOR,
    asynchronous=False,
    k_major_only=False,
    short_sums=False,
    cute="warp.MmaF16BF16Op({a}, {accumulator}, {shape})",
    sass="HMMA.16816",
    rate=1,
)
MMA_SYNC_IN_PTX = replace(MMA_SYNC, cute=None)
"""For cards with pairs of f32. CuTe's operation would keep the sums in such pairs, and a loop would then copy them."""
MMA_SYNC_FP8 = replace(
    MMA_SYNC,
    operand_bits=8,
    shape=(16, 8, 32),
    a=A_OF_8_BITS,
    b=B_OF_8_BITS,
    k_major_only=True,
    cute=None,
    sass="QMMA",
    rate=2,
)
MMA_SYNC_FP8_SHORT = replace(MMA_SYNC_FP8, short_sums=True)
"""The same instruction on Ada, whose tensor cores keep 13 bits of a sum, as Hopper's do."""
MMA_SYNC_INT8 = replace(MMA_SYNC_FP8, operand_kind="int", accumulator=i32, sass="IMMA")
MMA_SYNC_TF32 = replace(
    MMA_SYNC,
    operand_bits=32,
    read_as="TFloat32",
    shape=(16, 8, 8),
    a=A_OF_32_BITS,
    b=B_OF_32_BITS,
    k_major_only=True,
    cute="warp.MmaTF32Op({shape})",
    sass="HMMA.1688",
    rate=Fraction(1, 2),
)

WGMMA = MmaAtom(
    instruction="wgmma",
    operand_kind="float",
    operand_bits=16,
    accumulator=f32,
    shape=(64, 8, 16),
    most_columns=256,
    warps=4,
    a=A_OF_16_BITS,
    b=None,
    c=ACCUMULATOR,
    asynchronous=True,
    k_major_only=False,
    short_sums=False,
    cute="warpgroup.MmaF16BF16Op({a}, {accumulator}, {shape}, {a_source}, {a_major}, {b_major})",
    sass="HGMMA",
    rate=1,
)
WGMMA_FP8 = replace(
    WGMMA,
    operand_bits=8,
    shape=(64, 8, 32),
    a=A_OF_8_BITS,
    k_major_only=True,
    short_sums=True,
    cute="warpgroup.MmaF8Op({a}, {b}, {accumulator}, {shape}, {a_source}, {a_major}, {b_major})",
    sass="QGMMA",
    rate=2,
)
WGMMA_INT8 = replace(
    WGMMA_FP8,
    operand_kind="int",
    accumulator=i32,
    wide_step=16,
    short_sums=False,
    cute="warpgroup.MmaI8Op({a}, {b}, {accumulator}, {shape}, {a_source}, {a_major}, {b_major})",
    sass="IGMMA",
)
WGMMA_TF32 = replace(
    WGMMA,
    operand_bits=32,
    read_as="TFloat32",
    shape=(64, 8, 8),
    a=A_OF_32_BITS,
    k_major_only=True,
    cute="wgmma_of_tf32({shape}, {a_source})",
    rate=Fraction(1, 2),
)

WARP_ROWS = ACCUMULATOR.shape[0]
"""The rows of a product that one warp holds at a time, with every atom."""
GROUP_ROWS = WGMMA.shape[0]
"""The same for a warpgroup."""
