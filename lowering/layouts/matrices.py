"""Which tiles ldmatrix and stmatrix can move, and where each lane points them.

They move four matrices at a time, each of 8 rows by 16 bytes. Eight lanes give the addresses of one matrix's rows, and
afterwards each lane holds one word of each matrix, as the matrix instructions want it.
"""

from turnout.dsl.core import Layout, composition
from turnout.dsl.dtypes import DType
from turnout.dsl.ir.expressions import Expr, Shape
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.values import Fragment, layouts_of
from turnout.lowering.layouts import shared_layouts
from turnout.lowering.layouts.axis_layouts import LANE_DIGITS, AxisLayout, in_groups
from turnout.lowering.targets.copy_atoms import CopyAtom, Space
from turnout.lowering.targets.limits import VECTOR_BYTES, WORD_BYTES


def is_whole_blocks(launch: Launch, shape: Shape) -> bool:
    """Whether each warp's share of a tile is whole blocks of 16 x 16, which all lie in its own block's memory."""
    plan = launch.schedule
    return plan.blocks == 1 and len(shape) == 2 and all(size % (16 * n) == 0 for size, n in zip(shape, plan.warps))


def matrix_atom(launch: Launch, tile: Expr, view: Expr, source: Space, destination: Space) -> CopyAtom | None:
    """The atom that moves a register tile to or from a view of shared memory, if its layout allows one."""
    if tile.dtype.kind == "bool" or tile.dtype.bytes > WORD_BYTES or len(tile.shape) != 2:
        return None
    contiguous, run = shared_layouts.contiguity(view)
    turned = is_turned(tile) and (destination == "registers" or tile.dtype.bits == 16)
    transposes = contiguous == (1 if turned else 0)
    if run * tile.dtype.bytes < VECTOR_BYTES or not (turned or _lies_as_matrices(layouts_of(tile), tile.dtype)):
        return None
    if transposes and tile.dtype.bits != 16:  # Only a matmul can do with the order that this would give.
        return None
    return launch.target.copy_atom(source, destination, "warp", tile.dtype.bits, transposes)


def is_turned(tile: Expr) -> bool:
    """Whether it is its transpose that lies as matrices, as with a right operand of shape (k, n)."""
    return _lies_as_matrices(layouts_of(tile)[::-1], tile.dtype)


def _lies_as_matrices(axis_layouts: tuple[AxisLayout, ...], dtype: DType) -> bool:
    rows, columns = axis_layouts
    word = WORD_BYTES // dtype.bytes
    lanes = (rows.threads.stride[:LANE_DIGITS], columns.threads.stride[:LANE_DIGITS])
    if lanes != ((0, 0, 1, 2, 4), (word, 2 * word, 0, 0, 0)) or columns.run != word:
        return False
    return rows.count % 2 == 0 and _comes_in_pairs(rows.values, 1) and _comes_in_pairs(columns.values, word)


def _comes_in_pairs(values: Layout, each: int) -> bool:
    """Whether a thread's matrices along an axis, of which each has so many of its values, come two by two."""
    matrices = composition(values, Layout(values.size // each, each))
    return bool(matrices.flat_modes[0][0] % 2 == 0)


def pointed_rows(tile: Expr, contiguous: int, is_stored: bool = False) -> list[AxisLayout]:
    """The element that each lane points at, for each group of 2 x 2 of its warp's matrices.

    A lane's lowest three bits choose a row of a matrix, as it lies in memory. The other two choose the matrix. Those of
    a right operand are counted along k first. So are words that are stored, since they most likely come from an
    accumulator, whose registers lie in that order. All others are counted down the rows first.

    Words that must be transposed are loaded one by one, so there each of a lane's own elements has its address.
    """
    along = 0 if is_turned(tile) else 1  # the axis of a word's elements
    if tile.dtype.bytes == WORD_BYTES and contiguous != along:
        return list(layouts_of(tile))
    k_first = (isinstance(tile, Fragment) and tile.side == "B") or (is_stored and tile.dtype.bytes == WORD_BYTES)
    result = []
    for axis, axis_layout in enumerate(layouts_of(tile)):
        each = WORD_BYTES // tile.dtype.bytes if axis == along else 1  # a thread's values in one matrix
        strides = list(axis_layout.threads.stride)
        strides[:3] = (0, 0, 0) if axis == contiguous else (1, 2, 4)
        to_next = axis_layout.values(each)
        strides[3:LANE_DIGITS] = (to_next, 0) if (axis == along) == k_first else (0, to_next)
        result.append(AxisLayout(Layout(axis_layout.threads.shape, strides), in_groups(axis_layout, 2 * each).values))
    return result
