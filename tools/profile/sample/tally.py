"""What a sample's instructions did, by PTX statement."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from turnout.dsl.interpreter import Array
from turnout.sim.machine.meter import Meter, Ran
from turnout.tools.profile.cards import Card
from turnout.tools.profile.sample.accesses import sectors_of_lanes, sectors_of_rows, shared_cycles
from turnout.tools.profile.sample.instructions import Demand, demand_of


class Count(enum.IntEnum):
    """The first are the fields of `Demand`."""

    TENSOR = 0
    ISSUE = enum.auto()
    SPECIAL = enum.auto()
    SHARED = enum.auto()
    PRODUCTS = enum.auto()
    ARITHMETIC = enum.auto()

    CONFLICTS = enum.auto()
    LOOP_CONFLICTS = enum.auto()
    WANTED = enum.auto()  # bytes of global memory
    MOVED = enum.auto()  # and those of their sectors
    LOADED = enum.auto()  # the bytes that loads wanted
    PAST_L1 = enum.auto()  # those of them that L1 cannot have served


class Tally(NamedTuple):
    lines: Array  # of the PTX
    counts: Array  # by `Count`, and by each of those lines

    def total(self, count: Count) -> float:
        return float(self.counts[count].sum())


def tally(ran: Sequence[Ran], meter: Meter, card: Card) -> Tally:
    column = {each.statement.number: n for n, each in enumerate(ran)}
    counts = np.zeros((len(Count), len(ran)))
    counts[: len(Demand._fields)] = np.array([demand_of(each.statement, card) for each in ran]).T
    counts *= [each.times for each in ran]

    for pattern, times in meter.shared.items():
        columns, cycles = [column[number] for number in pattern.statements], shared_cycles(pattern)
        counts[Count.SHARED, columns] += times * (cycles.needed + cycles.conflicts)
        counts[Count.CONFLICTS, columns] += times * cycles.conflicts
    for patterns, sectors_of in ((meter.by_lanes, sectors_of_lanes), (meter.by_rows, sectors_of_rows)):
        for pattern, times in patterns.items():
            columns, sectors = [column[number] for number in pattern.statements], sectors_of(pattern)
            counts[Count.WANTED, columns] += times * sectors.wanted
            counts[Count.MOVED, columns] += times * sectors.moved

    opcodes = [each.statement.opcode for each in ran]
    counts[Count.LOOP_CONFLICTS] = counts[Count.CONFLICTS] * [each.is_in_loop for each in ran]
    counts[Count.LOADED] = counts[Count.WANTED] * [_loads(opcode) for opcode in opcodes]
    counts[Count.PAST_L1] = counts[Count.LOADED] * [".cg" in opcode or ".bulk" in opcode for opcode in opcodes]
    return Tally(np.array([each.statement.line for each in ran]), counts)


def _loads(opcode: str) -> bool:
    return opcode.startswith("ld") or (opcode.startswith("cp.async") and "bulk_group" not in opcode)
