"""Which loads can run ahead of their place in the kernel, in another warp or in an earlier trip."""

from collections.abc import Callable, Iterable, Sequence

from turnout.dsl.dtypes import i32, i64
from turnout.dsl.ir.expressions import Value, values_in
from turnout.dsl.ir.statements import Assign, Block, Declare, Load, Loop, Region, Stmt, each, stored_tensors, writes
from turnout.lowering.analysis.slices import Sources, is_pure

TABLE_DTYPES = (i32, i64)


def address_within(before: Block, load: Stmt) -> Block | None:
    """Those of the statements before a load that work its address out, if all of them can move up with it."""
    wanted = set(load.reads)
    found: Block = []
    for stmt in reversed(before):
        if not wanted.isdisjoint(writes([stmt])):
            if not isinstance(stmt, Assign | Load) or stmt.target.mutable:
                return None
            wanted.update(stmt.reads)
            found.append(stmt)
    return found[::-1]


class EarlyAddresses:
    def __init__(self, body: Block, lies_in_shared: Callable[[Load], bool]) -> None:
        self.sources, self.stored, self.lies_in_shared = Sources(body), stored_tensors(body), lies_in_shared
        coordinates = [expr for load in each(Load, body) for expr in load.access.expressions()]
        steering = [value for region in each(Region, body) for value in region.reads]
        self.followed = self.sources([*steering, *(value for expr in coordinates for value in values_in(expr))])
        """All that decides what is loaded."""

    def is_table(self, load: Load) -> bool:
        """Whether it looks indices up, such as those of pages. Whoever runs ahead then loads it again."""
        return load.target.dtype in TABLE_DTYPES and load.target in self.followed

    def moves_with(self, load: Load, loop: Loop) -> bool:
        return loop.target in self.sources(load.reads)

    def obstacle(self, load: Load, around: Sequence[Region]) -> str | None:
        """Why a load in these regions cannot run ahead, if it cannot."""
        if load.access.tensor in self.stored:
            return f"the same launch stores to {load.access.tensor.name}"
        return self._dependency(load.but(fill=None).reads, around)

    def can_follow(self, around: Sequence[Region]) -> bool:
        """Whether another warp can tell early which way these loops and branches go."""
        if any(isinstance(region, Loop) and region.condition is not None for region in around):
            return False
        return not self._dependency([value for region in around for value in region.reads], around)

    def _dependency(self, values: Iterable[Value], around: Sequence[Region]) -> str | None:
        loops = {region for region in around if isinstance(region, Loop)}
        for value, writers in self.sources(values).items():
            if not all(self._can_run_early(stmt, value, loops) for stmt in writers):
                what = "a variable" if value.mutable else "a result of the launch itself"
                if value.name:
                    what = f"`{value.name}`, {what}"
                return f"its address depends on {what} from {writers[0].source}"
        return None

    def _can_run_early(self, stmt: Stmt, value: Value, loops: set[Loop]) -> bool:
        if value.mutable:  # A scalar that is settled before the load's loops start is as good as a constant.
            is_settled = loops.isdisjoint(self.sources.around[stmt])
            return is_settled and not value.shape and isinstance(stmt, Declare | Assign)
        if isinstance(stmt, Load) and value.shape:
            return self.is_table(stmt) and is_pure(stmt, self.stored) and not self.lies_in_shared(stmt)
        return isinstance(stmt, Region) or is_pure(stmt, self.stored)
