"""How a tile is transposed for the matrix instructions of 8 and 32 bits, which take only operands that lie along k.

ldmatrix transposes pairs of bytes. From each matrix, a lane therefore gets two values of k for each of two neighbouring
columns. From two matrices it picks (prmt) the four values of k of one column, which make a word of an operand:

    matrix 0   k0 n0   k0 n1   k1 n0   k1 n1              even word   k0 n0   k1 n0   k8 n0   k9 n0
    matrix 1   k8 n0   k8 n1   k9 n0   k9 n1     prmt     odd word    k0 n1   k1 n1   k8 n1   k9 n1

That order of k is the one in which an accumulator's lanes hold their columns, so it suits a left operand that an
earlier product made. For any other, the lanes point at their rows in another order, and get k0 to k3.

For wgmma, two of the producer's warps store these words back to shared memory. For mma.sync they stay in registers.
Of a right operand, one instruction takes the even words and the next the odd ones. Of a left operand, the even words
take the place of rows 0 to 7, and the odd ones that of rows 8 to 15.

ldmatrix cannot transpose elements of 32 bits, so lanes load those one by one. The producer's store them back in fours.
"""

from turnout.dsl.core import Layout, concatenate
from turnout.dsl.ir.expressions import Expr, Shape, rearranged, substitute
from turnout.dsl.ir.statements import Block, replace_values
from turnout.lowering.ir.accesses import TransposeMatrices
from turnout.lowering.ir.launch import TRANSPOSERS
from turnout.lowering.ir.pipelines import Transpose
from turnout.lowering.ir.products import Fetch, TransposeBytes, TransposeWords
from turnout.lowering.ir.values import THREAD, Shared
from turnout.lowering.layouts import shared_layouts
from turnout.lowering.layouts.axis_layouts import LANE_DIGITS, AxisLayout, in_groups
from turnout.lowering.layouts.shared_addresses import shared_address
from turnout.lowering.targets.mma_atoms import FragmentLayout

TRANSPOSED_BLOCK = 32  # The producer transposes tiles in squares of this size.

# What such a pair of mma.sync takes as its right operand, and what it gives: four neighbouring columns to a lane.
PAIRED_B = FragmentLayout((16, 32), Layout(((4, 8), (4, 2, 2)), ((64, 2), (16, 256, 1))))
PAIRED_ACCUMULATOR = FragmentLayout((16, 16), Layout(((4, 8), (4, 2)), ((64, 1), (16, 8))))
# A transposed left operand. A lane holds two neighbouring rows of it, and so of the result.
PAIRED_A = FragmentLayout((16, 32), Layout(((4, 8), (4, 2, 2)), ((64, 2), (16, 1, 256))))
# A right operand of 32 bits that holds k in the order of an accumulator's columns.
PERMUTED_B = FragmentLayout((8, 8), Layout(((4, 8), 2), ((16, 1), 8)))


def _rows_of_k(permuted_k: bool) -> dict[int, int]:
    """The step along k of each of the low four bits of a lane's number."""
    return dict(enumerate((1, 2, 4, 8) if permuted_k else (1, 4, 8, 2)))


def _crossed(address: Expr, scalars: Block, before: Block) -> Expr:
    """The address, if the last four lanes of each matrix trade places with those of the next matrix.

    Without that, eight rows that are not neighbours would meet in only four groups of banks.
    """
    crossed = {THREAD: THREAD ^ ((THREAD & 4) << 1)}
    before += replace_values(scalars, crossed)
    return substitute(address, crossed)


def transposing_fetch(fetch: Fetch, view: Expr, slot: Expr, before: Block) -> Expr:
    """Where each lane points ldmatrix, for each block of 16 x 32 of an operand. `view` has k as its last axis."""
    tile, axes = rearranged(view)
    assert isinstance(tile, Shared)
    n, k = fetch.target.axis_layouts
    radices = n.threads.shape
    of_warps = [0 if digit < LANE_DIGITS else step for digit, step in enumerate(n.threads.stride)]
    of_lanes = _rows_of_k(fetch.permuted_k) | {4: 16}
    pointed = [
        AxisLayout(Layout(radices, of_warps), in_groups(n, 2).values),
        AxisLayout(Layout(radices, [of_lanes.get(digit, 0) for digit in range(len(radices))]), in_groups(k, 8).values),
    ]
    if fetch.permuted_k:
        return shared_address(tile.buffer, slot, axes, view.shape, pointed, before)
    scalars: Block = []
    return _crossed(shared_address(tile.buffer, slot, axes, view.shape, pointed, scalars), scalars, before)


def transposing_copy(stmt: Transpose, before: Block) -> TransposeMatrices:
    """The producer's way."""
    buffer = stmt.buffer
    k = shared_layouts.major_axis(buffer.layout, buffer.dtype)
    axes = (k, 1 - k)
    shape = tuple(shared_layouts.extents(buffer.layout)[axis] for axis in axes)
    return (_copy_of_bytes if buffer.dtype.bytes == 1 else _copy_of_words)(stmt, axes, shape, before)


def _blocks(shape: Shape) -> list[Layout]:
    return [Layout(size // TRANSPOSED_BLOCK, TRANSPOSED_BLOCK) for size in shape]


def _copy_of_bytes(stmt: Transpose, axes: tuple[int, int], shape: Shape, before: Block) -> TransposeBytes:
    """A warp moves 16 values of k for 32 columns at a time."""
    buffer = stmt.buffer
    assert buffer.raw is not None
    down, across = _blocks(shape)
    second_warp = {LANE_DIGITS: 16}

    read = [
        TRANSPOSERS.axis_layout(_rows_of_k(buffer.permuted_k) | second_warp, down),
        TRANSPOSERS.axis_layout({4: 16}, across),
    ]
    scalars: Block = []
    origin = shared_address(buffer.raw, stmt.slot, axes, shape, read, before if buffer.permuted_k else scalars)
    if not buffer.permuted_k:
        origin = _crossed(origin, scalars, before)

    written = [
        TRANSPOSERS.axis_layout(second_warp, down),
        TRANSPOSERS.axis_layout(dict(enumerate((2, 4, 8, 1, 16))), across),
    ]
    scalars = []
    destination = _crossed(shared_address(buffer, stmt.slot, axes, shape, written, scalars), scalars, before)
    return TransposeBytes(origin, destination, (down.size, across.size), buffer.permuted_k, **stmt.at)


def _copy_of_words(stmt: Transpose, axes: tuple[int, int], shape: Shape, before: Block) -> TransposeWords:
    """Each lane has one of 32 columns, and each warp four of every eight values of k."""
    buffer = stmt.buffer
    assert buffer.raw is not None
    down, across = Layout(shape[0] // 8, 8), _blocks(shape)[1]
    columns = TRANSPOSERS.axis_layout(TRANSPOSERS.strides(TRANSPOSERS.lanes, 1), across)
    of_warps, of_values = (1, 2) if buffer.permuted_k else (4, 1)
    read = TRANSPOSERS.axis_layout({LANE_DIGITS: of_warps}, concatenate(Layout(4, of_values), down))
    written = TRANSPOSERS.axis_layout({LANE_DIGITS: 4}, down)
    origin = shared_address(buffer.raw, stmt.slot, axes, shape, [read, columns], before)
    destination = shared_address(buffer, stmt.slot, axes, shape, [written, columns], before)
    return TransposeWords(origin, destination, (down.size, across.size), **stmt.at)
