"""For `distribute_work`: numbers a launch's work items, and decodes a number into the coordinates of `tn.tiles`.

The first coordinate usually runs fastest. In bands, the work is cut across one coordinate, and each band is finished
before the next, so that blocks which run at the same time share their operands in L2:

    group=2         0  2  4  6
                    1  3  5  7          the first coordinate runs down, and the second across
                    8 10 12 14
                    9 11 13 15

A cluster takes one number, and its blocks take neighbouring coordinates.
"""

import math
from collections.abc import Sequence

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.expressions import ZERO, Const, Expr, Value, apply, as_expr
from turnout.dsl.ir.statements import Assign, Block, Tiles
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.values import BLOCK, define
from turnout.lowering.passes.thread.reciprocals import host_quotient


class WorkOrder:
    def __init__(self, launch: Launch, work: Tiles) -> None:
        self.launch, self.interleave = launch, work.interleave
        self.is_interleaved = work.interleave != Const(1, i32)
        if launch.schedule.group and self.is_interleaved:
            raise launch.refuse(
                "the schedule's group and the interleave of tn.tiles each set the order of work; keep one"
            )
        self.cluster = [*launch.schedule.cluster, *(1 for _ in work.extents)]
        self.counts = [
            launch.on_host(f"{coordinate.name or 'item'}_count", apply("max", extent, 0) // size)
            for coordinate, extent, size in zip(work.target, work.extents, self.cluster)
        ]
        self.rest_count = launch.on_host("rest_count", math.prod(self.counts[1:], start=as_expr(1)))
        self.total = launch.on_host("total", self.counts[0] * self.rest_count)

    def decoded(self, item: Value, coordinates: Sequence[Value]) -> Block:
        """The statements that work out an item's coordinates."""
        launch, plan, counts = self.launch, self.launch.schedule, self.counts
        block: Block = []
        if plan.group:
            first, rest = self._in_bands(
                block, item, as_expr(plan.group // plan.cluster[0]), counts[0], self.rest_count
            )
        elif self.is_interleaved:
            rest, first = self._in_bands(block, item, self.interleave, self.rest_count, counts[0])
        else:
            rest = _named(block, "rest", host_quotient(launch, item, counts[0])) if len(counts) > 1 else ZERO
            first = item - rest * counts[0]
        numbers = [counts[0] - 1 - first if plan.last_first else first]
        for count in counts[1:-1]:
            whole = _named(block, "rest", rest)
            rest = _named(block, "rest", host_quotient(launch, whole, count))
            numbers.append(whole - rest * count)
        numbers.append(rest)
        down, across = plan.cluster
        ranks = [BLOCK % down, BLOCK // down % across, *(ZERO for _ in counts)]
        for coordinate, number, size, rank in zip(coordinates, numbers, self.cluster, ranks):
            block.append(Assign(coordinate, number * size + rank))
        return block

    def _in_bands(self, block: Block, item: Value, wanted: Expr, banded: Expr, other: Expr) -> tuple[Expr, Expr]:
        """The two coordinates whose counts are `banded` and `other`. The last band may be narrower than `wanted`."""
        launch = self.launch
        size = launch.on_host("band_size", apply("max", apply("min", wanted, banded), 1))
        band = host_quotient(launch, item, launch.on_host("band_items", size * other))
        start = _named(block, "band_start", band * size)
        width = _named(block, "band_width", apply("min", banded - start, size))
        in_band = _named(block, "in_band", item - start * other)
        across = _named(block, "across", apply("udiv", in_band, width))
        return start + in_band - across * width, across


def _named(block: Block, name: str, expr: Expr) -> Expr:
    return expr if isinstance(expr, Value) else define(block, name, expr)
