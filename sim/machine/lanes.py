"""Sets of lanes. A set is an integer with one bit to a lane."""

from functools import lru_cache

import numpy as np

from turnout.sim.numerics.dtypes import Array

WARP = 32
ALL = (1 << WARP) - 1
LANE: Array = np.arange(WARP)


@lru_cache(4096)
def lane_set(flags: bytes) -> int:
    """The lanes whose flag is set, from the bytes of a predicate register."""
    return sum(1 << lane for lane, flag in enumerate(flags) if flag)


@lru_cache(4096)
def lane_flags(lanes: int) -> Array:
    return (lanes >> LANE & 1).astype(bool)


@lru_cache(4096)
def lane_numbers(lanes: int) -> Array:
    return LANE[lane_flags(lanes)]


def runs(numbers: list[int]) -> str:
    """Ascending numbers as "0, 4-7"."""
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    return ", ".join(f"{start}-{end}" if end > start else f"{start}" for start, end in zip(starts, ends))
