"""What the matrix instructions demand of a matmul's shapes, operands and layouts."""

from collections.abc import Sequence

from turnout.dsl.core import Layout, coalesce, composition
from turnout.dsl.dtypes import e4m3
from turnout.dsl.ir.expressions import ZERO, Expr, Shape, rearranged
from turnout.dsl.ir.statements import Matmul
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import GROUP, Shared, spreads_of
from turnout.lowering.layouts import shared_layouts
from turnout.lowering.layouts.axis_layouts import LANE_DIGITS, Spread, Threads

STEP = 16  # columns of A in one instruction
GROUP_ROWS, WGMMA_COLUMNS = 64, 256
TRANSPOSED_BLOCK = 32  # Tiles of bytes are transposed in squares of this size.


def has_fragments(launch: Launch, shape: Shape) -> bool:
    """Whether each warp's share is whole 16 x 16 blocks, which ldmatrix and stmatrix move within one block's memory."""
    plan = launch.schedule
    return plan.blocks == 1 and len(shape) == 2 and all(size % (16 * n) == 0 for size, n in zip(shape, plan.warps))


def fragment_spreads(launch: Launch, shape: Shape) -> tuple[Spread, ...]:
    """The accumulator of mma.sync."""
    return tuple(launch.threads.fragment(axis, size) for axis, size in enumerate(shape))


def accumulator_spreads(launch: Launch, shape: Shape) -> tuple[Spread, ...]:
    threads = launch.for_product(shape[0])
    return threads.fragment(0, shape[0]), threads.fragment(1, shape[1], blocked=launch.wgmma)


def is_accumulator(launch: Launch, tile: Expr) -> bool:
    """Whether a tile lies as the result of a wgmma would."""
    if not (launch.wgmma and len(tile.shape) == 2):
        return False
    down, across = launch.for_product(tile.shape[0]).warps
    whole = tile.shape[0] % (16 * down) == 0 and tile.shape[1] % (8 * across) == 0
    return whole and spreads_of(tile) == accumulator_spreads(launch, tile.shape)


def group_corner(launch: Launch, shape: Shape) -> tuple[Expr, Expr]:
    """The first row and column that a warpgroup holds of an accumulator."""
    down, across = launch.for_product(shape[0]).warps
    row, column = (GROUP, ZERO) if across == 1 else (GROUP % (down // 4), GROUP // (down // 4))
    return row * GROUP_ROWS, column * (shape[1] // across)


def operand_spreads(launch: Launch, shape: Shape) -> tuple[Spread, ...]:
    """An A operand in registers. Warps that stand side by side each need all its columns."""
    threads = launch.for_product(shape[0])
    return threads.fragment(0, shape[0]), threads.fragment(1, shape[1], shared_by_warps=False)


def shared_operand(operand: Expr, side: str) -> tuple[Shared, bool] | None:
    """The shared tile behind an operand, and whether its axes are the reverse of CuTe's: (m, k) or (n, k)."""
    tile, axes = rearranged(operand)
    return (tile, (axes == (0, 1)) == (side == "B")) if isinstance(tile, Shared) else None


def check(launch: Launch, product: Matmul) -> None:
    if fault := _shape_fault(launch, product) or _operand_fault(launch, product):
        raise launch.refuse(fault, product.source)


def _shape_fault(launch: Launch, product: Matmul) -> str | None:
    (m, n), k, warps = product.target.shape, product.a.shape[1], launch.for_product(product.a.shape[0]).warps
    instruction = "wgmma" if launch.wgmma else "mma.sync"
    rules = [("m", m, 16 * warps[0]), ("n", n, (8 if launch.wgmma else 16) * warps[1]), ("k", k, STEP)]
    if product.a.dtype is e4m3:
        if not launch.wgmma:
            return f"@ on e4m3 needs wgmma, so warps[0] must be a multiple of 4, and the schedule has warps={warps}"
        rules[-1] = ("k", k, 2 * STEP)
    for name, size, multiple in rules:
        if size % multiple:
            return (
                f"{instruction} cannot form a product of m={m}, n={n}, k={k} with warps={warps}: "
                f"{name} must be a multiple of {multiple}. Change the tile or the warps"
            )
    if launch.wgmma and n > WGMMA_COLUMNS * warps[1]:
        return f"wgmma gives a warpgroup at most {WGMMA_COLUMNS} columns, and n={n} with warps={warps} asks for more"
    return None


def _operand_fault(launch: Launch, product: Matmul) -> str | None:
    if not shared_operand(product.b, "B"):
        return "the right operand of @ must be in shared memory: use a tn.load directly, or wrap it in tn.shared"
    for side, operand in (("A", product.a), ("B", product.b)):
        if found := shared_operand(operand, side):
            buffer = found[0].buffer
            if len(found[0].shape) != 2:
                return f"an operand of @ must be loaded or shared as a matrix, and {buffer.name!r} is not"
            major = shared_layouts.major_axis(buffer.layout, buffer.dtype)
            if shared_layouts.run_along(buffer.layout, buffer.dtype, major) < 8:
                return f"the layout of {buffer.name!r}, {buffer.layout}, must keep aligned runs of 8 elements for @"
            if buffer.dtype is e4m3 and (major == 1) == found[1]:
                return (
                    f"@ reads an e4m3 operand only along k, and {buffer.name!r} lies the other way: the schedule "
                    "states its layout, or another @ reads it transposed. Load it once for each"
                )
            if launch.wgmma and not shared_layouts.as_panels(buffer.layout, buffer.dtype):
                usual = shared_layouts.default_layout(found[0].shape, buffer.dtype, major)
                return f"wgmma cannot read {buffer.name!r} in the layout {buffer.layout}; it reads ones like {usual}"
    return None


def b_operand_spreads(threads: Threads, shape: Shape) -> tuple[Spread, ...]:
    """A B operand of mma.sync, as (n, k). Lanes hold its rows as they hold A's, and warps share them as C's columns."""
    columns, depth = shape
    lanes = {digit: threads.fragment(0, 16, shared_by_warps=False).threads.stride[digit] for digit in threads.lanes}
    apart = 8 * threads.warps[1]
    rows = threads.spread(lanes | threads.strides(threads.warp_digits[1], 8), Layout(columns // apart, apart))
    return rows, threads.fragment(1, depth, shared_by_warps=False)


def moves_as_matrices(tile: Expr, view: Expr) -> bool:
    """Whether ldmatrix and stmatrix can move a tile to or from shared memory, four 8 x 8 matrices at a time."""
    if tile.dtype.bits != 16 or len(tile.shape) != 2 or shared_layouts.contiguity(view)[1] < 8:
        return False
    rows, columns = spreads_of(tile)
    lanes = (rows.threads.stride[:LANE_DIGITS], columns.threads.stride[:LANE_DIGITS])
    in_fragments = lanes == ((0, 0, 1, 2, 4), (2, 4, 0, 0, 0)) and columns.run == 2
    return in_fragments and rows.count % 2 == 0 and _is_even(rows.values, 1) and _is_even(columns.values, 2)


def _is_even(values: Layout, first: int) -> bool:
    """Whether the values pair up at a distance of `first`."""
    sizes = [size for size, _ in composition(values, Layout(values.size // first, first)).flat_modes]
    return bool(sizes[0] % 2 == 0)


def matrix_rows(spreads: Sequence[Spread], contiguous: int, by_columns: bool) -> list[Spread]:
    """Where each lane points ldmatrix or stmatrix, for each 2 x 2 group of a warp's 8 x 8 matrices.

    Eight lanes give a matrix's rows in memory. The next two lane bits choose the matrix: down first, or `by_columns`.
    """
    result = []
    for axis, spread in enumerate(spreads):
        strides, each = list(spread.threads.stride), 1 + axis  # A matrix holds one row value, and two column values.
        strides[:LANE_DIGITS] = (*((0, 0, 0) if axis == contiguous else (1, 2, 4)), 0, 0)
        strides[3 + (axis != by_columns)] = spread.values(each)
        groups = composition(spread.values, Layout(spread.count // (2 * each), 2 * each))
        result.append(Spread(Layout(spread.threads.shape, strides), coalesce(groups)))
    return result
