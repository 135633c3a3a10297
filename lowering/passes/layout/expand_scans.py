"""Spells a scan out: within each warp's runs of the axis, then across those runs through shared memory.

A coordinate along the axis is a row of digits, each either a thread's or one of its own values'. The digits below the
first that names a warp make a run.
"""

from turnout.dsl.core.layout import from_modes
from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.statements import Block, Scan, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.tiles import CarryIn, Level, ScanRuns
from turnout.lowering.ir.values import Registers, layouts_of, thread_offset
from turnout.lowering.layouts.axis_layouts import LANE_DIGITS, AxisLayout
from turnout.lowering.passes.contracts import contract, none_left
from turnout.lowering.passes.layout.exchanges import through_shared
from turnout.lowering.passes.properties import LAYOUTS_INFERRED

NO_SCANS = none_left("every scan is spelled out", Scan)


@contract(needs=[LAYOUTS_INFERRED], leaves=[NO_SCANS])
def expand_scans(launch: Launch) -> None:
    launch.body = transform(launch.body, lambda stmt: _expanded(launch, stmt) if isinstance(stmt, Scan) else None)


def _expanded(launch: Launch, scan: Scan) -> Block:
    threads, axis, first = launch.threads, scan.axis, scan.target[0]
    axis_layout, extent = layouts_of(first)[axis], first.shape[axis]
    steps = {digit: axis_layout.threads.stride[digit] for digit in axis_layout.digits}
    run = min((step for digit, step in steps.items() if digit >= LANE_DIGITS), default=extent)
    common = (axis, scan.combine, scan.reverse)
    if run == extent:
        return [ScanRuns(scan.target, scan.values, *common, _levels(axis_layout, run), **scan.at)]

    def along(tile: Value, name: str, size: int, own: AxisLayout) -> Registers:
        shape, axis_layouts = list(tile.shape), list(layouts_of(tile))
        shape[axis], axis_layouts[axis] = size, own
        return Registers(name, tile.dtype, tuple(shape), axis_layouts=tuple(axis_layouts))

    later = from_modes((size, step // run) for size, step in axis_layout.values.flat_modes if step >= run)
    runs = threads.axis_layout({digit: step // run for digit, step in steps.items() if step >= run}, later)
    count = extent // run
    prefixes = tuple(along(tile, "in_run", extent, axis_layout) for tile in scan.target)
    totals = tuple(along(tile, "run_total", count, runs) for tile in scan.target)
    every = tuple(along(tile, "every_total", count, threads.whole(count)) for tile in scan.target)
    return [
        ScanRuns(prefixes + totals, scan.values, *common, _levels(axis_layout, run), **scan.at),
        *through_shared("run_totals", totals, every, scan),
        CarryIn(scan.target, prefixes, *common, every, thread_offset(runs), runs.values, **scan.at),
    ]


def _levels(axis_layout: AxisLayout, run: int) -> tuple[Level, ...]:
    """The digits of a run, lowest first, with neighbouring lane bits together."""
    digits: list[tuple[int, Level]] = [(step, size) for size, step in axis_layout.values.flat_modes if size > 1]
    digits += [(axis_layout.threads.stride[digit], (1 << digit,)) for digit in axis_layout.digits]
    levels: list[Level] = []
    for _, level in sorted(digit for digit in digits if digit[0] < run):
        if levels and isinstance(level, tuple) and isinstance(levels[-1], tuple):
            levels[-1] += level
        else:
            levels.append(level)
    return tuple(levels)
