"""The layouts of a matmul's result and operands, and what its atom demands of its shapes."""

from typing import NamedTuple

from turnout.dsl.dtypes import DType
from turnout.dsl.ir.expressions import ZERO, Expr, Shape, rearranged
from turnout.dsl.ir.statements import Matmul
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.products import Product
from turnout.lowering.ir.values import GROUP, Registers, Shared, Side, layouts_of
from turnout.lowering.layouts import shared_layouts
from turnout.lowering.layouts.axis_layouts import LANE_DIGITS, AxisLayout
from turnout.lowering.layouts.transposes import PAIRED_A, PAIRED_ACCUMULATOR, PAIRED_B, PERMUTED_B
from turnout.lowering.targets.copy_atoms import CopyAtom
from turnout.lowering.targets.limits import VECTOR_BYTES
from turnout.lowering.targets.mma_atoms import ACCUMULATOR, GROUP_ROWS, WARP_ROWS, FragmentLayout


class SharedOperand(NamedTuple):
    """An operand that lies in shared memory."""

    tile: Shared
    is_reversed: bool
    """Whether the tile's axes are the reverse of the atom's, which are (m, k) for A and (n, k) for B."""

    @property
    def is_k_major(self) -> bool:
        buffer = self.tile.buffer
        return (shared_layouts.major_axis(buffer.layout, buffer.dtype) == 1) != self.is_reversed


def operands(product: Matmul) -> dict[Side, Expr]:
    return {"A": product.a, "B": product.b}


def shared_operand(product: Matmul, side: Side) -> SharedOperand | None:
    tile, axes = rearranged(operands(product)[side])
    if not isinstance(tile, Shared):
        return None
    return SharedOperand(tile, is_reversed=(axes == (0, 1)) == (side == "B"))


def fetch_atom(launch: Launch, dtype: DType, transposes: bool) -> CopyAtom | None:
    """What brings an operand from shared memory into the registers of a warp."""
    return launch.target.copy_atom("shared", "registers", "warp", dtype.bits, transposes)


def is_transposed_on_fetch(product: Product, side: Side) -> bool:
    """Whether an operand lies across k in shared memory, although its atom wants it along k."""
    operand = shared_operand(product, side)
    return product.atom.k_major_only and operand is not None and not operand.is_k_major


def is_paired(product: Product, side: Side | None = None) -> bool:
    """Whether that operand, or either, is bytes that ldmatrix transposes. A lane then has pairs of rows or columns."""
    sides = [side] if side else operands(product)
    return product.atom.operand_bits == 8 and any(is_transposed_on_fetch(product, each) for each in sides)


def accumulator_layouts(launch: Launch, shape: Shape, matrix: FragmentLayout = ACCUMULATOR) -> tuple[AxisLayout, ...]:
    threads = launch.for_product(shape[0])
    rows = threads.fragment(matrix, 0, shape[0], shared_by=0)
    columns = threads.fragment(matrix, 1, shape[1], shared_by=1, blocked=launch.in_warpgroups)
    return rows, columns


def result_layouts(launch: Launch, product: Product) -> tuple[AxisLayout, ...]:
    matrix = PAIRED_ACCUMULATOR if is_paired(product, "B") else product.atom.c
    rows, columns = accumulator_layouts(launch, product.target.shape, matrix)
    if is_paired(product, "A"):
        rows, _ = left_operand_layouts(launch, product.a.shape, PAIRED_A)
    return rows, columns


def left_operand_layouts(launch: Launch, shape: Shape, matrix: FragmentLayout) -> tuple[AxisLayout, ...]:
    """A left operand in registers, as (m, k). Warps that stand side by side each need all its columns."""
    threads = launch.for_product(shape[0])
    return threads.fragment(matrix, 0, shape[0], shared_by=0), threads.fragment(matrix, 1, shape[1], shared_by=None)


def fragment_layouts(launch: Launch, product: Product, side: Side) -> tuple[AxisLayout, ...]:
    """An operand as mma.sync takes it: (m, k) on the left, and (n, k) on the right."""
    if side == "B":
        return _right_operand_layouts(launch, product)
    return left_operand_layouts(launch, product.a.shape, PAIRED_A if is_paired(product, "A") else product.atom.a)


def _right_operand_layouts(launch: Launch, product: Product) -> tuple[AxisLayout, ...]:
    """Warps share its rows out as they do the columns of the result."""
    matrix = product.atom.b
    if is_paired(product, "B"):
        matrix = PAIRED_B
    elif product.permuted_k and is_transposed_on_fetch(product, "B"):
        matrix = PERMUTED_B
    assert matrix is not None
    threads = launch.for_product(product.target.shape[0])
    k, n = product.b.shape
    rows = threads.fragment(matrix, 0, n, shared_by=1, blocked=launch.in_warpgroups)
    return rows, threads.fragment(matrix, 1, k, shared_by=None)


Layouts = tuple[AxisLayout, ...]


def register_operands(launch: Launch, product: Product) -> dict[Side, list[Layouts]]:
    """For each operand that lies in registers, the layouts that it may have, with the cheapest first.

    A left operand is usually made from an accumulator, so it may always lie as one. For 8 and 32 bits that is not
    what the atom wants, and `permute_k` makes up the difference.
    """
    options: dict[Side, list[Layouts]] = {}
    if not shared_operand(product, "A"):
        matrices = (product.atom.a, product.atom.c)
        options["A"] = [left_operand_layouts(launch, product.a.shape, matrix) for matrix in matrices]
    if not shared_operand(product, "B"):
        options["B"] = [_right_operand_layouts(launch, product)[::-1]]
    return options


def holds_k_as_the_atom_does(launch: Launch, product: Product) -> bool:
    """Whether the left operand needs no permuting. One of 8 or 32 bits that lies as an accumulator does."""
    if not isinstance(product.a, Registers):
        return True
    return product.a.axis_layouts == left_operand_layouts(launch, product.a.shape, product.atom.a)


def lies_in_warpgroups(launch: Launch, tile: Expr) -> bool:
    """Whether a tile lies as an accumulator, of which each warpgroup holds whole blocks that TMA could store."""
    return lies_in_their_blocks(launch, tile) and layouts_of(tile) == accumulator_layouts(launch, tile.shape)


def lies_in_their_blocks(launch: Launch, tile: Expr) -> bool:
    """Whether each warpgroup holds those same blocks, whichever lanes have which columns."""
    if not (launch.in_warpgroups and len(tile.shape) == 2 and isinstance(tile, Registers)):
        return False
    warps = launch.for_product(tile.shape[0]).warps
    if any(size % (each * count) for size, each, count in zip(tile.shape, ACCUMULATOR.shape, warps)):
        return False
    (rows, columns), (usual_rows, usual_columns) = layouts_of(tile), accumulator_layouts(launch, tile.shape)
    return rows == usual_rows and columns.threads.stride[LANE_DIGITS:] == usual_columns.threads.stride[LANE_DIGITS:]


def group_corner(launch: Launch, shape: Shape) -> tuple[Expr, Expr]:
    """The first row and the first column that a warpgroup holds of such a tile."""
    down, across = launch.for_product(shape[0]).warps
    if across == 1:
        return GROUP * GROUP_ROWS, ZERO
    groups_down = down * WARP_ROWS // GROUP_ROWS
    return GROUP % groups_down * GROUP_ROWS, GROUP // groups_down * (shape[1] // across)


def check(launch: Launch, product: Product) -> None:
    """Refuses a product that its atom cannot form."""
    faults = (_shape_fault(launch, product), *(_operand_fault(launch, product, side) for side in operands(product)))
    for fault in filter(None, faults):
        raise launch.refuse(fault, product.source)


def _shape_fault(launch: Launch, product: Product) -> str | None:
    atom = product.atom
    m, n = product.target.shape
    k = product.a.shape[1]
    warps = launch.for_product(m).warps
    columns = atom.shape[1] if atom.reads_shared else 2 * atom.shape[1]  # One ldmatrix serves two instructions.
    for name, size, multiple in (("m", m, WARP_ROWS * warps[0]), ("n", n, columns * warps[1]), ("k", k, atom.k)):
        if size % multiple:
            return (
                f"{atom.instruction} cannot form a product of m={m}, n={n}, k={k} with warps={warps}: "
                f"{name} must be a multiple of {multiple}. Change the tile or the warps"
            )
    if atom.reads_shared and n > atom.most_columns * warps[1]:
        return (
            f"{atom.instruction} gives a warpgroup at most {atom.most_columns} columns, and n={n} with warps={warps} "
            "asks for more"
        )
    if not atom.has_width(n // warps[1]):
        return (
            f"{atom.instruction} of {product.a.dtype} gives a warpgroup 8 or 24 columns, or a multiple of "
            f"{atom.wide_step}, and n={n} with warps={warps} asks for {n // warps[1]}. Change the tile or the warps"
        )
    return None


def _operand_fault(launch: Launch, product: Product, side: Side) -> str | None:
    atom, operand = product.atom, shared_operand(product, side)
    if operand is None:
        return None
    buffer = operand.tile.buffer
    if len(operand.tile.shape) != 2:
        return f"an operand of @ must be loaded or shared as a matrix, and {buffer.name!r} is not"
    major = shared_layouts.major_axis(buffer.layout, buffer.dtype)
    run = VECTOR_BYTES // buffer.dtype.bytes
    if shared_layouts.run_along(buffer.layout, buffer.dtype, major) < run:
        return f"the layout of {buffer.name!r}, {buffer.layout}, must keep aligned runs of {run} elements for @"
    if atom.k_major_only and not operand.is_k_major and not may_lie_across_k(launch, product, side):
        return (
            f"@ reads an {buffer.dtype} operand only along k, and {buffer.name!r} lies the other way in the layout "
            "that the schedule states"
        )
    if atom.reads_shared and not shared_layouts.as_panels(buffer.layout, buffer.dtype):
        usual = shared_layouts.default_layout(operand.tile.shape, buffer.dtype, major)
        return (
            f"{atom.instruction} cannot read {buffer.name!r} in the layout {buffer.layout}; it reads ones like {usual}"
        )
    return None


def may_lie_across_k(launch: Launch, product: Product, side: Side) -> bool:
    """Whether an operand may be contiguous along m or n: its atom reads it so, or it is transposed on fetch."""
    if not product.atom.k_major_only:
        return True
    dtype = operands(product)[side].dtype
    return not product.atom.reads_shared and fetch_atom(launch, dtype, transposes=True) is not None
