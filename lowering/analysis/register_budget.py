"""How many registers a launch's threads may use, and how many a tile takes."""

import math
from typing import NamedTuple

from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Filler
from turnout.lowering.ir.values import Registers, round_up
from turnout.lowering.targets.limits import MAX_REGISTERS, REGISTER_FILE, WARPGROUP, WORD_BYTES

# What a producer's threads keep, by what they do. 24 is the least that setmaxnreg allows.
PRODUCER_REGISTERS = {Filler.TMA: 24, Filler.SCHEDULER: 24, Filler.TRANSPOSER: 32, Filler.PRODUCER: 56}
MOST_BESIDE_THREE = 32  # With more, three compute warpgroups would be left with under 160 each.
GRAIN = 8  # Registers are given out in multiples of this.


class RegisterSplit(NamedTuple):
    """The registers of each thread, once the producer has given some of its own to the compute warps."""

    producer: int
    compute: int


def at_entry(launch: Launch) -> int:
    """Each thread's equal share. A multiprocessor has four banks of registers, and a warp lives in one of them."""
    threads = round_up(launch.block_threads * launch.schedule.resident, WARPGROUP)
    return min(REGISTER_FILE // threads // GRAIN * GRAIN, MAX_REGISTERS)


def register_split(launch: Launch) -> RegisterSplit | None:
    """What the roles trade their equal shares for, by setmaxnreg. It is None where that would gain nothing."""
    if not launch.pipelines or at_entry(launch) == MAX_REGISTERS:
        return None
    pool = at_entry(launch) * (launch.groups + 1)
    kept = max(PRODUCER_REGISTERS[pipeline.filler] for pipeline in launch.pipelines)
    if launch.groups > 2:
        kept = min(kept, MOST_BESIDE_THREE)
    compute = (pool - kept) // launch.groups // GRAIN * GRAIN
    return RegisterSplit(pool - compute * launch.groups, compute) if compute > at_entry(launch) else None


def for_compute(launch: Launch) -> int:
    split = register_split(launch)
    return split.compute if split else at_entry(launch)


def taken_by(tile: Registers) -> int:
    """The registers that a tile takes in each thread. Narrow floats are packed, and a boolean counts as a byte."""
    return round_up(math.prod(tile.counts) * tile.dtype.bytes, WORD_BYTES) // WORD_BYTES
