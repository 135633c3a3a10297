"""Scans. A line is a thread's elements along the scanned axis, each a tuple with a part for each tile."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import cutlass.cute as cute

from turnout.lowering.emit.device.scalars import where
from turnout.lowering.emit.device.tiles import coordinates_of, key_of


def chosen(condition: Any, a: Sequence[Any], b: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(where(condition, x, y, type(x)) for x, y in zip(a, b))


def of_tuples(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda earlier, later: function(*earlier, *later)


def scan_lanes(op: Callable[..., Any], reverse: bool, masks: Sequence[int], total: Any) -> tuple[Any, Any, Any]:
    """For the lanes that differ in some bits: the total of the earlier ones, whether there are any, and that of all."""
    before, has_before = None, None
    for mask in masks:
        is_later = (cute.arch.lane_idx() & mask) == (0 if reverse else mask)
        other = tuple(cute.arch.shuffle_sync_bfly(part, mask) for part in total)
        if before is None:
            before, has_before = other, is_later
        else:
            before = chosen(is_later, chosen(has_before, op(other, before), other), before)
            has_before = has_before | is_later
        total = op(chosen(is_later, other, total), chosen(is_later, total, other))
    return before, has_before, total


def scan_runs(op: Callable[..., Any], reverse: bool, levels: Sequence[Any], line: list[Any]) -> list[list[Any]]:
    """Each element starts as a run. A level joins a count of the thread's own runs, or those of some lanes."""
    prefixes, totals = list(line), list(line)
    for level in levels:
        span = len(prefixes) // len(totals)
        for n, total in enumerate(totals):
            own = slice(n * span, n * span + span)
            if not isinstance(level, int):
                before, has_before, totals[n] = scan_lanes(op, reverse, level, total)
                prefixes[own] = [chosen(has_before, op(before, prefix), prefix) for prefix in prefixes[own]]
            elif n % level:
                prefixes[own] = [op(totals[n - 1], prefix) for prefix in prefixes[own]]
                totals[n] = op(totals[n - 1], total)
        if isinstance(level, int):
            totals = totals[level - 1 :: level]
    return [prefixes, totals]


def fold_runs(op: Callable[..., Any], reverse: bool, levels: Sequence[Any], totals: list[Any]) -> list[list[Any]]:
    """The same for the totals alone."""
    for level in levels:
        if isinstance(level, int):
            totals = [functools.reduce(op, totals[n : n + level]) for n in range(0, len(totals), level)]
        else:
            totals = [scan_lanes(op, reverse, level, total)[2] for total in totals]
    return [totals]


def carry_in(
    op: Callable[..., Any], reverse: bool, places: list[Any], prefixes: list[Any], totals: list[Any]
) -> list[list[Any]]:
    """Adds the totals of all earlier runs to a thread's own runs, which are those at `places`."""
    running = list(itertools.accumulate(totals[:-1], op))
    span = len(prefixes) // len(places)
    if reverse:
        places = [len(totals) - 1 - place for place in reversed(places)]
    line = []
    for n, place in enumerate(places):
        before = running[0]
        for count, total in enumerate(running[1:], 1):
            before = chosen(place > count, total, before)
        line += [chosen(place > 0, op(before, prefix), prefix) for prefix in prefixes[n * span : n * span + span]]
    return [line]


def along(axis: int, reverse: bool, work: Callable[..., Any], *groups: tuple[list[int], list[Any]]) -> list[Any]:
    """Runs `work` on each of a thread's lines along an axis, and makes tiles of the lines that it returns.

    A group is some tiles, after their counts of values. `work` takes one line of each group.
    """
    tiles: dict[tuple[int, int], dict[Any, Any]] = {}
    order = slice(None, None, -1 if reverse else 1)
    for at in coordinates_of([1 if n == axis else count for n, count in enumerate(groups[0][0])]):
        keys = [key_of((*at[:axis], n, *at[axis + 1 :])) for n in range(max(counts[axis] for counts, _ in groups))]
        lines = [
            [tuple(tile[key] for tile in given) for key in keys[: counts[axis]]][order] for counts, given in groups
        ]
        for number, line in enumerate(work(*lines)):
            for key, element in zip(keys, line[order]):
                for part, value in enumerate(element):
                    tiles.setdefault((number, part), {})[key] = value
    return list(tiles.values())
