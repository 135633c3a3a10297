"""Products by mma.sync, from two fragments in registers."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32
from cutlass._mlir.dialects import llvm

from turnout.lowering.emit.device.fragments import blocks_in, right_fragment_tile, words_of
from turnout.lowering.emit.device.tiles import coordinates_of


def tiled_mma(op: Any, warps: tuple[int, int], k: int) -> cute.TiledMma:
    return cute.make_tiled_mma(op, (*warps, 1), permutation_mnk=(16 * warps[0], 16 * warps[1], k))


def as_b_operand(tile: cute.Tensor, dtype: Any) -> cute.Tensor:
    """A fragment tile as (one instruction's values, block of columns, step along k). Two blocks share an ldmatrix."""
    down, steps = blocks_in(tile)
    run = 32 // dtype.width
    layout = cute.make_layout(((run, 2), (2, down), steps), stride=((1, run), (2 * run, 4 * run * steps), 4 * run))
    return cute.make_tensor(cute.recast_ptr(tile.iterator, dtype=dtype), layout)


def in_right_order(tile: cute.Tensor) -> cute.Tensor:
    """A copy of a tile that is stored as a left operand. CuTe would take an instruction's words for neighbours."""
    rows, columns = cute.product_each(tile.shape)
    copy = right_fragment_tile(rows, columns, tile.element_type)
    held, wanted = words_of(tile), words_of(copy)
    for block in range(0, cute.size(held), 4):
        for word, place in enumerate((0, 2, 1, 3)):
            wanted[block + place] = held[block + word]
    return copy


def paired_tile(rows: int, columns: int, dtype: Any = Float32) -> cute.Tensor:
    """An accumulator of which one instruction forms a thread's columns 0 and 2, and the next its columns 1 and 3."""
    layout = cute.make_layout(((2, rows // 2), (2, 2, columns // 4)), stride=((2, 2 * columns), (4, 1, 8)))
    return cute.make_tensor(cute.make_rmem_tensor(rows * columns, dtype).iterator, layout)


def as_accumulator(tile: cute.Tensor) -> cute.Tensor:
    """The same storage as (one instruction's values, block of rows, block of columns)."""
    down, across = (count // 2 for count in cute.product_each(tile.shape))
    return cute.make_tensor(tile.iterator, cute.make_layout(((2, 2), down, across), stride=((1, 2), 4 * across, 4)))


def mma_step(mma: Any, tile: cute.Tensor, a: cute.Tensor, b: cute.Tensor, step: int) -> None:
    accumulator = as_accumulator(tile)
    cute.gemm(mma, accumulator, a[None, None, step], b[None, None, step], accumulator)


def mma_in_ptx(instruction: str, a: cute.Tensor, b: cute.Tensor, sums: list[Any]) -> list[Any]:
    """Gives the four new sums. It counts as an effect, or it could sink into a branch that only some lanes take."""
    code = instruction + " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    dtype = type(sums[0])
    letter = "f" if dtype is Float32 else "r"
    constraints = ",".join([f"={letter}"] * 4 + ["r"] * 6 + [letter] * 4)
    words = [each[n] for each in (words_of(a), words_of(b)) for n in range(cute.size(each))]
    operands = [x.ir_value() for x in (*words, *sums)]
    kind = llvm.StructType.get_literal([dtype.mlir_type] * 4)
    result = llvm.inline_asm(kind, operands, code, constraints, has_side_effects=True)
    return [dtype(llvm.extractvalue(dtype.mlir_type, result, [n])) for n in range(4)]


def ptx_mma_step(instruction: str, tile: cute.Tensor, a: cute.Tensor, b: cute.Tensor, step: int) -> None:
    totals = as_accumulator(tile)
    for m, n in coordinates_of(totals.shape[1:]):
        sums = mma_in_ptx(instruction, a[None, m, step], b[None, n, step], [totals[e, m, n] for e in range(4)])
        for e, total in enumerate(sums):
            totals[e, m, n] = total


def promoted_mma_step(instruction: str, tile: cute.Tensor, a: cute.Tensor, b: cute.Tensor, step: int) -> None:
    """Each instruction starts from zero, and its result is added in f32, which keeps more bits than the tensor core."""
    totals = as_accumulator(tile)
    for m, n in coordinates_of(totals.shape[1:]):
        parts = mma_in_ptx(instruction, a[None, m, step], b[None, n, step], [Float32(0)] * 4)
        for e, part in enumerate(parts):
            totals[e, m, n] += part


def promoted(total: Float32, part: Float32, factor: Any = None) -> Float32:
    """`total * factor + part`. Plain arithmetic would sink past the next product, and keep the part in registers."""
    if factor is None:
        code, operands = "add.rn.f32 {$w0}, {$r0}, {$r1};", [total, part]
    else:
        code, operands = "fma.rn.f32 {$w0}, {$r0}, {$r2}, {$r1};", [total, part, factor]
    return cute.arch.inline_ptx(code, write_only_types=[Float32], read_only_args=operands)
