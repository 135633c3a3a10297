"""Straight-line steps → closures over a warp.

NumPy costs much the same on 32 values as on 2,000, and unrolled kernels do one thing to many registers. So steps
are sorted into levels by their dependencies, and those of one level and family run as one operation on arrays.
"""

from collections.abc import Callable, Generator
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.isa.forms import Kind, Role
from turnout.sim.loading.steps import SLOTS, Operand, Step
from turnout.sim.machine.barriers import Wait
from turnout.sim.machine.lanes import ALL, lane_flags
from turnout.sim.machine.registers import FILES
from turnout.sim.machine.state import Warp
from turnout.sim.numerics.dtypes import Array

Closure = Callable[[Warp], None]
Blocking = Callable[[Warp], Generator[Wait, None, None]]
Selector = int | slice | Array
Selection = tuple[int, Selector]  # a view, and rows of it
Reader = tuple[int, Callable[[Array], Any]]  # a view, and what picks an operand from it

# Costly steps wait for a level that is a multiple of this, so that chains of cheap ones do not split them up.
_PHASE = 1 << 12


def batch(steps: list[Step], guard: Callable[[list[Step]], Closure] | None = None) -> list[Closure]:
    """A closure for each batch, in the order to run them. In a checked launch, `guard` makes one to go before each."""
    makers = (guard, _closure) if guard else (_closure,)
    return [make(members) for members in _batches(steps) for make in makers]


def _batches(steps: list[Step]) -> list[list[Step]]:
    levels = _Levels()
    batches: dict[tuple[int, object], list[Step]] = {}
    for step in steps:
        batches.setdefault((levels.place(step), step.family), []).append(step)
    return [batches[key] for key in sorted(batches, key=lambda key: key[0])]


class _Levels:
    """Gives each step, in program order, the lowest level that is above all that it must follow."""

    def __init__(self) -> None:
        # By file and slot: the last level that wrote it, and the last that wrote or read it.
        self._written: dict[int, dict[int, int]] = {file: {} for file in FILES}
        self._touched: dict[int, dict[int, int]] = {file: {} for file in FILES}
        self._highest = self._last_load = self._last_store = 0
        self._storing_family: object = None

    def place(self, step: Step) -> int:
        level = max(self._after_registers(step), self._after_memory(step))
        if step.role is Role.FENCE:
            level = max(level, self._highest + 1)
        if step.kind is not Kind.LANEWISE:
            level = -(-level // _PHASE) * _PHASE
        self._record(step, level)
        return level

    def _after_registers(self, step: Step) -> int:
        level = 0
        for operands, table in ((step.reads, self._written), (step.writes, self._touched)):
            for operand in operands:
                levels = table[operand.file]
                for slot in operand.slots:
                    if slot in levels and levels[slot] >= level:
                        level = levels[slot] + 1
        return level

    def _after_memory(self, step: Step) -> int:
        """Any two addresses may be the same, so only loads pass each other. A run of like stores shares a level."""
        if step.kind is Kind.LOAD:
            return self._last_store + 1
        if step.kind is Kind.STORE and step.family == self._storing_family:
            return max(self._last_load + 1, self._last_store)
        if step.kind in (Kind.STORE, Kind.ORDERED):
            return max(self._last_load, self._last_store) + 1
        return 0

    def _record(self, step: Step, level: int) -> None:
        self._highest = max(self._highest, level)
        if step.kind is Kind.LOAD:
            self._last_load = max(self._last_load, level)
        elif step.kind in (Kind.STORE, Kind.ORDERED):
            self._last_store, self._storing_family = level, step.family
        for operand in step.reads:
            levels = self._touched[operand.file]
            for slot in operand.slots:
                if levels.get(slot, -1) < level:
                    levels[slot] = level
        for operand in step.writes:
            for slot in operand.slots:
                self._written[operand.file][slot] = self._touched[operand.file][slot] = level


def _rows(slots: list[int] | tuple[int, ...]) -> slice | Array:
    """A slice where the slots are evenly spaced, since that takes no copy."""
    first, stride = slots[0], slots[1] - slots[0] if len(slots) > 1 else 1
    if stride > 0 and list(slots) == list(range(first, slots[-1] + 1, stride)):
        return slice(first, slots[-1] + 1, stride)
    return np.array(slots)


def _select(operands: tuple[Operand, ...], kind: Kind) -> Selection:
    """The same operand of each step in a batch."""
    _, view, slots, vector = operands[0]
    if view == SLOTS:
        return view, np.array(slots)
    if kind in (Kind.ORDERED, Kind.BLOCKING):
        return view, _rows(slots) if vector else slots[0]
    if vector:
        return view, np.array([operand.slots for operand in operands])
    if kind is Kind.LANEWISE and all(operand.slots == slots for operand in operands):
        return view, slots[0]
    return view, _rows([operand.slots[0] for operand in operands])


def _reader(view: int, rows: Selector) -> Reader:
    if view == SLOTS:
        return view, lambda _: rows
    # `take` is three times as fast as indexing by an array.
    return view, methodcaller("take", rows, 0) if isinstance(rows, np.ndarray) else itemgetter(rows)


def _selections(steps: list[Step]) -> tuple[list[Reader], list[Selection]]:
    kind = steps[0].kind
    reads = [_reader(*_select(operands, kind)) for operands in zip(*(step.reads for step in steps))]
    return reads, [_select(operands, kind) for operands in zip(*(step.writes for step in steps))]


def _closure(steps: list[Step]) -> Closure:
    if steps[0].kind in (Kind.LANEWISE, Kind.WARPWISE):
        return _pure(steps[0].action, *_selections(steps))
    statement, action = steps[0].statement, steps[0].action
    reads, writes = _selections(steps)
    numbers = np.array([step.statement.number for step in steps])[:, None]

    def run(warp: Warp) -> None:
        warp.statement, warp.batch = statement, numbers
        try:
            operands = _gather(warp, reads)
            results = action(warp, *operands)
        except Fault:
            if len(steps) > 1:  # one by one, to name the line at fault
                for step in steps:
                    _closure([step])(warp)
            raise
        if warp.block.watch.is_on:
            warp.block.watch.note((warp.index, statement.number, *(operand.tobytes() for operand in operands)))
        if writes:
            _scatter(warp, writes, results)

    return run


def blocking(step: Step) -> Blocking:
    reads, writes = _selections([step])

    def run(warp: Warp) -> Generator[Wait, None, None]:
        results = yield from step.action(warp, *_gather(warp, reads))
        if writes:
            _scatter(warp, writes, results)

    return run


def _gather(warp: Warp, reads: list[Reader]) -> list[Array]:
    views = warp.views
    operands = [pick(views[view]) for view, pick in reads]
    if warp.active == ALL:
        return operands
    return [x if view == SLOTS else x.take(warp.lanes, -1) for x, (view, _) in zip(operands, reads)]


def _scatter(warp: Warp, writes: list[Selection], results: Any) -> None:
    for (view, rows), result in zip(writes, results if len(writes) > 1 else (results,)):
        if warp.active != ALL:
            merged = warp.views[view][rows]
            merged[..., warp.lanes] = result
            result = merged
        warp.views[view][rows] = result


def _pure(action: Callable[..., Any], reads: list[Reader], writes: list[Selection]) -> Closure:
    """Computes on all 32 lanes, and keeps the results of the active ones. The commonest case has a short cut."""

    def general(warp: Warp) -> None:
        views = warp.views
        results = action(*[pick(views[view]) for view, pick in reads])
        for (view, rows), result in zip(writes, results if len(writes) > 1 else (results,)):
            if warp.active != warp.live:
                merged = views[view][rows]
                np.copyto(merged, result, "unsafe", lane_flags(warp.active))
                result = merged
            views[view][rows] = result

    if len(writes) != 1 or len(reads) != 2:
        return general
    ((view_d, d),), ((view_a, a), (view_b, b)) = writes, reads

    def binary(warp: Warp) -> None:
        if warp.active != warp.live:
            return general(warp)
        views = warp.views
        views[view_d][d] = action(a(views[view_a]), b(views[view_b]))

    return binary
