"""Finds the axes of gathers and scatters along which the indices only count, and makes them dense.

x[rows[:, None], start + columns[None, :]]     is a box of gathered rows, which moves in vectors
x[i, 2 * columns] and x[i, 2 * columns + 1]    are one box of twice the length, which the threads take apart
"""

from collections.abc import Iterator
from typing import NamedTuple

from turnout.dsl.dtypes import i64
from turnout.dsl.ir.expressions import TRUE, ZERO, Apply, Expr, Value, values_in, wide
from turnout.dsl.ir.statements import Access, Block, Box, Load, Stmt, Store, Window, each, transform
from turnout.lowering.analysis.index_steps import IndexSteps
from turnout.lowering.ir.launch import Launch
from turnout.lowering.passes.cleanup.dead_code import without_dead_code
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.layout.bound_indices import LONGEST_AXIS
from turnout.lowering.passes.layout.interleaved_accesses import (
    MOST_INTERLEAVED,
    Strided,
    as_one_axis,
    is_shared_out,
    join_strided,
)
from turnout.lowering.passes.properties import ONE_LOOP_OF_WORK


class _Walk(NamedTuple):
    """The axes of a tile along which one coordinate of its box counts, and no other changes."""

    dimension: int
    steps: dict[int, int]
    """By axis, from the largest step to the smallest."""
    windows: tuple[Window, ...] = ()
    """What the box's mask says along those axes."""

    @property
    def outer(self) -> int:
        return next(iter(self.steps))

    @property
    def is_dense(self) -> bool:
        return list(self.steps.values()) == [1]


@holds_if_none("no gathered axis only counts along a dimension")
def COUNTING_AXES_ARE_DENSE(launch: Launch) -> Iterator[Stmt]:
    finder = _Finder(launch)
    return (stmt for stmt in _gathers(launch.body) if any(walk.is_dense for walk in finder.walks(stmt.access)))


@contract(needs=[ONE_LOOP_OF_WORK], leaves=[COUNTING_AXES_ARE_DENSE])
def find_dense_axes(launch: Launch) -> None:
    gathers = _gathers(launch.body)
    if not gathers:
        return
    finder = _Finder(launch)
    strided: dict[Stmt, Strided] = {}

    def rewritten(stmt: Stmt) -> Block | None:
        if stmt not in gathers or not isinstance(stmt, Access):
            return None
        walks = finder.walks(stmt.access)
        dense = stmt.but(access=finder.walked(stmt.access, [walk for walk in walks if walk.is_dense]))
        sparse = next((walk for walk in walks if not walk.is_dense), None)
        # What a schedule says of a load's shared tile is of the shape that the kernel gave it.
        if sparse and isinstance(dense, Load | Store) and getattr(dense, "name", None) not in launch.schedule.layouts:
            box = finder.walked(stmt.access, walks)
            outer, *inner = sparse.steps
            if not is_shared_out(launch, box.but(shape=tuple(1 if n in inner else s for n, s in enumerate(box.shape)))):
                return [dense]
            if not inner:
                strided[dense] = Strided(box, sparse.steps[outer])
            elif not any(expr.shape for expr in box.expressions()):
                return as_one_axis(dense, box, outer, inner[0])
        return [dense]

    launch.body = finder.steps.with_firsts(transform(launch.body, rewritten))
    launch.body = without_dead_code(join_strided(launch, strided))


def _gathers(body: Block) -> dict[Access, None]:
    return dict.fromkeys(stmt for stmt in each(Access, body) if not stmt.access.is_dense)


class _Finder:
    def __init__(self, launch: Launch) -> None:
        self.ranges = launch.ranges()
        self.steps = IndexSteps(launch.body, self.ranges)

    def walks(self, box: Box) -> list[_Walk]:
        """Those along which the box's mask can be put as windows."""
        found = []
        for dimension in range(len(box.origin)):
            if dimension not in box.dimensions and (walk := self.walk(box, dimension)):
                tests = [test for test in self.tests(box.inside) if self.changes(test, walk)]
                windows = [self.as_windows(test, box, walk) for test in tests]
                if None not in windows and box.shape[walk.outer] * walk.steps[walk.outer] <= LONGEST_AXIS:
                    found.append(walk._replace(windows=tuple(window for some in windows for window in some or ())))
        result = self.walked(box, found)
        # A box with no gathered axis must start at scalars, and a tile of one element is none.
        return [] if result.is_dense and any(expr.shape for expr in result.expressions()) else found

    def walk(self, box: Box, dimension: int) -> _Walk | None:
        """Where memory is contiguous, a small step will do, or two axes that count together as digits do."""
        most = MOST_INTERLEAVED if dimension == box.tensor.unit else 1
        axes = {}  # by step
        for axis in (axis for axis, walked in enumerate(box.dimensions) if walked is None):
            others = [self.steps.step(start, axis) for start in box.origin]
            step = others.pop(dimension)
            if step is not None and 0 < step <= most and all(other == 0 for other in others):
                axes[step] = axis
        if not axes:
            return None
        step = min(axes)
        size = box.shape[axes[step]]
        return _Walk(dimension, {axes[size]: size, axes[1]: 1} if step == 1 and size in axes else {axes[step]: step})

    def changes(self, expr: Expr, walk: _Walk) -> bool:
        return any(self.steps.step(expr, axis) != 0 for axis in walk.steps)

    def walked(self, box: Box, walks: list[_Walk]) -> Box:
        """The box with each walk's outer axis dense, and long enough for all that the walk passes."""
        if not walks:
            return box
        axes = frozenset(axis for walk in walks for axis in walk.steps)
        dimensions, shape = list(box.dimensions), list(box.shape)
        for walk in walks:
            dimensions[walk.outer] = walk.dimension
            shape[walk.outer] *= walk.steps[walk.outer]
        inside: Expr = TRUE
        for test in self.tests(box.inside):
            if not any(self.changes(test, walk) for walk in walks):
                inside &= self.steps.first(test, axes)
        origin = tuple(self.steps.first(start, axes) for start in box.origin)
        windows = (*box.windows, *(window for walk in walks for window in walk.windows))
        return Box(box.tensor, origin, tuple(dimensions), tuple(shape), windows, inside)

    def tests(self, mask: Expr) -> Iterator[Expr]:
        """The parts of a conjunction."""
        match self.definition(mask):
            case Apply(op="and", args=parts):
                for part in parts:
                    yield from self.tests(part)
            case _:
                yield mask

    def definition(self, expr: Expr) -> Expr:
        while isinstance(expr, Value) and expr in self.steps.defined:
            if any(value.mutable for value in values_in(self.steps.defined[expr].value)):
                break
            expr = self.steps.defined[expr].value
        return expr

    def as_windows(self, test: Expr, box: Box, walk: _Walk) -> list[Window] | None:
        """A view through a layout compares coordinates with their edges, which is what a window does."""
        if self.ranges.holds(test):
            return []
        comparison = self.definition(test)
        if not (isinstance(comparison, Apply) and comparison.op in ("ge", "lt")):
            return None
        (coordinate, edge), index = comparison.args, box.origin[walk.dimension]
        steps, index_steps = (
            {axis: step for axis in range(len(box.shape)) if (step := self.steps.step(each, axis)) != 0}
            for each in (coordinate, index)
        )
        if edge.shape or index_steps != walk.steps or steps not in (walk.steps, {walk.outer: 1}):
            return None
        if coordinate.dtype is not i64 and not self.ranges.holds(coordinate >= 0):  # It may have wrapped.
            return None
        start, first = (self.steps.first(each, frozenset(range(len(box.shape)))) for each in (index, coordinate))
        if start.shape or first.shape:
            return None
        pitch = walk.steps[walk.outer] // (steps[walk.outer] or 1)
        dimension, extent = walk.dimension, box.tensor.extents[walk.dimension]
        is_start = comparison.op == "ge"
        in_any_element = wide(index) + (wide(edge) - wide(coordinate)) * pitch
        # An edge that is needless for only some of the parts of pairs is kept, so that their boxes stay alike.
        slack = walk.steps[walk.outer] - 1 if pitch > 1 else 0
        if self.ranges.holds(in_any_element <= -slack if is_start else in_any_element >= wide(extent) + slack):
            return []
        at = wide(start) + (wide(edge) - wide(first)) * pitch
        at = wide(edge) if self.ranges.divisor(in_any_element - wide(edge)) == 0 else at
        return [Window(dimension, at, extent) if is_start else Window(dimension, ZERO, at)]
