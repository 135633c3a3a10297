"""Reshapes, slices and concatenations that stay within a warp. A thread's values are a list here, row by row."""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int16, Int32

from turnout.lowering.emit.device.tiles import coordinates_of, key_of


def values_of(counts: Sequence[int], tile: Any) -> list[Any]:
    return [tile[key_of(at)] for at in coordinates_of(counts)]


def as_tile(counts: Sequence[int], values: list[Any]) -> dict[Any, Any]:
    return {key_of(at): value for at, value in zip(coordinates_of(counts), values)}


def pick(values: list[Any], numbers: Sequence[int]) -> list[Any]:
    return [values[number] for number in numbers]


def from_lanes(values: list[Any], kept: int, partners: Sequence[int]) -> list[Any]:
    """Each value as lane `lane & kept ^ partner` has it."""
    return [shuffled(value, kept, partner) for value, partner in zip(values, partners)]


def shuffled(value: Any, kept: int, partner: int) -> Any:
    dtype = type(value)
    if dtype.is_float and dtype.width == 16:
        return shuffled(value.bitcast(Int16), kept, partner).bitcast(dtype)
    if dtype is Boolean:
        return shuffled(Int32(value), kept, partner) != 0
    if dtype.width < 32:
        return dtype(shuffled(Int32(value), kept, partner))
    if kept < 31:
        return cute.arch.shuffle_sync(value, cute.arch.lane_idx() & kept ^ partner)
    return cute.arch.shuffle_sync_bfly(value, partner) if partner else value
