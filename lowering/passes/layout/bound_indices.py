"""Brings each access's exact coordinates into 32 bits, with room for the sums and differences that later passes make.

A coordinate that provably lies near its tensor is only narrowed. Any other is clamped first, to a place that is just
as wholly past the edge. So no index wraps into a tensor, and kernels whose indices come from sizes pay nothing.
"""

from turnout.dsl.dtypes import i32, i64
from turnout.dsl.ir.expressions import ZERO, Apply, Const, Expr, Value, apply, wide
from turnout.dsl.ir.statements import Access, Assign, Block, Box, Region, Scan, Stmt, Store, Window
from turnout.lowering.analysis.narrowing import Narrowing
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.values import round_up
from turnout.lowering.passes.cleanup.dead_code import without_dead_code
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.properties import NARROW_COORDINATES, ONE_LOOP_OF_WORK
from turnout.runtime.limits import MAX_EXTENT

MARGIN = 2**17
"""How far outside 0 to `MAX_EXTENT` a coordinate may lie."""

LONGEST_AXIS = 2**31 - MAX_EXTENT - 2 * MARGIN
"""With this, the distance from any element of a box to any edge fits an i32."""


@contract(needs=[ONE_LOOP_OF_WORK], leaves=[NARROW_COORDINATES])
def bound_indices(launch: Launch) -> None:
    launch.body = without_dead_code(_Bounder(launch).block(launch.body))


class _Bounder:
    def __init__(self, launch: Launch) -> None:
        self.launch, self.ranges = launch, launch.ranges()
        self.narrowing = Narrowing(self.ranges)

    def block(self, block: Block) -> Block:
        result: Block = []
        for stmt in block:
            if isinstance(stmt, Assign) and stmt.target.dtype is i64:
                result += self.narrowing.with_twin(stmt)
            elif isinstance(stmt, Access):
                result += self.access(stmt)
            elif isinstance(stmt, Region):
                result.append(stmt.but(body=self.block(stmt.body)))
            elif isinstance(stmt, Assign) and any(value.dtype is i64 for value in stmt.reads):
                result.append(self.narrowing.renamed(stmt))
            elif isinstance(stmt, Scan):  # Its function is one expression, which may hold a `cdiv`.
                result.append(stmt.but(combine=tuple(map(self.narrowing.cheapest, stmt.combine))))
            else:
                result.append(stmt)
        return result

    def access(self, stmt: Access) -> Block:
        box, clamps = stmt.access, list[Stmt]()
        if max(box.shape, default=1) > LONGEST_AXIS:
            raise self.launch.refuse(f"a tile may be {LONGEST_AXIS:,} long, and this is {box.shape}", stmt.source)

        def narrowed(exact: Expr, bounded: Expr, name: str) -> Expr:
            low = self.narrowing.low_bits(bounded)
            if bounded == exact or isinstance(low, Const):
                return low
            named = Value(f"{box.tensor.name}_{name}", i32, low.shape)
            clamps.append(Assign(named, low, **stmt.at))
            return named

        exact = [wide(start) for start in box.origin]
        bounded = [self.origin(box, n, isinstance(stmt, Store)) for n in range(len(exact))]
        windows = []
        for window in box.windows:
            start, stop = self.edges(box, window, is_moved=bounded[window.dimension] != exact[window.dimension])
            start, stop = narrowed(wide(window.start), start, "start"), narrowed(wide(window.stop), stop, "stop")
            windows.append(Window(window.dimension, start, stop))
        origin = tuple(narrowed(*pair, "at") for pair in zip(exact, bounded))
        return [*clamps, stmt.but(access=box.but(origin=origin, windows=tuple(windows)))]

    def origin(self, box: Box, dimension: int, is_stored: bool) -> Expr:
        """Where the box starts along one dimension, or a stand-in for that if the box lies past an edge."""
        ranges, exact, size = self.ranges, wide(box.origin[dimension]), box.size(dimension)
        if size == 1:
            # One coordinate is only compared with edges. But TMA faults if a store's is negative.
            needs_sign = is_stored and box.is_dense and len(box.shape) == 2 and self.launch.target.tma_store
            if ranges.fits(exact) and (not needs_sign or ranges.holds(exact >= 0)):
                return exact
        elif ranges.holds(exact >= -MARGIN) and ranges.holds(exact <= MAX_EXTENT + MARGIN):
            return exact
        # The stand-ins are multiples of what divides the coordinate, which decides the width of accesses.
        divisor = ranges.divisor(exact)
        step = divisor if 0 < divisor <= MARGIN else 16
        before, after = -size // step * step, round_up(MAX_EXTENT, step)
        edge = wide(next((w.start for w in reversed(box.windows) if w.dimension == dimension), ZERO))
        if ranges.divisor(exact - edge) % size == 0 and ranges.holds(edge >= 0) and ranges.holds(edge <= MAX_EXTENT):
            # The near edge never cuts the box, so one that starts before it may as well lie past the far edge. That
            # takes one operation, and leaves a start that TMA accepts.
            return edge + apply("unsigned_min", self.distance(edge, exact), after - edge)
        return self.clamped(exact, before, after)

    def distance(self, edge: Expr, exact: Expr) -> Expr:
        """`exact - edge`. A coordinate within a slice is a sum that has that term already."""
        match self.ranges.resolve(exact):
            case Apply(op="add", args=(start, offset)) if self.ranges.divisor(start - edge) == 0:
                return offset
        return exact - edge

    def edges(self, box: Box, window: Window, is_moved: bool) -> tuple[Expr, Expr]:
        start, stop = wide(window.start), wide(window.stop)
        bounded_start, bounded_stop = self.clamped(start, 0, MAX_EXTENT), self.clamped(stop, 0, MAX_EXTENT)
        # That an edge cannot cut the box is easier to prove before either is clamped.
        first, size = wide(box.origin[window.dimension]), box.size(window.dimension)
        if (is_moved or bounded_start != start) and self.ranges.holds(first >= start):
            bounded_start = wide(0)
        if (is_moved or bounded_stop != stop) and self.ranges.holds(first + size <= stop):
            bounded_stop = wide(MAX_EXTENT)
        return bounded_start, bounded_stop

    def clamped(self, exact: Expr, least: int, most: int) -> Expr:
        """Clamps only on a side where the coordinate may be too far out."""
        result = exact if self.ranges.holds(exact >= -MARGIN) else apply("max", exact, least)
        return result if self.ranges.holds(exact <= MAX_EXTENT + MARGIN) else apply("min", result, most)
