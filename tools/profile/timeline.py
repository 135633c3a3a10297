"""Deals a launch's draws to the places that run them, as the card or the tile scheduler would.

Blocks that share a multiprocessor share its units too, so what counts for time is each multiprocessor's sum of work.
"""

import bisect
import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from turnout.dsl.interpreter import Array
from turnout.dsl.ir.statements import Wait
from turnout.tools.profile.survey.findings import Flags

_MOST_DEALT = 1 << 18  # With more draws than this, the order no longer matters.


class Dealt(NamedTuple):
    places: Array  # by draw
    starts: Array


def deal(costs: Array, places: int, stride: int | None) -> Dealt:
    """Each draw goes to the place that is free first. With a `stride`, one cluster takes every such draw instead."""
    numbers = np.arange(len(costs))
    if stride or len(costs) > _MOST_DEALT or costs.min() == costs.max():
        where = numbers % (stride or places) % places
        order = np.argsort(where, kind="stable")
        before = np.cumsum(costs[order]) - costs[order]
        starts = np.empty(len(costs))
        starts[order] = before - before[np.searchsorted(where[order], where[order])]
        return Dealt(where, starts)

    free = [(0.0, place) for place in range(places)]
    taken = [heapq.heapreplace(free, (free[0][0] + cost, free[0][1])) for cost in costs.tolist()]
    return Dealt(np.array([place for _, place in taken]), np.array([start for start, _ in taken]))


def end_with_waits(costs: Array, weights: Array, flags: Sequence[Flags], places: int, stride: int | None) -> float:
    """When the last item ends, if each stalls at a `tn.wait` until earlier items have signalled.

    An item's clock counts up to its weight, while its time counts up to its cost.
    """
    events: list[list[tuple[float, bool, tuple[str, int], int]]] = [[] for _ in costs]
    for some in flags:
        name, waits = some.access.access.tensor.name, isinstance(some.access, Wait)
        times = some.clock * costs[some.items] / weights[some.items]
        for item, time, flag, count in zip(*(each.tolist() for each in (some.items, times, some.flags, some.counts))):
            events[item].append((time, waits, (name, flag), count))

    reached: dict[tuple[str, int], tuple[list[int], list[float]]] = {}  # by flag: each count, and when it had that
    free = [0.0] * (stride or places)
    for item, cost in enumerate(costs.tolist()):
        start = free[item % stride] if stride else heapq.heappop(free)
        for time, waits, flag, count in sorted(events[item]):
            counts, times_reached = reached.setdefault(flag, ([0], [0.0]))
            if not waits:
                counts.append(counts[-1] + count)
                times_reached.append(max(times_reached[-1], start + time))
            elif count <= counts[-1]:
                start = max(start, times_reached[bisect.bisect_left(counts, count)] - time)
        if stride:
            free[item % stride] = start + cost
        else:
            heapq.heappush(free, start + cost)
    return max(free)
