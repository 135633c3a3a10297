"""One launch on its way through the passes."""

from dataclasses import dataclass, field
from functools import cached_property

from turnout.dsl.errors import KernelError
from turnout.dsl.ir.expressions import Expr, Source, Value, mistake
from turnout.dsl.ir.statements import Assign, Block, Matmul, Tensor, each
from turnout.dsl.schedule import Schedule
from turnout.lowering.analysis.ranges import Facts
from turnout.lowering.ir.machine import BLOCK, GROUP, SHARED_BASE, THREAD, WARP_INDEX, Buffer, Ring
from turnout.lowering.layouts.axis_layouts import Threads
from turnout.lowering.targets.archs import RESERVED_BYTES, WARP, WARPGROUP, Target

BUILT_IN = (THREAD, GROUP, WARP_INDEX, BLOCK, SHARED_BASE)
TRANSPOSERS = Threads((2, 1))


@dataclass
class Launch:
    name: str
    target: Target
    schedule: Schedule
    tensors: tuple[Tensor, ...]
    host: Block  # scalars and requirements, evaluated before any launch
    body: Block
    source: Source | None
    wgmma: bool = field(init=False)
    heights: set[int] = field(init=False)  # the rows of its matmuls
    rings: list[Ring] = field(default_factory=list)  # those that have barriers
    buffers: list[Buffer] = field(default_factory=list)
    tickets: Ring | None = None  # carries work items, drawn from the counter, from the producer to the consumers
    transposes: bool = False  # Some of the producer's warps transpose 8-bit operands.
    shared_bytes: int = 0
    blocks: Expr | None = None
    counter: Value | None = None  # the address of a zero that the launch leaves zero

    def __post_init__(self) -> None:
        # A warpgroup is four warps down the rows. Other shapes use mma.sync, on every target.
        self.heights = {product.target.shape[0] for product in each(Matmul, self.body)}
        self.wgmma = self.target.warpgroups and self.schedule.warps[0] % 4 == 0 and bool(self.heights)

    @cached_property
    def threads(self) -> Threads:
        return Threads(self.schedule.warps, self.schedule.blocks)

    def for_product(self, rows: int) -> Threads:
        """The warps as a matmul has them. If another's rows suit them all and its own do not, some take columns."""
        (down, across), least = self.schedule.warps, 4 if self.wgmma else 1
        for fewer in range(down, 0, -least) if any(height % (16 * down) == 0 for height in self.heights) else ():
            if down % fewer == 0 and rows % (16 * fewer) == 0:
                threads = Threads((fewer, across * down // fewer), self.schedule.blocks)
                if threads.radices == self.threads.radices:
                    return threads
        return self.threads

    @property
    def producers(self) -> Threads:
        """Those that issue the producer's cp.async: its whole warpgroup, less any warps that transpose."""
        return Threads((WARPGROUP // WARP - TRANSPOSERS.warps[0] * self.transposes, 1))

    def copiers(self, by_producer: bool) -> Threads:
        return self.producers if by_producer else self.threads

    @property
    def groups(self) -> int:
        """Compute warpgroups."""
        return self.schedule.threads // WARPGROUP

    @property
    def cluster(self) -> int:
        """Blocks in a cluster: they take neighbouring work items, or share one."""
        return self.schedule.cluster[0] * self.schedule.cluster[1] * self.schedule.blocks

    @property
    def block_threads(self) -> int:
        """A launch with rings has one more warpgroup, for the producer."""
        return self.schedule.threads + WARPGROUP * bool(self.rings)

    @property
    def shared_limit(self) -> int:
        """The most shared memory with which the resident blocks fit. Each costs the hardware a little more."""
        return (self.target.shared_bytes + RESERVED_BYTES) // self.schedule.resident - RESERVED_BYTES

    def facts(self) -> Facts:
        ranges = {THREAD: self.threads.count, GROUP: max(self.groups, 1), BLOCK: 2**31 - 1}
        return Facts(self.host, self.body, self.tensors, ranges)

    def on_host(self, name: str, expr: Expr) -> Expr:
        """Has the host compute a scalar, which then reaches the kernel as a parameter."""
        if not getattr(expr, "args", ()):
            return expr
        for stmt in self.host:
            if isinstance(stmt, Assign) and stmt.value == expr and stmt.target.name == name:
                return stmt.target
        value = Value(name, expr.dtype)
        self.host.append(Assign(value, expr))
        return value

    def refuse(self, message: str, source: Source | None = None) -> KernelError:
        return mistake(source or self.source, f"on {self.target.arch}, {message}")
