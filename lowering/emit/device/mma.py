"""Products by mma.sync, from two fragments in registers."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32

from turnout.lowering.emit.device.fragments import as_a_operand
from turnout.lowering.emit.device.tiles import coordinates_of


def tiled_mma(op: Any, warps: tuple[int, int]) -> cute.TiledMma:
    return cute.make_tiled_mma(op, (*warps, 1), permutation_mnk=(16 * warps[0], 16 * warps[1], op.shape_mnk[2]))


def as_b_operand(tile: cute.Tensor, dtype: Any) -> cute.Tensor:
    """A fragment tile as (one instruction's values, block of columns, step along k). Two blocks share an ldmatrix."""
    (_, down), (_, across) = tile.shape
    run = 32 // dtype.width
    layout = cute.make_layout(
        ((run, 2), (2, down), across // 2), stride=((1, run), (2 * run, 2 * run * across), 4 * run)
    )
    return cute.make_tensor(cute.recast_ptr(tile.iterator, dtype=dtype), layout)


def paired_tile(rows: int, columns: int) -> cute.Tensor:
    """An accumulator of which one instruction forms a thread's columns 0 and 2, and the next its columns 1 and 3."""
    layout = cute.make_layout(((2, rows // 2), (2, 2, columns // 4)), stride=((2, 2 * columns), (4, 1, 8)))
    return cute.make_tensor(cute.make_rmem_tensor(rows * columns, Float32).iterator, layout)


def as_accumulator(tile: cute.Tensor) -> cute.Tensor:
    """The same storage as (one instruction's values, block of rows, block of columns)."""
    down, across = (count // 2 for count in cute.product_each(tile.shape))
    return cute.make_tensor(tile.iterator, cute.make_layout(((2, 2), down, across), stride=((1, 2), 4 * across, 4)))


def mma_step(mma: Any, tile: cute.Tensor, a: cute.Tensor, b: cute.Tensor, step: int) -> None:
    dtype, accumulator = mma.op.ab_dtype, as_accumulator(tile)
    left, right = as_a_operand(a, dtype)[None, None, step], as_b_operand(b, dtype)[None, None, step]
    cute.gemm(mma, accumulator, left, right, accumulator)


def promoted_mma_step(mma: Any, tile: cute.Tensor, a: cute.Tensor, b: cute.Tensor, step: int) -> None:
    """Each instruction starts from zero, and its result is added in f32, which keeps more bits than the tensor core."""
    dtype, totals = mma.op.ab_dtype, as_accumulator(tile)
    left, right = as_a_operand(a, dtype), as_b_operand(b, dtype)
    # One instruction at a time, since ptxas would otherwise hold the results of a whole step, and spill.
    for m, n in coordinates_of(totals.shape[1:]):
        part = cute.make_rmem_tensor((totals.shape[0], 1, 1), Float32)
        part.fill(0.0)
        cute.gemm(mma, part, one_block(left[None, m, step]), one_block(right[None, n, step]), part)
        for e in range(cute.size(part)):
            totals[e, m, n] += part[e]


def one_block(values: cute.Tensor) -> cute.Tensor:
    """One instruction's values, with the mode for blocks that `cute.gemm` wants."""
    return cute.make_tensor(values.iterator, cute.append_ones(values.layout, up_to_rank=2))


def promoted(total: Float32, part: Float32, factor: Any = None) -> Float32:
    """`total * factor + part`. Plain arithmetic would sink past the next product, and keep the part in registers."""
    if factor is None:
        code, operands = "add.rn.f32 {$w0}, {$r0}, {$r1};", [total, part]
    else:
        code, operands = "fma.rn.f32 {$w0}, {$r0}, {$r2}, {$r1};", [total, part, factor]
    return cute.arch.inline_ptx(code, write_only_types=[Float32], read_only_args=operands)
