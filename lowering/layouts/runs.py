"""Wide accesses to rows that may be unaligned, or that an edge may cut anywhere. `emit/device/runs.py` shows how."""

from collections.abc import Sequence
from functools import reduce

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.expressions import Expr, Value, apply, const
from turnout.dsl.ir.statements import Block, Box, Load, Store, Window, stored_tensors
from turnout.lowering.ir.accesses import Edges, LoadSpans, Realign, Runs, StoreRuns
from turnout.lowering.ir.values import THREAD, define, layouts_of, thread_offset
from turnout.lowering.layouts import boxes
from turnout.lowering.layouts.axis_layouts import LANE_DIGITS, AxisLayout
from turnout.lowering.layouts.global_addresses import GlobalAddresses
from turnout.lowering.targets.limits import WORD_BYTES

FEWEST_LANES = 4
"""One lane of each group stores its vector in pieces, so smaller groups save nothing."""


class RunAccesses:
    """Each method gives None where plain vectors are as good. Otherwise it adds the scalars it needs to `before`."""

    def __init__(self, addresses: GlobalAddresses) -> None:
        self.addresses, self.ranges = addresses, addresses.ranges
        self.stored = stored_tensors(addresses.launch.body)

    def load(self, stmt: Load, before: Block) -> Realign | None:
        box, tile = stmt.access, stmt.target
        runs = self.runs(box, layouts_of(tile), before)
        if runs is None:
            return None
        size, farthest = tile.dtype.bytes, max(runs.shifts)
        overhang = (
            max(1 << (farthest - 1).bit_length(), WORD_BYTES) if farthest else 0
        )  # bytes, past a run's own vectors
        edges = boxes.row_edges(box)
        if farthest and box.tensor in self.stored:  # Another work item may be writing what lies beside the box.
            origin = box.origin[edges[0].dimension]
            edges.append(Window(edges[0].dimension, origin, origin + box.shape[runs.axis]))
        margins = farthest // size, (overhang - min(runs.shifts)) // size
        readable = self.edges(box, layouts_of(tile)[runs.axis], edges, before, "readable", margins)
        spans = Value(f"{box.tensor.name}_spans", i32)
        fill = const(0, tile.dtype) if stmt.fill is None else stmt.fill
        before.append(LoadSpans(spans, runs, readable, overhang // WORD_BYTES, fill))
        return Realign(tile, spans, runs.axis, **stmt.at)

    def store(self, stmt: Store, before: Block) -> StoreRuns | None:
        layouts, axis = layouts_of(stmt.value), boxes.unit_axis(stmt.access)
        if stmt.add or axis is None:
            return None
        lanes = _neighbouring_lanes(layouts[axis])
        # Lanes that hold copies skip the store, and a shuffle needs the whole warp.
        has_copies = not {digit for along in layouts for digit in along.digits}.issuperset(range(LANE_DIGITS))
        runs = self.runs(stmt.access, layouts, before, may_shift=lanes >= FEWEST_LANES and not has_copies)
        return None if runs is None else StoreRuns(runs, stmt.value, THREAD & (lanes - 1), lanes, **stmt.at)

    def runs(self, box: Box, layouts: Sequence[AxisLayout], before: Block, may_shift: bool = True) -> Runs | None:
        axis = boxes.unit_axis(box)
        if axis is None or (box.inside.shape and box.inside.shape[axis] > 1):
            return None
        along = layouts[axis]
        width = boxes.run_width(box, along.run, self.ranges)
        if width is None:
            return None
        shifts = boxes.shifts(box, width, self.ranges)
        if any(shifts) and not may_shift:
            return None
        length = along.run if any(shifts) else width
        firsts = tuple(int(along.values(n)) for n in range(0, along.count, length))
        rows = self.addresses.of_rows(box, layouts, width, before)
        counts = tuple(1 if n == axis else each.count for n, each in enumerate(layouts))
        edges = self.edges(box, along, boxes.row_edges(box), before, "row")
        return Runs(rows.address, rows.mask, edges, axis, counts, firsts, length, width, shifts)

    def edges(
        self,
        box: Box,
        along: AxisLayout,
        windows: Sequence[Window],
        before: Block,
        name: str,
        margins: tuple[int, int] = (0, 0),
    ) -> Edges:
        """Where all the windows overlap, less a margin at each end. An edge that the box never reaches is left out."""
        dimension = windows[0].dimension
        first, last = box.origin[dimension], boxes.last_coordinate(box, dimension)
        starts = [w.start for w in windows if not self.ranges.holds(first >= w.start + margins[0])]
        stops = [w.stop for w in windows if not self.ranges.holds(last < w.stop - margins[1])]

        def nearest(op: str, edges: list[Expr], margin: int, end: str) -> Expr | None:
            if not edges:
                return None
            edge = reduce(lambda a, b: apply(op, a, b), edges)
            return define(before, f"{box.tensor.name}_{name}_{end}", edge - first - thread_offset(along) + margin)

        return Edges(nearest("max", starts, margins[0], "start"), nearest("min", stops, -margins[1], "stop"))


def _neighbouring_lanes(along: AxisLayout) -> int:
    """How many lanes in a row hold runs that follow one another."""
    strides = [stride for _, stride in along.threads.flat_modes[:LANE_DIGITS]]
    return 1 << next((bit for bit, stride in enumerate(strides) if stride != along.run << bit), LANE_DIGITS)
