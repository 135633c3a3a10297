"""Narrow tiles whose neighbours share a register as they share a word of memory, and their conversions by the word."""

from collections.abc import Callable, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from turnout.lowering.emit.device.fragments import words_of
from turnout.lowering.emit.device.memory import vector
from turnout.lowering.emit.device.scalars import pure


def tile_along(counts: Sequence[int], axis: int, dtype: Any) -> cute.Tensor:
    """Stored with `axis` innermost. Otherwise a word would hold parts of several vectors, each put there singly."""
    order = tuple(0 if n == axis else n + 1 for n in range(len(counts)))
    return cute.make_rmem_tensor(cute.make_ordered_layout(tuple(counts), order), dtype)


def words_in(tile: cute.Tensor, index: Sequence[int], axis: int, width: int) -> cute.Tensor:
    """The registers of such a tile's vector number `index`."""
    bits = tile.element_type.width
    offset = sum(i * (width if n == axis else stride) for n, (i, stride) in enumerate(zip(index, tile.stride)))
    return cute.make_tensor(words_of(tile).iterator + offset * bits // 32, width * bits // 32)


def load_packed(tile: cute.Tensor, index: Sequence[int], axis: int, width: int, address: Any, space: Any) -> None:
    words = words_in(tile, index, axis, width)
    words.store(vector(address, Int32, cute.size(words), space).load())


def store_packed(tile: cute.Tensor, index: Sequence[int], axis: int, width: int, address: Any, space: Any) -> None:
    words = words_in(tile, index, axis, width)
    vector(address, Int32, cute.size(words), space).store(words.load())


def widened(words: cute.Tensor, offset: int) -> Float32:
    """A bf16 is the upper half of its f32. The backend would move a word's upper half down, and then up again."""
    word = words[offset // 2]
    return (word & -0x10000 if offset % 2 else word << 16).bitcast(Float32)


def widened_in(fragment: cute.Tensor, row: int, column: int) -> Float32:
    """An element of a bf16 operand. The backend would part its words early, and keep the halves beside them."""
    return widened(words_of(fragment), fragment.layout((row, column)))


def to_fp8_in_fours(tile: cute.Tensor, kind: str, element: Callable[..., Any]) -> None:
    """Two instructions round four floats, and leave them packed."""
    code = (
        "{ .reg .b16 low, high; "
        f"cvt.rn.satfinite.{kind}x2.f32 low, {{$r1}}, {{$r0}}; "
        f"cvt.rn.satfinite.{kind}x2.f32 high, {{$r3}}, {{$r2}}; "
        "mov.b32 {$w0}, { low, high }; }"
    )

    modes = list(zip(tile.shape, tile.stride))

    def at(offset: int) -> Any:
        return element(*(offset // max(stride, 1) % count for count, stride in modes))

    words = words_of(tile)
    for n in range(cute.size(words)):
        words[n] = pure(code, Int32, *map(at, range(4 * n, 4 * n + 4)))
