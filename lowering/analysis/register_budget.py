"""How many registers a launch's threads may use, and how many a tile takes."""

import math

from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import Registers
from turnout.lowering.targets.archs import MAX_REGISTERS, REGISTER_FILE, WARPGROUP

# What a producer's threads keep, by their rings' engines. 24 is the least that setmaxnreg allows.
PRODUCER_REGISTERS = {"tma": 24, "transpose": 32, "copy": 56}
MOST_BESIDE_THREE = 32  # Three warpgroups would be left with under 160 each.


def at_entry(launch: Launch) -> int:
    """Each thread's equal share. A multiprocessor has four banks of registers, and a warp lives in one."""
    threads = -(-launch.block_threads * launch.schedule.resident // WARPGROUP) * WARPGROUP
    return min(REGISTER_FILE // threads // 8 * 8, MAX_REGISTERS)


def register_split(launch: Launch) -> tuple[int, int] | None:
    """The registers that producer and compute threads trade their equal shares for, if that helps."""
    if not launch.rings or at_entry(launch) == MAX_REGISTERS:
        return None
    pool = at_entry(launch) * (launch.groups + 1)
    kept = max(PRODUCER_REGISTERS[ring.engine] for ring in launch.rings)
    compute = (pool - (kept if launch.groups <= 2 else min(kept, MOST_BESIDE_THREE))) // launch.groups // 8 * 8
    return (pool - compute * launch.groups, compute) if compute > at_entry(launch) else None


def for_compute(launch: Launch) -> int:
    split = register_split(launch)
    return split[1] if split else at_entry(launch)


def taken_by(tile: Registers) -> int:
    """In each thread. Narrow floats pack, and a boolean is counted as a byte."""
    return -(-math.prod(tile.counts) * tile.dtype.bytes // 4)
