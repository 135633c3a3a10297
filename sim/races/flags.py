"""Order through global memory, as PTX's memory model has it at the scope of the whole card.

    warp A          release     the flag      acquire          warp B
    its clock    ───────────▶   a history   ───────────▶   its clock, and through barriers those of its block

A release is an access that says so, or a fence and then a relaxed write. An acquire is one that says so, or a relaxed
read and then a fence. Atomic operations add to what a flag holds, however they are ordered, and a store replaces it.
"""

from typing import NamedTuple

import numpy as np

from turnout.sim.numerics.dtypes import Array
from turnout.sim.races.clocks import Clock, History, merged


class Ordering(NamedTuple):
    """What an access to a flag does. It is relaxed if it neither acquires nor releases."""

    reads: bool  # `red` does not: no thread learns what it found
    writes: bool
    replaces: bool  # It is a store, so it ends the sequence of releases before it.
    acquires: bool
    releases: bool


class Flags:
    """The histories that have been released to the elements of one tensor."""

    def __init__(self) -> None:
        self._released: dict[int, History] = {}  # by offset

    def access(self, clock: Clock, ordering: Ordering, offsets: Array) -> None:
        if not (self._released or ordering.releases or clock.at_fence):
            return
        flags = np.unique(offsets).tolist()
        if ordering.reads:
            found: History = {}
            for flag in flags:
                found = merged(found, self._released.get(flag, {}))
            if ordering.acquires:
                clock.learn(found)
            else:
                clock.observed = merged(clock.observed, found)
        if ordering.writes:
            history = clock.release() if ordering.releases else clock.at_fence
            for flag in flags:
                earlier = {} if ordering.replaces else self._released.get(flag, {})
                self._released[flag] = merged(earlier, history)

    def overwrite(self, offsets: Array, size: int) -> None:
        """Whoever reads what a plain store wrote acquires nothing."""
        if self._released:
            for offset in np.unique(offsets[..., None] + np.arange(size)).tolist():
                self._released.pop(offset, None)
