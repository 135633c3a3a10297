"""Products by wgmma, which reads its operands from shared memory through descriptors."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, TFloat32
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05, warpgroup

from turnout.lowering.emit.device.fragments import words_of
from turnout.lowering.emit.device.scalars import pure
from turnout.lowering.emit.device.tiles import coordinates_of


def tiled_wgmma(op: Any, groups: tuple[int, int]) -> cute.TiledMma:
    return cute.make_tiled_mma(op, (*groups, 1))


def wgmma_of_tf32(shape: tuple[int, int, int], a_source: Any) -> Any:
    """CuTe's compiler has it, and its Python has not. The operation for 16 bits serves, once it checks nothing."""
    unchecked = type("MmaTF32Op", (warpgroup.MmaF16BF16Op,), {"_verify": lambda op: None})
    return unchecked(TFloat32, Float32, shape, a_source, OperandMajorMode.K, OperandMajorMode.K)


def transposed(tiles: cute.Tensor) -> cute.Tensor:
    """A buffer's (row, column, slot) tensor, with rows and columns swapped."""
    return cute.make_tensor(tiles.iterator, cute.select(tiles.layout, mode=[1, 0, 2]))


def some_columns(tiles: cute.Tensor, first: int, count: int, groups: int) -> cute.Tensor:
    """Of a right operand, `count` of the columns that each warpgroup has. Its columns lie at one distance in memory."""
    columns, pitch = cute.size(tiles, mode=[0]), tiles.layout((1, 0, 0))
    shape = ((count, groups), *tiles.shape[1:])
    stride = ((pitch, columns // groups * pitch), *tiles.stride[1:])
    return cute.make_tensor(tiles.iterator + first * pitch, cute.make_layout(shape, stride=stride))


def as_wide_accumulator(tile: cute.Tensor) -> cute.Tensor:
    """The same storage as (one instruction's values, block of rows, 1)."""
    (_, down), (_, across) = tile.shape
    return cute.make_tensor(tile.iterator, cute.make_layout(((2, 2, across), down, 1)))


def held(descriptors: cute.Tensor) -> cute.Tensor:
    """The same descriptors. ptxas cannot see through a shuffle, so it keeps the first one for all trips."""
    first = tcgen05.smem_descriptor_to_int(descriptors.iterator)
    low, high = cute.arch.make_warp_uniform(Int32(first)), Int32(first >> 32)
    first = pure("mov.b64 {$w0}, {{$r0}, {$r1}};", Int64, low, high)
    return cute.make_tensor(tcgen05.int_to_smem_descriptor(first), descriptors.layout)


def at_step(descriptors: cute.Tensor, step: int) -> cute.Tensor:
    """Those of one step along k. Only the low word moves. For a left operand, ptxas would spell out a carry too."""
    first = tcgen05.smem_descriptor_to_int(descriptors.iterator)
    code = "{ .reg .b32 low, high; mov.b64 {low, high}, {$r0}; add.s32 low, low, {$r1}; mov.b64 {$w0}, {low, high}; }"
    moved = pure(code, Int64, first, Int32(descriptors.layout((0, 0, step))))
    return cute.make_tensor(tcgen05.int_to_smem_descriptor(moved), descriptors[None, None, step].layout)


def start_wgmma(
    mma: Any,
    tile: cute.Tensor,
    a: cute.Tensor,
    b: cute.Tensor,
    accumulate: bool,
    steps: range | None = None,
    a_varies: bool = False,
) -> None:
    """Starts a product as one group: the whole of it, or some of its steps along k."""
    accumulator = as_wide_accumulator(tile)
    atom = cute.make_mma_atom(mma.op)
    atom.set(warpgroup.Field.ACCUMULATE, accumulate)
    steps_by_words = mma.op.a_src is warpgroup.OperandSource.SMEM and not a_varies
    warpgroup.fence()
    for step in steps or range(cute.size(a.shape[2])):
        left = at_step(a, step) if steps_by_words else a[None, None, step]
        cute.gemm(atom, accumulator, left, b[None, None, step], accumulator)
        atom.set(warpgroup.Field.ACCUMULATE, True)
    warpgroup.commit_group()


def start_integer_wgmma(mma: Any, tile: cute.Tensor, a: cute.Tensor, b: cute.Tensor, accumulate: bool) -> None:
    """The same in inline PTX, since CuTe's own instruction saturates where an i32 should wrap."""
    op, accumulator = mma.op, as_wide_accumulator(tile)
    kinds = ".".join("s8" if dtype.signed else "u8" for dtype in (op.a_dtype, op.b_dtype))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{op.shape_mnk[1]}k32.s32.{kinds}"
    warpgroup.fence()
    for step, block in coordinates_of((cute.size(a.shape[2]), accumulator.shape[1])):
        left = a[None, block, step]
        if op.a_src is warpgroup.OperandSource.RMEM:
            inputs = [words_of(left)[n] for n in range(4)]
        else:
            inputs = [tcgen05.smem_descriptor_to_int(left.iterator)]
        inputs.append(tcgen05.smem_descriptor_to_int(b[None, 0, step].iterator))
        wgmma_in_ptx(instruction, accumulator[None, block, 0], inputs, accumulate or step > 0)
    warpgroup.commit_group()


def wgmma_in_ptx(instruction: str, sums: cute.Tensor, inputs: list[Any], accumulate: bool) -> None:
    """`inputs` are A's descriptor or its four registers, and then B's descriptor."""
    count = cute.size(sums)
    *a, b = (f"${2 * count + n}" for n in range(len(inputs)))
    left = a[0] if len(a) == 1 else f"{{{', '.join(a)}}}"
    results = ", ".join(f"${n}" for n in range(count))
    multiply = f"{instruction} {{{results}}}, {left}, {b}, adds;"
    code = f"{{ .reg .pred adds; setp.ne.b32 adds, {int(accumulate)}, 0; {multiply} }}"
    # Each result is tied to the register of the sum that it replaces.
    constraints = ["=r"] * count + [str(n) for n in range(count)] + ["r" if x.width == 32 else "l" for x in inputs]
    operands = [x.ir_value() for x in (*(sums[n] for n in range(count)), *inputs)]
    kind = llvm.StructType.get_literal([Int32.mlir_type] * count)
    result = llvm.inline_asm(kind, operands, code, ",".join(constraints), has_side_effects=True)
    for n in range(count):
        sums[n] = Int32(llvm.extractvalue(Int32.mlir_type, result, [n]))
