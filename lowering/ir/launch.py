"""One launch on its way through the passes: its statements, and what the passes have decided about it so far."""

from dataclasses import dataclass, field
from functools import cached_property

from turnout.dsl.errors import KernelError
from turnout.dsl.ir.expressions import Apply, Expr, Source, Value, mistake
from turnout.dsl.ir.statements import Assign, Block, Tensor
from turnout.dsl.schedule import Schedule
from turnout.lowering.analysis.ranges import RangeAnalysis
from turnout.lowering.ir.extras import Extra
from turnout.lowering.ir.pipelines import Filler, Pipeline
from turnout.lowering.ir.tiles import Exchange
from turnout.lowering.ir.values import BLOCK, GROUP, THREAD, Buffer
from turnout.lowering.ir.work import DrawTogether, Role
from turnout.lowering.layouts.axis_layouts import Threads
from turnout.lowering.targets.archs import Target
from turnout.lowering.targets.limits import RESERVED_BYTES, WARP, WARPGROUP
from turnout.lowering.targets.mma_atoms import WARP_ROWS, MmaAtom

TRANSPOSERS = Threads((2, 1))
"""The last two warps of the producer's warpgroup, in a launch that transposes 8-bit operands."""


@dataclass
class Launch:
    name: str
    target: Target
    schedule: Schedule
    tensors: tuple[Tensor, ...]
    host: Block
    """Scalars and requirements that the host works out before it launches anything. Passes only append to it."""
    body: Block
    source: Source | None
    waits: bool = False
    """Whether a work item may wait for earlier ones, so that all must start in order."""
    forgone: frozenset[Extra] = frozenset()
    """The extras that it must do without, since it was refused with them."""
    taken: set[Extra] = field(default_factory=set)

    # Set by `select_atoms`:
    mma_atoms: set[MmaAtom] = field(default_factory=set)
    heights: set[int] = field(default_factory=set)
    """The number of rows of each of its matmuls."""
    may_have_producer: bool = False
    """Whether loads may be given to a warpgroup of their own."""

    # Set by `promote_to_shared`, `specialise_warps`, `allocate_shared` and `distribute_work`, in that order:
    transposes: bool = False
    """Whether some of the producer's warps transpose 8-bit operands."""
    pipelines: list[Pipeline] = field(default_factory=list)
    """Those that have mbarriers. A launch has a producer if there are any."""
    buffers: list[Buffer] = field(default_factory=list)
    shared_bytes: int = 0
    blocks: Expr | None = None
    """The size of the grid."""
    counter: Value | None = None
    """The address of the dynamic tile scheduler's counter, which is zero before the launch and after it."""

    first_draw: DrawTogether | None = None
    """In a launch that waits: how each block comes by the number that takes the place of its own."""

    exchanges: list[Exchange] = field(default_factory=list)
    """Those that `expand_regroups` has sent through shared memory, for `turnout explain`."""

    @cached_property
    def threads(self) -> Threads:
        """The compute threads."""
        return Threads(self.schedule.warps, self.schedule.blocks)

    @property
    def has_asynchronous_products(self) -> bool:
        return any(atom.asynchronous for atom in self.mma_atoms)

    @property
    def in_warpgroups(self) -> bool:
        """Whether each warpgroup holds whole blocks of a product, 64 rows high, as wgmma and TMA's stores need."""
        return self.may_have_producer and bool(self.heights) and self.schedule.warps[0] % 4 == 0

    def for_product(self, rows: int) -> Threads:
        """How the warps share out a product with so many rows.

        That is usually as the schedule says. But in a launch whose products differ in height, one may be too low for
        that many warps. Some of them then move from its rows to its columns.
        """
        down, across = self.schedule.warps
        if not any(height % (WARP_ROWS * down) == 0 for height in self.heights):
            return self.threads
        together = 4 if self.in_warpgroups else 1
        for fewer in range(down, 0, -together):
            if down % fewer == 0 and rows % (WARP_ROWS * fewer) == 0:
                threads = Threads((fewer, across * down // fewer), self.schedule.blocks)
                if threads.radices == self.threads.radices:
                    return threads
        return self.threads

    @property
    def producers(self) -> Threads:
        """The threads that issue the producer's cp.async: its whole warpgroup, less any warps that transpose."""
        warps = WARPGROUP // WARP
        if self.transposes:
            warps -= TRANSPOSERS.warps[0]
        return Threads((warps, 1))

    def copiers(self, by_producer: bool) -> Threads:
        return self.producers if by_producer else self.threads

    @property
    def scheduler(self) -> Pipeline | None:
        """The pipeline that carries work items from the producer, which draws them, to the other roles."""
        return next((pipeline for pipeline in self.pipelines if pipeline.filler is Filler.SCHEDULER), None)

    @property
    def compute(self) -> Role:
        """The role of the compute warps, which `specialise_warps` puts last."""
        role = self.body[-1]
        assert isinstance(role, Role)
        return role

    def set_compute(self, body: Block) -> None:
        self.body = [*self.body[:-1], self.compute.but(body=body)]

    @property
    def groups(self) -> int:
        """The number of compute warpgroups."""
        return self.schedule.threads // WARPGROUP

    @property
    def cluster(self) -> int:
        """The blocks in a cluster. They take neighbouring work items, or share one."""
        return self.schedule.cluster[0] * self.schedule.cluster[1] * self.schedule.blocks

    @property
    def block_threads(self) -> int:
        return self.schedule.threads + (WARPGROUP if self.pipelines else 0)

    @property
    def shared_limit(self) -> int:
        """The most shared memory that a block may use, if the resident blocks are to fit on one multiprocessor."""
        in_all = self.target.cards.shared_bytes + RESERVED_BYTES
        return in_all // self.schedule.resident - RESERVED_BYTES

    def takes(self, extra: Extra) -> bool:
        """Whether a pass may give it an extra. If so, the pass must."""
        if extra not in self.forgone:
            self.taken.add(extra)
        return extra in self.taken

    def ranges(self) -> RangeAnalysis:
        counts = {THREAD: self.threads.count, GROUP: max(self.groups, 1), BLOCK: 2**31 - 1}
        return RangeAnalysis(self.host, self.body, self.tensors, counts)

    def on_host(self, name: str, expr: Expr) -> Expr:
        """Has the host compute a scalar, which then reaches the kernel as a parameter."""
        if not isinstance(expr, Apply):
            return expr
        for stmt in self.host:
            if isinstance(stmt, Assign) and stmt.value == expr and stmt.target.name == name:
                return stmt.target
        value = Value(name, expr.dtype)
        self.host.append(Assign(value, expr))
        return value

    def refuse(self, message: str, source: Source | None = None) -> KernelError:
        """An error at one of the kernel's lines, or else at its `tn.tiles`."""
        return mistake(source or self.source, f"on {self.target.branch}, {message}")
