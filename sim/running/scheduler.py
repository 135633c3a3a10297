"""Runs a launch: which warp goes next, when copies land, and what to say when nothing can.

The order is fixed, and chosen to make mistakes show. A warp runs until it blocks, and the one that blocked last
resumes first, which spreads warps as far apart as their barriers allow and reverses their order at each one.
A copy counted on an mbarrier lands only when no warp can run without it.

An atomic by one thread may draw a work item. So a cluster steps aside after its first, until every other has made one,
and from then on the cluster that drew last runs whenever it can. Later items thus go first, and leave a wait as soon as
its flag allows.

Left to chance, warps are drawn at random, may step aside at any barrier or wait, and copies may land early.
"""

import itertools
import math
import random
from collections.abc import Iterator

from turnout.dsl.errors import DeviceError
from turnout.sim.faults import Fault
from turnout.sim.loading.program import Program
from turnout.sim.machine.copy_groups import BulkQueue
from turnout.sim.machine.lanes import lane_numbers, runs
from turnout.sim.machine.registers import Dim3
from turnout.sim.machine.state import Block, Cluster, Launch, Path, Warp
from turnout.sim.running import interpreter

_CHANCE = 0.3
_MOST_CLAUSES = 12  # in the report of a deadlock


class Scheduler:
    def __init__(
        self,
        name: str,
        program: Program,
        launch: Launch,
        multiprocessors: int,
        chance: random.Random | None,
        queued: Iterator[Dim3],
    ) -> None:
        self._name, self._program, self._launch = name, program, launch
        self._capacity = max(multiprocessors // launch.resources.cluster, 1)  # in clusters
        self._queued = queued
        self._random = chance
        self._warps: list[Warp] = []  # the last has run most recently
        self._stores: list[BulkQueue] = []  # of warps that have exited
        self._stalled_at: dict[Block, int] | None = None
        self._draws = itertools.count()
        self._drew: dict[Cluster, int] = {}  # of running clusters: when each made its first atomic of one thread

    def run(self) -> None:
        for _ in range(self._capacity):
            if not self._admit():
                break
        while self._warps:
            if self._random:
                self._random.shuffle(self._warps)
                if self._by_chance() and self._land(self._warps):
                    self._stalled_at = None
            if not any(self._advance(warps) for warps in self._by_priority()) and not self._expire():
                raise DeviceError(self._deadlock())
        for queue in self._stores:
            queue.write(math.inf)

    def _by_chance(self) -> bool:
        return self._random is not None and self._random.random() < _CHANCE

    def _admit(self) -> bool:
        """Starts the next cluster. Returns whether there was one."""
        first = next(self._queued, None)
        if first and self._program.nodes:
            warps = [warp for block in Cluster(self._launch, first).blocks for warp in block.warps]
            self._warps[:0] = warps
        return first is not None

    def _by_priority(self) -> list[list[Warp]]:
        """Groups of warps. One runs only while those before it cannot."""
        if self._random or not self._drew:
            return [self._warps]
        groups: dict[float, list[Warp]] = {}
        for warp in self._warps:
            groups.setdefault(self._drew.get(warp.block.cluster, math.inf), []).append(warp)
        return [groups[draw] for draw in sorted(groups, reverse=True)]

    def _advance(self, warps: list[Warp]) -> bool:
        """Runs one of these warps, or lands copies for one. Returns whether it could."""
        for warp in reversed(warps):
            if path := interpreter.runnable(warp):
                self._resume(warp, path)
                return True
        if self._land(warps):
            self._stalled_at = None
            return True
        return False

    def _resume(self, warp: Warp, path: Path) -> None:
        self._warps.remove(warp)
        try:
            paused = interpreter.run(self._program, warp, path, briefly=self._by_chance())
        except Fault as fault:
            raise DeviceError(f"Kernel `{self._name}` faulted at {warp.statement} in {warp}: {fault}.") from None
        if warp.steps_aside:
            warp.steps_aside = False
            self._drew.setdefault(warp.block.cluster, next(self._draws))
        if paused:  # It goes to the back of the line, and the warps that wait on an mbarrier go to the front.
            self._warps.sort(key=lambda other: any(path.wait and path.wait.mbarriers for path in other.paths))
            self._warps.insert(0, warp)
        elif warp.live:
            self._warps.append(warp)
        else:
            self._stores += [queue for queue in warp.bulk.values() if queue.writing]
            if not warp.block.cluster.running:
                self._drew.pop(warp.block.cluster, None)
                warp.block.cluster.release()
                self._admit()

    def _land(self, warps: list[Warp]) -> bool:
        """Lands the copies of one mbarrier, for the warp that has waited longest."""
        for warp in warps:
            for mbarrier in (mbarrier for path in warp.paths if path.wait for mbarrier in path.wait.mbarriers):
                try:
                    if mbarrier.land():
                        return True
                except Fault as fault:
                    copy = mbarrier.inbound[0].statement
                    raise DeviceError(
                        f"Kernel `{self._name}` faulted when {copy} landed for {warp}: {fault}."
                    ) from None
        return False

    def _expire(self) -> bool:
        """Lets every `try_wait` fail and every spin or long loop go on, unless that changed nothing the last time."""
        state = {block: block.fingerprint() for block in {warp.block for warp in self._warps}}
        if state == self._stalled_at:
            return False
        self._stalled_at = state
        for path in (path for warp in self._warps for path in warp.paths):
            if path.wait and path.wait.expires:
                path.wait = None
        return True

    def _deadlock(self) -> str:
        """A spin on global memory comes first, since the rest of its block waits only for that."""
        spins: dict[tuple[Dim3, str], list[int]] = {}
        others: dict[tuple[Dim3, str], list[int]] = {}
        for warp in sorted(self._warps, key=lambda warp: (warp.block.index, warp.index)):
            for path in warp.paths:
                assert path.wait
                node = self._program.nodes[path.node]
                where = path.wait.poll or (node.statement if path.task or path.wait.expires else node.meeting)
                lanes = f" (lanes {runs(lane_numbers(path.lanes).tolist())})" if len(warp.paths) > 1 else ""
                what = f"{lanes} at {where}, for {path.wait.describe()}"
                (spins if path.wait.poll else others).setdefault((warp.block.index, what), []).append(warp.index)
        clauses = [
            f"block {block}, {'warps' if len(warps) > 1 else 'warp'} {runs(warps)}{what}"
            for (block, what), warps in (spins | others).items()
        ]
        if len(clauses) > _MOST_CLAUSES:
            clauses[_MOST_CLAUSES:] = [f"and {len(clauses) - _MOST_CLAUSES} more"]
        message = f"Kernel `{self._name}` is in deadlock. These wait: {'; '.join(clauses)}."
        if spins and any(self._queued):
            message += " Other blocks cannot start until one of these ends."
        return message


def first_blocks(grid: Dim3, size: int, ends: int | None, descending: bool) -> Iterator[Dim3]:
    """The first block of each cluster that is to run, in the order that they start."""
    every = range(0, math.prod(grid), size)
    starts = [*every[:ends], *every[-ends:]] if ends and len(every) > 2 * ends else every
    if descending:
        starts = starts[::-1]
    return ((n % grid[0], n // grid[0] % grid[1], n // grid[0] // grid[1]) for n in starts)
