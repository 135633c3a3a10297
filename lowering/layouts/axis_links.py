"""Carries layouts across reshapes, slices and concatenations, so that their elements can stay in their threads.

Each of these cuts a *whole* axis into *parts*. An element stays where it is if each digit of its thread's number steps
equally far along both, counted in elements of the whole:

    x[:, ::2]               whole   0 0 0 0 1 1 1 1     the threads of eight columns
                            part    0   0   1   1

A layout of the part always gives one of the whole, in which each thread holds more. The reverse can fail, as when the
halves of a row lie in different lanes. So where nothing fixes either, the part chooses. This only proposes layouts:
`expand_regroups` sees what came of them, and moves what has to move.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from turnout.dsl.ir.expressions import Expr, Value
from turnout.dsl.ir.regroups import Concatenate, Regroup, Reshape, Slice
from turnout.lowering.layouts.axis_classes import AxisClass, AxisClasses
from turnout.lowering.layouts.axis_layouts import Threads

MOST_PIECES = 8
"""The most parts that a thread holds of a whole. Past that, it would hold too much of what others could share."""

FEW_VALUES = 32  # A thread may hold so many of a tile with no harm.


class Side(NamedTuple):
    """Some axes of one tile."""

    tile: Value
    pitches: dict[int, int]
    """For each axis of more than one element, how many elements of the whole one step along it passes."""


class Link(NamedTuple):
    whole: Side
    part: Side
    pieces: int = 1
    """Into how many equal pieces the whole must be cut, for the part to be some of them."""


def _side(tile: Expr, axes: Sequence[int], step: int = 1) -> Side:
    assert isinstance(tile, Value)
    pitches = {axis: step * math.prod(tile.shape[later] for later in axes if later > axis) for axis in axes}
    return Side(tile, {axis: pitch for axis, pitch in pitches.items() if tile.shape[axis] > 1})


def _reshaped_together(stmt: Reshape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of the target's axes, and of the value's, that hold the same elements."""
    shapes = stmt.shapes
    counts = [list(itertools.accumulate(shape, operator.mul)) for shape in shapes]
    for before, after in itertools.pairwise(sorted({1} | (set(counts[0]) & set(counts[1])))):
        target_axes, value_axes = (
            [axis for axis, count in enumerate(running) if before < count <= after and shape[axis] > 1]
            for shape, running in zip(shapes, counts)
        )
        yield target_axes, value_axes


def untouched_axes(stmt: Regroup) -> list[tuple[int, int]]:
    """Each axis of the target that lies just as one of the values' does, with that one."""
    if isinstance(stmt, Reshape):
        return [(new[0], old[0]) for new, old in _reshaped_together(stmt) if len(new) == len(old) == 1]
    cut = stmt.axis if isinstance(stmt, Slice | Concatenate) else None
    return [(axis, axis) for axis in range(len(stmt.target.shape)) if axis != cut]


def links_of(stmt: Regroup) -> Iterator[Link]:
    if stmt.unpadded:
        return
    target, first = stmt.target, stmt.values[0]
    if isinstance(stmt, Reshape):
        for new, old in _reshaped_together(stmt):
            if len(new) + len(old) > 2:
                whole, part = sorted((_side(first, old), _side(target, new)), key=lambda side: len(side.pitches))
                yield Link(whole, part)
    elif isinstance(stmt, Slice):
        size, step, start = first.shape[stmt.axis], abs(stmt.taken.step), min(stmt.taken)
        pieces = step * size // math.gcd(size, start - start % step, len(stmt.taken) * step)
        yield Link(_side(first, [stmt.axis]), _side(target, [stmt.axis], step), pieces)
    elif isinstance(stmt, Concatenate):
        pieces = target.shape[stmt.axis] // math.gcd(*(value.shape[stmt.axis] for value in stmt.values))
        parts = sorted(stmt.values, key=lambda value: value.shape[stmt.axis])  # The smallest's layout suits them all.
        yield from (Link(_side(target, [stmt.axis]), _side(value, [stmt.axis]), pieces) for value in parts)


class Links:
    """A launch's links, once all its classes have been merged."""

    def __init__(self, links: list[Link], classes: AxisClasses, threads: Threads) -> None:
        self.classes, self.threads = classes, threads
        self.pending = sorted(links, key=lambda link: -link.pieces)
        self.pieces: dict[AxisClass, int] = {}  # for a class whose layout came from a part: how many a thread holds
        self.entered: set[int] = set()

    def groups(self, side: Side) -> list[AxisClass]:
        return [self.classes[side.tile, axis] for axis in side.pitches]

    def is_laid_out(self, side: Side) -> bool:
        return all(group.axis_layout for group in self.groups(side))

    def share_runs(self) -> None:
        """A whole that is moved in vectors needs parts whose neighbours lie together too."""
        changed = True
        while changed:
            changed = False
            for whole, part, _ in self.pending:
                run = self.groups(whole)[-1].run if whole.pitches else 0
                for (axis, pitch), group in zip(part.pitches.items(), self.groups(part)):
                    size = part.tile.shape[axis]
                    if group.axis_layout is None and run >= pitch * size and len(part.pitches) > 1:
                        group.axis_layout = self.threads.whole(size)
                    elif group.axis_layout is None and group.run < run // pitch:
                        group.run, changed = run // pitch, True

    def spread(self) -> None:
        """Passes on every layout that one side of a link has and the other lacks."""
        count = None
        while count != len(self.pending):
            count = len(self.pending)
            self.pending = [link for link in self.pending if not self.settle(link)]

    def settle(self, link: Link) -> bool:
        if self.is_laid_out(link.whole):
            self.pass_on(link.whole, link.part)
            return True
        pieces = link.pieces * math.prod(self.pieces.get(group, 1) for group in self.groups(link.part))
        if not self.is_laid_out(link.part) or pieces > MOST_PIECES:
            return False
        free = [group for group in self.groups(link.whole) if not group.axis_layout]
        fewest = self.fewest_values(link.whole.tile)
        self.pass_on(link.part, link.whole)
        if self.fewest_values(link.whole.tile) > max(2 * fewest, FEW_VALUES):  # Too many threads would hold copies.
            for group in free:
                group.axis_layout = None
            return False
        self.pieces.update(dict.fromkeys(self.groups(link.whole), pieces))
        return True

    def fewest_values(self, tile: Value) -> int:
        """Those that each thread holds of a tile, if its free axes are shared out as far as they can be."""
        groups = self.classes.of(tile)
        taken = [None if group.axis_layout else group.digits_beside for group in groups]
        rest = self.threads.coalesced(tile.shape, {}, taken)
        return math.prod((group.axis_layout or rest[n]).count for n, group in enumerate(groups))

    def pass_on(self, given: Side, taken: Side) -> None:
        steps: dict[int, int] = {}  # by digit, in elements of the whole
        for pitch, group in zip(given.pitches.values(), self.groups(given)):
            assert group.axis_layout is not None
            steps |= {digit: group.axis_layout.threads.stride[digit] * pitch for digit in group.axis_layout.digits}
        for (axis, pitch), group in zip(taken.pitches.items(), self.groups(taken)):
            if group.axis_layout is None:
                free = steps.keys() - group.digits_beside
                strides = {digit: steps[digit] // pitch for digit in free if steps[digit] % pitch == 0}
                group.axis_layout = self.threads.filled(strides, taken.tile.shape[axis])

    def parts_first(self, tile: Value, choose: Callable[[Value], None]) -> None:
        """Has `choose` lay out a tile's free axes, after those of the parts that they are cut into."""
        own = set(self.classes.of(tile))
        for link in self.pending:
            is_cut = any(group in own and not group.axis_layout for group in self.groups(link.whole))
            if is_cut and link.pieces <= MOST_PIECES and id(link) not in self.entered:
                self.entered.add(id(link))
                self.parts_first(link.part.tile, choose)
        if not all(group.axis_layout for group in own):
            choose(tile)
            self.spread()
