"""Elementwise work and reductions on a thread's part of a tile.

A variable is a register tensor. A temporary is a plain dict of values by coordinate, which CuTe traces faster.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int64
from cutlass._mlir.dialects import gpu


def coordinates_of(counts: Sequence[int]) -> list[tuple[int, ...]]:
    return list(itertools.product(*map(range, counts)))


def key_of(coordinate: tuple[int, ...]) -> Any:
    """What Python makes of the coordinate in `tile[r]` or `tile[r, c]`."""
    return coordinate if len(coordinate) > 1 else coordinate[0]


def tabulate(counts: Sequence[int], element: Callable[..., Any]) -> dict[Any, Any]:
    """A thread's part of a temporary tile, by coordinate."""
    return {key_of(at): element(*at) for at in coordinates_of(counts)}


def assign(tile: cute.Tensor, element: Callable[..., Any]) -> None:
    for at in coordinates_of(cute.product_each(tile.shape)):
        tile[at] = element(*at)


def fold(op: Callable[..., Any], values: list[Any]) -> Any:
    """Reduces in four independent chains, so that each instruction need not wait for the one before."""
    chains = values[:4]
    for n, value in enumerate(values[4:]):
        chains[n % 4] = op(chains[n % 4], value)
    while len(chains) > 1:
        chains = [*chains[2:], op(chains[0], chains[1])]
    return chains[0]


def across_lanes(op: Callable[..., Any], value: Any, masks: Sequence[int]) -> Any:
    for mask in masks:
        value = op(value, cute.arch.shuffle_sync_bfly(value, mask))
    return value


def any_in_warp(flags: dict[Any, Boolean]) -> Boolean:
    return cute.arch.vote_any_sync(fold(operator.or_, list(flags.values())))


def from_lane(address: Int64, lane: int, lanes: int) -> Int64:
    """The address that one lane holds, in each group of so many neighbours."""
    group = (32 - lanes) << 8 | 31
    code = (
        "{ .reg .b32 low, high; mov.b64 { low, high }, {$r0}; "
        f"shfl.sync.idx.b32 low, low, {lane}, {group}, -1; "
        f"shfl.sync.idx.b32 high, high, {lane}, {group}, -1; "
        "mov.b64 {$w0}, { low, high }; }"
    )
    return cute.arch.inline_ptx(code, write_only_types=[Int64], read_only_args=[address])


def print_line(text: bytes, *numbers: Any) -> None:
    """CuTe's own printf would read braces in the text."""
    gpu.printf(text.decode() + "\n", *(number.ir_value() for number in numbers))
