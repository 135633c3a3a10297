"""The state of the three kinds of barrier, and what a blocked warp waits for."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from turnout.sim.faults import Fault
from turnout.sim.machine.lanes import WARP
from turnout.sim.numerics.dtypes import Array
from turnout.sim.ptx import Statement
from turnout.sim.races.clocks import Epoch

COUNT_LIMIT = 2**20


class Inbound(NamedTuple):
    """An asynchronous copy that signals an mbarrier when it lands."""

    statement: Statement
    land: Callable[[], None]
    size: int = 0
    arrivals: int = 0
    phase: int | None = None  # in a checked launch: the one that it was issued in


class MBarrier:
    def __init__(self, offset: int, count: int) -> None:
        if not 1 <= count < COUNT_LIMIT:
            raise Fault(f"an mbarrier's count must be 1 to 2^20 - 1, not {count}")
        self.offset, self.count = offset, count
        self.phase, self.pending, self.bytes = 0, count, 0
        self.observed = True  # whether a wait has seen the last phase end
        self.inbound: deque[Inbound] = deque()
        # In a checked launch: its initialisation, its newest copy, and the clocks of this phase and of the last.
        self.born: Epoch | None = None
        self.last_copy: tuple[Epoch, Statement] | None = None
        self.arrived: Array | None = None
        self.released: Array | None = None

    def __str__(self) -> str:
        return f"the mbarrier at shared byte {self.offset}"

    def arrive(self, count: int) -> None:
        if not self.observed:
            raise Fault(f"{self} gets an arrival in phase {self.phase} before any wait saw phase {self.phase - 1} end")
        if not 1 <= count <= self.pending:
            raise Fault(f"{self} gets {count} arrivals, and its phase lacks {self.pending} of {self.count}")
        self.pending -= count
        self._settle()

    def expect(self, size: int) -> None:
        self.bytes += size
        if abs(self.bytes) >= COUNT_LIMIT:
            raise Fault(f"{self} would expect {self.bytes} bytes, and must stay under 2^20")
        self._settle()

    def _settle(self) -> None:
        if self.pending == 0 and self.bytes == 0:
            self.phase, self.pending, self.observed = self.phase + 1, self.count, False
            self.released, self.arrived = self.arrived, None

    def land(self) -> bool:
        """Lands copies until the phase ends, if nothing else holds it open. Returns whether any landed."""
        if not self.inbound or sum(copy.arrivals for copy in self.inbound) < self.pending:
            return False
        phase = self.phase
        while self.inbound and self.phase == phase:
            copy = self.inbound[0]
            if copy.phase not in (None, phase):
                raise Fault(f"phase {copy.phase} of {self} ended without its {copy.size} bytes: too few were expected")
            copy.land()
            if copy.arrivals:
                self.arrive(copy.arrivals)
            else:
                self.expect(-copy.size)
            self.inbound.popleft()
        return True

    def describe(self) -> str:
        return (
            f"phase {self.phase} of {self}, which lacks {self.pending} of {self.count} arrivals "
            f"and {self.bytes} bytes, with {sum(copy.size for copy in self.inbound)} bytes in flight"
        )


@dataclass
class Round:
    """One use of a named barrier or of the cluster's."""

    threads: int | None = None  # None: all that have not exited
    warps: set[int] = field(default_factory=set)
    votes: list[bool] = field(default_factory=list)  # for `bar.red`
    done: bool = False
    time: Array | None = None  # in a checked launch: the clocks of those who arrived


class Barrier:
    """A barrier that warps arrive at whole. `running` holds those of its block or cluster that have not exited."""

    def __init__(self, name: str, running: set[int]) -> None:
        self.name, self._running, self._round = name, running, Round()

    def arrive(self, warp: int, threads: int | None = None) -> Round:
        current = self._round
        if threads is not None and (threads <= 0 or threads % WARP):
            raise Fault(f"{self.name} is given {threads} threads, which is not a positive multiple of {WARP}")
        if warp in current.warps:
            raise Fault(f"the warp arrives twice in one round of {self.name}")
        if current.warps and self._count(threads) != self._count(current.threads):
            raise Fault(
                f"{self.name} is given {self._count(threads)} threads, "
                f"and earlier arrivals in this round gave {self._count(current.threads)}"
            )
        current.threads = threads
        current.warps.add(warp)
        self.settle()
        return current

    def _count(self, threads: int | None) -> int:
        return threads or WARP * len(self._running | self._round.warps)

    def settle(self) -> None:
        """Ends the round if it is full, which an exit can bring about too."""
        if self._round.warps and WARP * len(self._round.warps) == self._count(self._round.threads):
            self._round.done, self._round = True, Round()

    def describe(self) -> str:
        arrived = self._round.warps
        return f"{self.name}, which has {WARP * len(arrived)} of {self._count(self._round.threads)} threads"


class Wait(NamedTuple):
    """What an instruction yields when it cannot go on."""

    ready: Callable[[], bool]
    describe: Callable[[], str]
    mbarriers: tuple[MBarrier, ...] = ()  # whose copies would help
    expires: bool = False  # whether it gives up when nothing else can run
    poll: Statement | None = None  # the read of global memory that it spins on


# Lets the warps that an arrival has woken run before the one that woke them.
PAUSE = Wait(lambda: True, lambda: "its turn")
