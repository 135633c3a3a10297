"""Numbers a launch's work items, sizes its grid, and has each block decode its items' coordinates."""

import math

from turnout.dsl.dtypes import i32, i64
from turnout.dsl.ir.expressions import Const, Expr, Input, Value, apply, as_expr
from turnout.dsl.ir.statements import Assign, Block, Require, Stmt, Tiles, each, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import BLOCK, Items
from turnout.lowering.passes.thread.choose_divisions import host_quotient
from turnout.runtime.limits import MAX_EXTENT


def distribute_work(launch: Launch) -> None:
    plan, work = launch.schedule, each(Tiles, launch.body)[0]
    sizes = (*plan.cluster, *[1] * len(work.extents))
    counts = [
        launch.on_host(f"{coordinate.name or 'item'}_count", apply("max", extent, 0) // size)
        for coordinate, extent, size in zip(work.target, work.extents, sizes)
    ]
    rest = launch.on_host("rest_count", math.prod(counts[1:], start=as_expr(1)))
    total = launch.on_host("total", counts[0] * rest)
    launch.host.append(
        Require(total <= MAX_EXTENT // launch.cluster, f"a launch has at most {MAX_EXTENT:,} work items")
    )
    clusters = total
    if plan.persistent:
        usable = Input("multiprocessors", "", 0, i32) - apply("max", work.spare, 0)
        clusters = apply("min", total, apply("max", usable * plan.resident // launch.cluster, 1))
    launch.blocks = clusters * launch.cluster
    if plan.balance:
        launch.counter = Value("counter", i64)
        launch.host.append(Assign(launch.counter, Input("workspace", "", 0, i64)))
    interleaved = work.interleave != Const(1, i32)
    if plan.group and interleaved:
        raise launch.refuse("the schedule's group and the interleave of tn.tiles each set the order of work; keep one")

    def numbered(tiles: Stmt) -> Block | None:
        if not isinstance(tiles, Tiles):
            return None
        item, block = Value("item", i32), []

        def let(name: str, expr: Expr) -> Expr:
            if isinstance(expr, Value):
                return expr
            block.append(Assign(Value(name, i32), expr, source=tiles.source))
            return block[-1].target

        def in_bands(wanted: Expr, banded: Expr, other: Expr) -> tuple[Expr, Expr]:
            """Within a band of one coordinate, that coordinate runs fastest."""
            size = launch.on_host("band_size", apply("max", apply("min", wanted, banded), 1))
            start = let("band_start", host_quotient(launch, item, launch.on_host("band_items", size * other)) * size)
            width, inside = let("band_width", apply("min", banded - start, size)), let("in_band", item - start * other)
            across = let("across", apply("udiv", inside, width))
            return start + inside - across * width, across

        if plan.group:
            first, later = in_bands(as_expr(plan.group // plan.cluster[0]), counts[0], rest)
        elif interleaved:
            later, first = in_bands(work.interleave, rest, counts[0])
        else:
            later = let("later", host_quotient(launch, item, counts[0])) if len(counts) > 1 else as_expr(0)
            first = item - later * counts[0]
        numbers = [counts[0] - 1 - first if plan.last_first else first]
        for count in counts[1:-1]:
            whole = let("later", later)
            later = let("later", host_quotient(launch, whole, count))
            numbers.append(whole - later * count)
        ranks = [BLOCK % plan.cluster[0], BLOCK // plan.cluster[0] % plan.cluster[1], *[as_expr(0)] * len(counts)]
        for coordinate, number, size, rank in zip(tiles.target, [*numbers, later], sizes, ranks):
            block.append(Assign(coordinate, number * size + rank, source=tiles.source))
        return [Items(item, total, body=[*block, *tiles.body], source=tiles.source)]

    launch.body = transform(launch.body, numbered)
