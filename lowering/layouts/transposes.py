"""Where each lane points ldmatrix and stmatrix to transpose a tile of bytes.

ldmatrix transposes pairs of bytes, so a lane gets two rows of two columns from each matrix. From two matrices it then
picks four rows of one column, which is a word of the result. A warp moves 16 rows of 32 columns at a time.
"""

from turnout.dsl.core import Layout
from turnout.dsl.ir.expressions import substitute
from turnout.dsl.ir.statements import Block, replace_values
from turnout.lowering.ir.launch import TRANSPOSERS
from turnout.lowering.ir.machine import THREAD, Transpose, TransposeMatrices
from turnout.lowering.layouts import shared_layouts
from turnout.lowering.layouts.matmuls import TRANSPOSED_BLOCK
from turnout.lowering.layouts.shared_addresses import shared_address


def transposing(stmt: Transpose, before: Block) -> TransposeMatrices:
    """Named scalars are added to `before`."""
    buffer = stmt.buffer
    assert buffer.raw is not None
    k = shared_layouts.major_axis(buffer.layout, buffer.dtype)
    axes = (k, 1 - k)
    shape = tuple(shared_layouts.extents(buffer.layout)[axis] for axis in axes)
    down, across = (Layout(size // TRANSPOSED_BLOCK, TRANSPOSED_BLOCK) for size in shape)

    rows = (1, 2, 4, 8) if buffer.woven else (1, 4, 8, 2)
    read = [TRANSPOSERS.spread(dict(enumerate(rows)) | {5: 16}, down), TRANSPOSERS.spread({4: 16}, across)]
    origin = shared_address(buffer.raw, stmt.slot, axes, shape, read, before)

    # Eight even columns would meet in four groups of banks, so a matrix's last four rows take the odd ones.
    crossed = {THREAD: THREAD ^ (THREAD & 4) << 1}
    written = [TRANSPOSERS.spread({5: 16}, down), TRANSPOSERS.spread(dict(enumerate((2, 4, 8, 1, 16))), across)]
    scalars: Block = []
    destination = shared_address(buffer, stmt.slot, axes, shape, written, scalars)
    before += replace_values(scalars, crossed)
    return TransposeMatrices(origin, substitute(destination, crossed), (down.size, across.size), **stmt.at)
