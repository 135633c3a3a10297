"""Products by mma.sync, from two fragments in registers."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32
from cutlass._mlir import ir
from cutlass._mlir.dialects import cute_nvgpu
from cutlass.cute.atom import Trait, make_atom
from cutlass.cute.core import _pack_shape
from cutlass.cutlass_dsl import T

from turnout.lowering.emit.device.fragments import blocks_in, right_fragment_tile, words_of
from turnout.lowering.emit.device.tiles import coordinates_of


def tiled_mma(op: Any, warps: tuple[int, int], k: int) -> cute.TiledMma:
    return cute.make_tiled_mma(op, (*warps, 1), permutation_mnk=(16 * warps[0], 16 * warps[1], k))


def mma_of_bytes(a: Any, b: Any, accumulator: Any, shape: tuple[int, int, int]) -> cute.MmaAtom:
    """CuTe's Python has no operation for integers, nor for two kinds of FP8. Its compiler has, so this asks that."""
    sizes = _pack_shape(shape).type.attribute
    if accumulator is Float32:
        atom = cute_nvgpu.MmaAtomSM89Type.get(sizes, a.mlir_type, b.mlir_type, accumulator.mlir_type)
    else:
        operands = [T.si8() if each.signed else T.ui8() for each in (a, b)]
        wraps = ir.Attribute.parse("#cute_nvgpu.mma_int_overflow<wrapped>")
        atom = cute_nvgpu.MmaAtomSM80Type.get(sizes, *operands, accumulator.mlir_type, wraps)
    return cute.MmaAtom(None, Trait(make_atom(atom)))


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


def promoted_mma_step(mma: Any, tile: cute.Tensor, a: cute.Tensor, b: cute.Tensor, step: int) -> None:
    """Each instruction starts from zero, and its result is added in f32, which keeps more bits than the tensor core."""
    totals = as_accumulator(tile)
    # One instruction at a time, since ptxas would otherwise hold the results of a whole step, and spill.
    for m, n in coordinates_of(totals.shape[1:]):
        part = cute.make_rmem_tensor((totals.shape[0], 1, 1), Float32)
        part.fill(0.0)
        cute.gemm(mma, part, one_block(a[None, m, step]), one_block(b[None, n, step]), part)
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
