"""What the profiler learns from one cluster of a launch: how often each instruction ran, and at which addresses.

A loop makes the same pattern of addresses again and again, so each pattern is kept once, with a count.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from turnout.sim.machine.memory import Memory
from turnout.sim.numerics.dtypes import Array
from turnout.sim.ptx import Statement

SECTOR = 32  # bytes: the least that global memory moves
_BANKS_BYTES = 128  # Shared addresses that differ by this lie in one bank.


class Spent(Exception):
    """The meter's budget is used up."""


class Ran(NamedTuple):
    statement: Statement
    times: int  # by all warps together
    is_in_loop: bool  # whether some warp ran it more than once


class Pattern(NamedTuple):
    """One warp's accesses by a batch of instructions. Arrays are kept as their bytes, so that it can be a key."""

    numbers: bytes  # of the statements
    offsets: bytes  # for each statement and active lane, from an aligned base
    size: int  # of one access
    lanes: int = 0  # which lanes are active

    @property
    def statements(self) -> list[int]:
        return list(map(int, np.frombuffer(self.numbers, np.int64)))

    @property
    def addresses(self) -> Array:
        return np.frombuffer(self.offsets, np.int64).reshape(len(self.statements), -1)


class Meter:
    """`budget` limits the batches of instructions that run. `draws` has, for the address of a counter, the values that
    successive atomics are to find there, so that the cluster draws a chosen work item. `skews` has the memory
    whose allocation does not start on a sector, as it would on a card, and by how much."""

    def __init__(self, budget: int, draws: Mapping[int, Iterator[int]], skews: Mapping[range, int]) -> None:
        self.spent, self._budget, self._draws, self._skews = 0, budget, draws, skews
        self.is_cut_short = False
        self._visits: Counter[tuple[int, int]] = Counter()  # by warp and node
        self._overwritten: list[tuple[Memory, Array, Array]] = []
        self.shared: Counter[Pattern] = Counter()
        self.by_lanes: Counter[Pattern] = Counter()
        """Accesses to global memory in which each lane has an address."""
        self.by_rows: Counter[Pattern] = Counter()
        """Bulk copies. A pattern has where each row starts, and its size is a row's."""

    def visit(self, warp: int, node: int, batches: int) -> None:
        self.spent += batches + 1
        if self.spent > self._budget:
            self.is_cut_short = True
            raise Spent
        self._visits[warp, node] += 1

    def access_shared(self, numbers: Array, lanes: int, address: Array, size: int) -> None:
        offsets = address.astype(np.int64) - address.item(0) // _BANKS_BYTES * _BANKS_BYTES
        self.shared[Pattern(numbers.tobytes(), offsets.tobytes(), size, lanes)] += 1

    def access_global(
        self, memory: Memory, numbers: Array, address: Array, size: int, writes: bool, made: Array | None = None
    ) -> None:
        """`made` says which of the accesses are made, if not all."""
        if writes:
            self._save(memory, address, size)
            if draws := self._draws.get(address.item(0)):
                memory.store(address.ravel(), np.array([next(draws)], np.uint32).view("V4"))
        if made is None:
            self.by_lanes[self._pattern(numbers, address, size)] += 1
            return
        for number, row, is_made in zip(numbers, address, made):
            if is_made.any():
                self.by_lanes[self._pattern(number, row[is_made], size)] += 1

    def copy(self, memory: Memory, number: int, rows: Array, size: int, writes: bool) -> None:
        if size:
            self.by_rows[self._pattern(np.array([number]), rows, size)] += 1
            if writes:
                self._save(memory, rows, size)

    def _save(self, memory: Memory, address: Array, size: int) -> None:
        index = memory.check(address, size, write=True).reshape(-1, 1) + np.arange(size)
        self._overwritten.append((memory, index, memory.data[index]))

    def undo(self) -> None:
        """Gives global memory back what it held."""
        while self._overwritten:
            memory, index, data = self._overwritten.pop()
            memory.data[index] = data

    def ran(self, nodes: Sequence[Sequence[Statement]]) -> list[Ran]:
        """`nodes` has the instructions of each node of the program."""
        times: Counter[int] = Counter()
        for (_, node), count in self._visits.items():
            times[node] += count
        repeated = {node for (_, node), count in self._visits.items() if count > 1}
        return [Ran(statement, count, node in repeated) for node, count in times.items() for statement in nodes[node]]

    def _pattern(self, numbers: Array, address: Array, size: int) -> Pattern:
        skews = [skew * ((address >= span.start) & (address < span.stop)) for span, skew in self._skews.items()]
        address = address - sum(skews)
        offsets = address - address.item(0) // SECTOR * SECTOR
        return Pattern(numbers.tobytes(), offsets.tobytes(), size)
