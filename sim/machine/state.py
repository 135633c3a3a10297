"""The state of a launch: clusters of blocks of warps."""

from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.machine.barriers import Barrier, MBarrier, Round, Wait
from turnout.sim.machine.copy_groups import BulkQueue, CopyQueues
from turnout.sim.machine.lanes import WARP, lane_numbers
from turnout.sim.machine.memory import RANK_SHIFT, SHARED_START, LocalMemory, Memory
from turnout.sim.machine.meter import Meter
from turnout.sim.machine.registers import Dim3, Place, RegisterLayout
from turnout.sim.machine.spins import Watch
from turnout.sim.machine.warpgroup import WARPS, Multiply, MultiplyQueue
from turnout.sim.numerics.dtypes import Array, poison
from turnout.sim.ptx import Statement
from turnout.sim.races.clocks import Clock, Epoch
from turnout.sim.races.detector import Races
from turnout.sim.races.shadow import Access, Shadow

NAMED_BARRIERS = 16


class Resources(NamedTuple):
    """What each block of a kernel is given."""

    threads: int
    cluster: int
    shared_bytes: int
    local_bytes: int
    registers: int  # each thread's at entry, as `setmaxnreg` counts them
    layout: RegisterLayout
    carriers: Array  # the 32-bit slots that a `wgmma` accumulator is in, or may be moved to

    @property
    def warps(self) -> int:
        return -(-self.threads // WARP)


class Launch(NamedTuple):
    resources: Resources
    grid: Dim3
    spaces: dict[str, Memory]  # global, const and param
    races: Races | None = None  # if it is checked
    meter: Meter | None = None  # if it is a sample for the profiler


@dataclass(eq=False)
class Path:
    """Lanes of a warp that are at the same place in the program."""

    node: int
    lanes: int
    wait: Wait | None = None
    task: Generator[Wait, None, None] | None = None  # the instruction that it is in the middle of


@dataclass
class Warpgroup:
    """What the first of its warps to get there did, for the others to match."""

    multiplies: dict[int, Multiply] = field(default_factory=dict)  # by number, until all four have issued it
    register_requests: list[Statement] = field(default_factory=list)


class Cluster:
    def __init__(self, launch: Launch, first: Dim3) -> None:
        self.running: set[int] = set()
        self.barrier = Barrier("the cluster barrier", self.running)
        if launch.races:
            self.channels = launch.races.start_cluster(launch.resources.cluster, launch.resources.warps)
        self.blocks = [Block(launch, self, (first[0] + rank, *first[1:])) for rank in range(launch.resources.cluster)]

    def block(self, rank: int) -> "Block":
        if not 0 <= rank < len(self.blocks):
            raise Fault(f"rank {rank} is outside the cluster of {len(self.blocks)} blocks")
        if not self.blocks[rank].running:
            raise Fault(f"it touches the shared memory of block {self.blocks[rank].index}, which has exited")
        return self.blocks[rank]

    def release(self) -> None:
        """Frees registers and shared memory now. The garbage collector would let a long launch pile them up."""
        for block in self.blocks:
            block.warps.clear()
        self.blocks.clear()


class Block:
    def __init__(self, launch: Launch, cluster: Cluster, index: Dim3) -> None:
        resources = launch.resources
        self.resources, self.cluster, self.index = resources, cluster, index
        self.rank = index[0] % resources.cluster
        self.shared = Memory("shared", poison(resources.shared_bytes), (self.rank << RANK_SHIFT) + SHARED_START)
        self.running: set[int] = set()
        self.barriers = [Barrier(f"barrier {number}", self.running) for number in range(NAMED_BARRIERS)]
        self.mbarriers: dict[int, MBarrier] = {}  # by offset
        self.spare_registers = 0  # given up by `setmaxnreg`, summed over warps
        self.warpgroups: defaultdict[int, Warpgroup] = defaultdict(Warpgroup)
        self.watch = Watch()
        self.races = launch.races
        self.suffix = f" of block {index}" if resources.cluster > 1 else ""  # Messages name it where it has peers.
        if launch.races:
            self.shadow = Shadow(
                "shared", f"shared memory{self.suffix}", resources.shared_bytes, launch.races.statements
            )
            self.visits: dict[int, tuple[Epoch, Statement]] = {}  # from other blocks: each channel's last
        self.warps = [Warp(launch, self, number) for number in range(resources.warps)]

    def check_exit(self) -> None:
        for warp in self.warps:
            for statement in warp.in_flight():
                raise Fault(f"the block exits while warp {warp.index} has {statement} in flight")
            requests = warp.group.register_requests
            if warp.register_requests < len(requests):
                raise Fault(f"warp {warp.index} never joined its warpgroup in {requests[warp.register_requests]}")
        for mbarrier in self.mbarriers.values():
            for copy in mbarrier.inbound:
                if copy.size:
                    raise Fault(f"the block exits with {copy.statement} in flight: no wait on {mbarrier} saw it land")
        if self.races:
            self._check_exit_in_any_order()

    def fingerprint(self) -> int:
        """Changes when the block makes any progress."""
        warps = [] if self.watch.is_hopeless else [warp.fingerprint() for warp in self.warps if warp.live]
        return hash((self.watch.progress, *warps))

    def _check_exit_in_any_order(self) -> None:
        """What reaches its shared memory must be sure to end first, and not just have done so in this run."""
        for epoch, statement in self.visits.values():
            if not self._has_seen(epoch):
                raise Fault(f"the block may exit before another block's {statement} reaches its shared memory")
        for mbarrier in self.mbarriers.values():
            if mbarrier.last_copy:
                epoch, statement = mbarrier.last_copy
                if not self._has_seen(epoch):
                    raise Fault(f"the block may exit with {statement} in flight: no wait saw it land")

    def _has_seen(self, epoch: Epoch) -> bool:
        return any(warp.clock.follows(epoch) for warp in self.warps)


class Warp:
    statement: Statement  # the last that could fault
    batch: Array  # the numbers of the statements that run with it, as a column
    active: int  # the lanes that are running now

    def __init__(self, launch: Launch, block: Block, index: int) -> None:
        resources = launch.resources
        self.block, self.index, self.group = block, index, block.warpgroups[index // WARPS]
        self.cluster_index = block.rank * WARP + index
        self.views = resources.layout.instantiate(
            Place(launch.grid, block.index, resources.cluster, resources.threads, index)
        )
        self.spaces = {**launch.spaces, "shared": block.shared}
        self.live = (1 << min(resources.threads - WARP * index, WARP)) - 1
        self.paths = [Path(0, self.live)]  # in program order
        self.trips = 0  # backward branches taken
        self.spin: Wait | None = None  # after an idle poll: what it will wait for at its next backward branch
        self.steps_aside = False  # after an atomic of one thread: it lets others run at its next barrier
        self.copies = CopyQueues()
        self.bulk: defaultdict[int, BulkQueue] = defaultdict(BulkQueue)  # by lane
        self.multiplies = MultiplyQueue()
        self.cluster_round: Round | None = None  # between its arrival and its wait
        self.registers = resources.registers  # how many each thread may use
        self.register_requests = 0  # the `setmaxnreg`s that it has run
        self.words = self.views[resources.layout.words]  # the 32-bit registers, as (slot, lane)
        self.races, self.meter = launch.races, launch.meter
        if launch.races:
            self.clock = Clock(block.cluster.channels, f"warp {index}{block.suffix}")
            self.unfenced: Array = np.ones(len(self.words), bool)  # by slot: written since the last `wgmma.fence`
        block.running.add(index)
        block.cluster.running.add(self.cluster_index)

    def __str__(self) -> str:
        return f"block {self.block.index}, warp {self.index}"

    def channel(self, what: str, is_async: bool = True, key: int = 0) -> int:
        """The number that clocks know one of its streams of asynchronous work by."""
        return self.clock.channels(f"{self.clock.name}'s {what}", is_async, key)

    def check_access(
        self,
        kind: str,
        memory: Memory,
        addresses: Array,
        size: int,
        epoch: Epoch | None = None,
        statements: Array | None = None,
        record: bool = True,
    ) -> None:
        """Tells the race detector of `size` bytes at each address, which is known to be in bounds.

        An asynchronous operation gives its `epoch`. A batch gives the numbers of its `statements`.
        """
        assert self.races
        numbers = self.statement.number if statements is None else statements
        access = Access(kind, self.clock, epoch or self.clock.now, numbers)
        if memory.name == "shared":
            block = next(block for block in self.block.cluster.blocks if block.shared is memory)
            self.visit(block, access.epoch)
            block.shadow.access(access, addresses - memory.origin, size, record)
        elif memory.name == "global":
            self.races.access_global(access, addresses, size, record)

    def visit(self, block: Block, epoch: Epoch) -> None:
        """Notes that it touches a block's shared memory, which exists only from that block's start to its exit."""
        if block is not self.block:
            if not any(self.clock.follows(Epoch(other.clock.own, 1)) for other in block.warps):
                raise Fault(f"it touches the shared memory of block {block.index}, which may not have started")
            block.visits[epoch.channel] = epoch, self.statement

    @cached_property
    def local(self) -> LocalMemory:
        return LocalMemory(self.block.resources.local_bytes, WARP)

    @property
    def lanes(self) -> Array:
        """The numbers of the active lanes."""
        return lane_numbers(self.active)

    def in_flight(self) -> list[Statement]:
        """What it has issued that still reads or writes shared memory, apart from copies counted on an mbarrier."""
        return [
            *(copy.statement for copy in self.copies.copies),
            *(store.source.statement for queue in self.bulk.values() for store in queue.reading),
            *(multiply.statement for multiply in self.multiplies.by_tag.values()),
        ]

    def exit(self, lanes: int) -> None:
        self.live &= ~lanes
        if not self.live:
            self.block.running.remove(self.index)
            self.block.cluster.running.remove(self.cluster_index)
            for barrier in (*self.block.barriers, self.block.cluster.barrier):
                barrier.settle()
            if not self.block.running:
                self.block.check_exit()

    def fingerprint(self) -> int:
        """Changes when the warp makes any progress."""
        places = [(path.node, path.lanes) for path in self.paths]
        return hash((*places, *(np.ascontiguousarray(view).tobytes() for view in self.views)))
