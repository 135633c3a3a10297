"""What is sure to have happened before what, as vector clocks. Only a checked launch keeps them.

A clock has an entry for each channel of its cluster. A warp's own accesses are a channel, and so is each stream of
asynchronous work that completes in order: a warp's `cp.async`s, a thread's bulk groups, a warpgroup's `wgmma`s, and the
copies of an mbarrier's phases. An access is stamped with its channel's count, and is ordered before whoever holds that.

What a warp learns of other clusters, through a flag, is filed under its own channel and count. So it is known to
whoever follows that count, and barriers pass it on at no cost.
"""

import bisect
from collections.abc import Hashable, Mapping
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.numerics.dtypes import Array

# A clock's rows: what is over, what is also visible, and what a proxy fence has followed in each space.
# The last is what another block has released at the cluster's scope, which only a wait of that scope makes visible.
OVER, VISIBLE, AFAR = 0, 1, 4
FENCED = {"shared": 2, "global": 3}

History = Mapping[int, Array]
"""A clock's rows for each cluster that it knows of. One is never changed, so they share their arrays."""


class Epoch(NamedTuple):
    """A point in one channel's work."""

    channel: int
    count_: int


class Channels:
    """Numbers a cluster's channels, as they are first named."""

    def __init__(self, cluster: int, capacity: int) -> None:
        self.cluster, self.names = cluster, list[str]()
        self.is_async: Array = np.zeros(capacity, bool)  # whether it goes through the async proxy
        self.learned: dict[int, list[tuple[int, History]]] = {}  # by channel: all that it knew from each count on
        self._numbers: dict[Hashable, int] = {}

    def __call__(self, name: str, is_async: bool = False, key: Hashable = None) -> int:
        if (name, key) not in self._numbers:
            if len(self.names) == len(self.is_async):
                raise Fault("it has more mbarriers and bulk queues than the checker can follow")
            self._numbers[name, key] = len(self.names)
            self.is_async[len(self.names)] = is_async
            self.names.append(name)
        return self._numbers[name, key]

    def learned_by(self, counts: Array) -> History:
        """What the channels had learned of other clusters, up to these counts."""
        history: History = {}
        for channel, steps in self.learned.items():
            if reached := bisect.bisect_right(steps, counts[channel], key=itemgetter(0)):
                history = merged(history, steps[reached - 1][1])
        return history


class Clock:
    """What one warp knows to have happened: for each row and channel, the highest count."""

    def __init__(self, channels: Channels, name: str) -> None:
        self.channels, self.name, self.own = channels, name, channels(name)
        self.time: Array = np.zeros((AFAR + 1, len(channels.is_async)), np.int32)
        self.observed: History = {}  # by its relaxed reads, for a fence to acquire
        self.at_fence: History = {}  # at its last fence, for a relaxed write to release
        self._tick()

    def _tick(self) -> None:
        self.time[: VISIBLE + 1, self.own] += 1

    @property
    def now(self) -> Epoch:
        return Epoch(self.own, int(self.time[OVER, self.own]))

    def publish(self, into: Array | None, writes: bool = True, afar: bool = False) -> Array:
        """Joins it to what others will acquire. Without `writes` they learn only that its accesses are over."""
        time = self.time.copy()
        if afar:
            time[AFAR] = time[VISIBLE]
        if afar or not writes:
            time[VISIBLE] *= self.channels.is_async
        self._tick()
        return joined(time, into)

    def acquire(self, time: Array | None, afar: bool = False) -> None:
        joined(self.time, time)
        if afar:
            joined(self.time[VISIBLE], self.time[AFAR])

    def complete(self, epoch: Epoch) -> None:
        reach(self.time, epoch)

    def fence(self, spaces: list[str]) -> None:
        for space in spaces:
            np.maximum(self.time[FENCED[space]], self.time[OVER], out=self.time[FENCED[space]])
        self._tick()

    def follows(self, epoch: Epoch) -> bool:
        return bool(self.time[OVER, epoch.channel] >= epoch.count_)

    def release(self) -> History:
        """All that it knows, for a flag to hold."""
        time = self.publish(None)
        # Only this cluster knows which of its channels need no proxy fence.
        np.copyto(time[FENCED["global"]], time[OVER], where=self.channels.is_async)
        return {**self.of_others(), self.channels.cluster: time}

    def learn(self, history: History) -> None:
        """Acquires what a flag holds."""
        cluster = self.channels.cluster
        self.acquire(history.get(cluster))
        steps = self.channels.learned.setdefault(self.own, [(0, {})])
        known = merged(steps[-1][1], {other: time for other, time in history.items() if other != cluster})
        if known is not steps[-1][1]:
            steps.append((self.now.count_, known))

    def of_others(self) -> History:
        """What it knows of other clusters. A proxy fence here covers all that had been learned before it."""
        history = self.channels.learned_by(self.time[VISIBLE])
        fenced = {}
        for cluster, time in self.channels.learned_by(self.time[FENCED["global"]]).items():
            fenced[cluster] = np.zeros_like(time)
            fenced[cluster][FENCED["global"]] = time[OVER]
        return merged(history, fenced)

    @property
    def has_just_fenced(self) -> bool:
        """Whether it has published nothing since its last releasing fence."""
        time = self.at_fence.get(self.channels.cluster)
        return time is not None and bool(time[OVER, self.own] + 1 == self.now.count_)


def merged(history: History, other: History) -> History:
    """What either knows. That is `history` itself, if `other` adds nothing."""
    if not history:
        return other or history
    news = {}
    for cluster, time in other.items():
        held = history.get(cluster)
        if held is time:
            continue
        if held is None:
            news[cluster] = time
        elif (time > held).any():
            news[cluster] = time if (time >= held).all() else np.maximum(time, held)
    return {**history, **news} if news else history


def joined(time: Array, other: Array | None) -> Array:
    """Raises `time`, in place, to what either clock knows."""
    return time if other is None else np.maximum(time, other, out=time)


def reach(time: Array, epoch: Epoch) -> Array:
    """Notes in `time`, in place, that a channel's work up to this epoch is over and visible."""
    counts = time[: VISIBLE + 1, epoch.channel]
    np.maximum(counts, epoch.count_, out=counts)
    return time
