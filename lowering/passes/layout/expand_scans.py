"""Spells a scan out: within each warp's runs of the axis, then across those runs through shared memory.

A coordinate along the axis is a row of digits, each either a thread's or one of its own values'. The digits below the
first that names a warp make a run. A reduction by the user's function goes the same way, and keeps only the totals.
"""

from turnout.dsl.core import Layout
from turnout.dsl.core.layout import from_modes
from turnout.dsl.ir.statements import Block, Fold, Scan, Stmt, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.tiles import CarryIn, FoldRuns, Level, ScanRuns
from turnout.lowering.ir.values import Registers, layouts_of, thread_offset
from turnout.lowering.layouts.axis_layouts import LANE_DIGITS, AxisLayout
from turnout.lowering.passes.contracts import contract, none_left
from turnout.lowering.passes.layout.exchanges import through_shared
from turnout.lowering.passes.properties import LAYOUTS_INFERRED

NO_SCANS = none_left("every scan is spelled out", Scan)


@contract(needs=[LAYOUTS_INFERRED], leaves=[NO_SCANS])
def expand_scans(launch: Launch) -> None:
    def expanded(stmt: Stmt) -> Block | None:
        if not isinstance(stmt, Scan):
            return None
        return _folded(launch, stmt) if isinstance(stmt, Fold) else _scanned(launch, stmt)

    launch.body = transform(launch.body, expanded)


def _scanned(launch: Launch, scan: Scan) -> Block:
    axis_layout, extent = layouts_of(scan.target[0])[scan.axis], scan.target[0].shape[scan.axis]
    run, runs = _runs(launch, axis_layout, extent)
    common = (scan.axis, scan.combine, scan.reverse)
    if run == extent:
        return [ScanRuns(scan.target, scan.values, *common, _levels(axis_layout, run), **scan.at)]
    count = extent // run
    prefixes = _along(scan, "in_run", extent, axis_layout)
    totals = _along(scan, "run_total", count, runs)
    every = _along(scan, "every_total", count, launch.threads.whole(count))
    return [
        ScanRuns(prefixes + totals, scan.values, *common, _levels(axis_layout, run), **scan.at),
        *through_shared("run_totals", totals, every, scan),
        CarryIn(scan.target, prefixes, *common, every, thread_offset(runs), runs.values, **scan.at),
    ]


def _folded(launch: Launch, fold: Fold) -> Block:
    threads, axis_layout = launch.threads, layouts_of(fold.values[0])[fold.axis]
    if fold.commutative:  # The elements may then be taken to lie in the handiest order: a thread's own first.
        strides = threads.strides(sorted(axis_layout.digits), axis_layout.count)
        axis_layout = threads.axis_layout(strides, Layout(axis_layout.count))
    extent = fold.values[0].shape[fold.axis]
    run, runs = _runs(launch, axis_layout, extent)
    common = (fold.axis, fold.combine, False)
    if run == extent:
        return [FoldRuns(fold.target, fold.values, *common, _levels(axis_layout, run), **fold.at)]
    count = extent // run
    totals = _along(fold, "run_total", count, runs)
    every = _along(fold, "every_total", count, threads.whole(count))
    return [
        FoldRuns(totals, fold.values, *common, _levels(axis_layout, run), **fold.at),
        *through_shared("run_totals", totals, every, fold),
        FoldRuns(fold.target, every, *common, (count,), **fold.at),
    ]


def _runs(launch: Launch, axis_layout: AxisLayout, extent: int) -> tuple[int, AxisLayout]:
    """The length of a run, and who holds each run."""
    steps = {digit: axis_layout.threads.stride[digit] for digit in axis_layout.digits}
    run = min((step for digit, step in steps.items() if digit >= LANE_DIGITS), default=extent)
    later = from_modes((size, step // run) for size, step in axis_layout.values.flat_modes if step >= run)
    return run, launch.threads.axis_layout({digit: step // run for digit, step in steps.items() if step >= run}, later)


def _along(scan: Scan, name: str, size: int, own: AxisLayout) -> tuple[Registers, ...]:
    """Tiles like the scan's results, but for their size and layout along its axis."""
    shape, axis_layouts = list(scan.target[0].shape), list(layouts_of(scan.target[0]))
    shape[scan.axis], axis_layouts[scan.axis] = size, own
    return tuple(Registers(name, tile.dtype, tuple(shape), axis_layouts=tuple(axis_layouts)) for tile in scan.target)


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
