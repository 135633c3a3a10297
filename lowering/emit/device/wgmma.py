"""Products by wgmma, which reads its operands from shared memory through descriptors."""

from typing import Any

import cutlass.cute as cute
from cutlass.cute.nvgpu import warpgroup


def tiled_wgmma(op: Any, groups: tuple[int, int]) -> cute.TiledMma:
    return cute.make_tiled_mma(cute.make_mma_atom(op), (*groups, 1))


def transposed(tiles: cute.Tensor) -> cute.Tensor:
    """A buffer's (row, column, slot) tensor, with rows and columns swapped."""
    return cute.make_tensor(tiles.iterator, cute.select(tiles.layout, mode=[1, 0, 2]))


def some_columns(tiles: cute.Tensor, first: int, count: int, groups: int) -> cute.Tensor:
    """Of a right operand, `count` of the columns that each warpgroup has. Its columns lie at one distance in memory."""
    columns, pitch = cute.size(tiles, mode=[0]), tiles.layout((1, 0, 0))
    shape = ((count, groups), *tiles.shape[1:])
    stride = ((pitch, columns // groups * pitch), *tiles.stride[1:])
    return cute.make_tensor(tiles.iterator + first * pitch, cute.make_layout(shape, stride=stride))


def start_wgmma(
    mma: Any, tile: cute.Tensor, a: cute.Tensor, b: cute.Tensor, accumulate: bool, steps: range | None = None
) -> None:
    """Starts a product as one group: the whole of it, or some of its steps along k."""
    (_, down), (_, across) = tile.shape
    accumulator = cute.make_tensor(tile.iterator, cute.make_layout(((2, 2, across), down, 1)))
    atom = cute.make_mma_atom(mma.op)
    atom.set(warpgroup.Field.ACCUMULATE, accumulate)
    warpgroup.fence()
    for step in steps or range(cute.size(a.shape[2])):
        cute.gemm(atom, accumulator, a[None, None, step], b[None, None, step], accumulator)
        atom.set(warpgroup.Field.ACCUMULATE, True)
    warpgroup.commit_group()
