"""What is sure to have happened before what, as vector clocks. Only a checked launch keeps them.

A clock has an entry for each channel of its cluster. A warp's own accesses are a channel, and so is each stream of
asynchronous work that completes in order: a warp's `cp.async`s, a thread's bulk groups, a warpgroup's `wgmma`s, and the
copies of an mbarrier's phases. An access is stamped with its channel's count, and is ordered before whoever holds that.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.numerics.dtypes import Array

# A clock's rows: what is over, what is also visible, and what a proxy fence has followed in each space.
# The last is what another block has released at the cluster's scope, which only a wait of that scope makes visible.
OVER, VISIBLE, AFAR = 0, 1, 4
FENCED = {"shared": 2, "global": 3}


class Epoch(NamedTuple):
    """A point in one channel's work."""

    channel: int
    count_: int


class Channels:
    """Numbers a cluster's channels, as they are first named."""

    def __init__(self, cluster: int, capacity: int) -> None:
        self.cluster, self.names = cluster, list[str]()
        self.is_async: Array = np.zeros(capacity, bool)  # whether it goes through the async proxy
        self._numbers: dict[Hashable, int] = {}

    def __call__(self, name: str, is_async: bool = False, key: Hashable = None) -> int:
        if (name, key) not in self._numbers:
            if len(self.names) == len(self.is_async):
                raise Fault("it has more mbarriers and bulk queues than the checker can follow")
            self._numbers[name, key] = len(self.names)
            self.is_async[len(self.names)] = is_async
            self.names.append(name)
        return self._numbers[name, key]


class Clock:
    """What one warp knows to have happened: for each row and channel, the highest count."""

    def __init__(self, channels: Channels, name: str) -> None:
        self.channels, self.name, self.own = channels, name, channels(name)
        self.time: Array = np.zeros((AFAR + 1, len(channels.is_async)), np.int32)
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


def joined(time: Array, other: Array | None) -> Array:
    """Raises `time`, in place, to what either clock knows."""
    return time if other is None else np.maximum(time, other, out=time)


def reach(time: Array, epoch: Epoch) -> Array:
    """Notes in `time`, in place, that a channel's work up to this epoch is over and visible."""
    counts = time[: VISIBLE + 1, epoch.channel]
    np.maximum(counts, epoch.count_, out=counts)
    return time
