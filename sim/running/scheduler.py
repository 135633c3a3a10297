"""Runs a launch: which warp goes next, when copies land, and what to say when nothing can.

The order is fixed, and chosen to make mistakes show. A warp runs until it blocks, and the one that blocked last
resumes first, which spreads warps as far apart as their barriers allow and reverses their order at each one.
A copy counted on an mbarrier lands only when no warp can run without it.

Left to chance, warps are drawn at random, may step aside at any barrier or wait, and copies may land early.
"""

import math
import random
from collections.abc import Iterator

from turnout.dsl.errors import DeviceError
from turnout.sim.faults import Fault
from turnout.sim.loading.program import Program
from turnout.sim.machine.copy_groups import BulkQueue
from turnout.sim.machine.lanes import lane_numbers, runs
from turnout.sim.machine.registers import Dim3
from turnout.sim.machine.state import Cluster, Launch, Path, Warp
from turnout.sim.running import interpreter

_CHANCE = 0.3


class Scheduler:
    def __init__(
        self,
        name: str,
        program: Program,
        launch: Launch,
        multiprocessors: int,
        chance: random.Random | None,
        ends: int | None,
    ) -> None:
        self._name, self._program, self._launch = name, program, launch
        self._capacity = max(multiprocessors // launch.resources.cluster, 1)  # in clusters
        self._queued = _clusters(launch.grid, launch.resources.cluster, ends)
        self._random = chance
        self._warps: list[Warp] = []  # the last has run most recently
        self._stores: list[BulkQueue] = []  # of warps that have exited
        self._stalled_at: dict[Warp, int] | None = None

    def run(self) -> None:
        for _ in range(self._capacity):
            if not self._admit():
                break
        while self._warps:
            if self._random:
                self._random.shuffle(self._warps)
                if self._by_chance() and self._land():
                    self._stalled_at = None
            if chosen := self._choose():
                self._resume(*chosen)
            elif self._land():
                self._stalled_at = None
            elif not self._expire():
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

    def _choose(self) -> tuple[Warp, Path] | None:
        for warp in reversed(self._warps):
            if path := interpreter.runnable(warp):
                return warp, path
        return None

    def _resume(self, warp: Warp, path: Path) -> None:
        self._warps.remove(warp)
        try:
            paused = interpreter.run(self._program, warp, path, briefly=self._by_chance())
        except Fault as fault:
            raise DeviceError(f"Kernel `{self._name}` faulted at {warp.statement} in {warp}: {fault}.") from None
        if paused:  # It goes to the back of the line, and the warps that wait on an mbarrier go to the front.
            self._warps.sort(key=lambda other: any(path.wait and path.wait.mbarriers for path in other.paths))
            self._warps.insert(0, warp)
        elif warp.live:
            self._warps.append(warp)
        else:
            self._stores += [queue for queue in warp.bulk.values() if queue.writing]
            if not warp.block.cluster.running:
                warp.block.cluster.release()
                self._admit()

    def _land(self) -> bool:
        """Lands the copies of one mbarrier, for the warp that has waited longest."""
        for warp in self._warps:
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
        """Lets every `try_wait` fail and every long loop go on, unless that changed nothing the last time."""
        state = {warp: warp.fingerprint() for warp in self._warps}
        if state == self._stalled_at:
            return False
        self._stalled_at = state
        for path in (path for warp in self._warps for path in warp.paths):
            if path.wait and path.wait.expires:
                path.wait = None
        return True

    def _deadlock(self) -> str:
        waiting: dict[tuple[Dim3, str], list[int]] = {}
        for warp in sorted(self._warps, key=lambda warp: (warp.block.index, warp.index)):
            for path in warp.paths:
                assert path.wait
                node = self._program.nodes[path.node]
                where = node.statement if path.task or path.wait.expires else node.meeting
                lanes = f" (lanes {runs(lane_numbers(path.lanes).tolist())})" if len(warp.paths) > 1 else ""
                what = f"{lanes} at {where}, for {path.wait.describe()}"
                waiting.setdefault((warp.block.index, what), []).append(warp.index)
        clauses = [
            f"block {block}, {'warps' if len(warps) > 1 else 'warp'} {runs(warps)}{what}"
            for (block, what), warps in waiting.items()
        ]
        return f"Kernel `{self._name}` is in deadlock. These wait: {'; '.join(clauses)}."


def _clusters(grid: Dim3, size: int, ends: int | None) -> Iterator[Dim3]:
    """The first block of each cluster that is to run."""
    every = range(0, math.prod(grid), size)
    starts = [*every[:ends], *every[-ends:]] if ends and len(every) > 2 * ends else every
    return ((n % grid[0], n // grid[0] % grid[1], n // grid[0] // grid[1]) for n in starts)
