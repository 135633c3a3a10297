"""Copies that complete by groups: each thread's queue of `cp.async`, and its queue of bulk stores.

Both finish at the wait that demands it and no sooner.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.machine.lanes import WARP
from turnout.sim.machine.memory import Memory
from turnout.sim.numerics.dtypes import Array
from turnout.sim.ptx import Statement


class SharedRead:
    """16-byte chunks that an asynchronous operation may read at any time until it completes.

    It has one meaning only if they hold the same bytes at both ends of that time.
    """

    def __init__(self, statement: Statement, shared: Memory, index: Array) -> None:
        self.statement, self._chunks, self.index = statement, shared.units[16], index
        self._first = self._chunks.take(index).tobytes()

    def finish(self) -> Array:
        last = self._chunks.take(self.index)
        if last.tobytes() != self._first:
            changed = np.flatnonzero(last.reshape(-1).view(np.uint8) != np.frombuffer(self._first, np.uint8))[0]
            offset = self.index.flat[changed // 16] * 16 + changed % 16
            raise Fault(f"shared byte {offset} was written while {self.statement} was in flight and reading it")
        return last.view(np.uint8)


@dataclass
class Copy:
    """A warp's `cp.async`s of one batch."""

    statement: Statement
    lanes: Array  # those that issued it
    group: Array  # by lane: the number of the group that it is in
    waiting: Array  # by lane: whether it has yet to land
    write: Callable[[Array | slice], None]  # lands the part of some of `lanes`
    number: int  # among the warp's, from 1

    def land(self, due: Array) -> None:
        due = due & self.waiting
        count = np.count_nonzero(due)
        if count:
            self.write(slice(None) if count == len(self.lanes) else due[self.lanes])
            self.waiting = self.waiting & ~due


class CopyQueues:
    """The `cp.async` queues of a warp's threads, side by side."""

    def __init__(self) -> None:
        self.committed: Array = np.zeros(WARP, np.int64)  # replaced, never changed, since copies refer to it
        self.copies: list[Copy] = []
        self.issued = 0

    @property
    def landed(self) -> int:
        """How many of the oldest have landed whole."""
        return self.copies[0].number - 1 if self.copies else self.issued

    def land(self, copies: list[Copy], due: Callable[[Copy], Array]) -> None:
        for copy in copies:
            copy.land(due(copy))
        self.copies = [copy for copy in self.copies if np.count_nonzero(copy.waiting)]


class BulkStore(NamedTuple):
    """A copy or reduction out of shared memory, which first reads its source and later writes."""

    source: SharedRead
    write: Callable[[Array], None]
    group: int


class BulkQueue:
    """One thread's bulk groups."""

    def __init__(self) -> None:
        self.committed = 0
        self.has_stored = False  # Until then, all its groups are empty.
        self.reading: deque[BulkStore] = deque()
        self.writing: deque[tuple[int, Callable[[], None]]] = deque()  # with their groups

    def issue(self, source: SharedRead, write: Callable[[Array], None]) -> None:
        self.has_stored = True
        self.reading.append(BulkStore(source, write, self.committed))

    def wait(self, newest: int, reads_only: bool) -> None:
        limit = self.committed - newest
        while self.reading and self.reading[0].group < limit:
            store = self.reading.popleft()
            self.writing.append((store.group, partial(store.write, store.source.finish())))
        if not reads_only:
            self.write(limit)

    def write(self, limit: float) -> None:
        while self.writing and self.writing[0][0] < limit:
            self.writing.popleft()[1]()
