"""Who last wrote each byte, and who has read it or added to it. Races are judged by clocks, never by values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.numerics.dtypes import Array
from turnout.sim.ptx import Statement
from turnout.sim.races.clocks import FENCED, OVER, VISIBLE, Clock, Epoch

READ, WRITE, ATOMIC = "read", "write", "atomic access"

# A stamp is | cluster | count | statement |, and 0 where there has been no access.
_STATEMENT_BITS, _COUNT_BITS = 20, 24


class Access(NamedTuple):
    kind: str
    clock: Clock  # of the warp that issues it
    epoch: Epoch
    statements: Array | int  # their numbers, which broadcast against the offsets


class Shadow:
    """The record of one memory. It keeps an entry for each `grain` bytes, and splits them for a finer access."""

    def __init__(self, space: str, name: str, size: int, statements: Sequence[Statement]) -> None:
        self.space, self.name, self.statements, self.grain = space, name, statements, 16
        self.written: Array = np.zeros(-(-size // self.grain) + 1, np.int64)
        self.writers: Array = np.zeros(len(self.written), np.int16)
        self.others: dict[tuple[str, int], Array] = {}  # by kind and channel

    def access(self, access: Access, offsets: Array, size: int, record: bool = True) -> None:
        """Of `size` bytes at each offset."""
        index = self._entries(offsets, size)
        kind, clock, epoch, statements = access
        written = self.written.take(index)
        if self.space == "shared" and kind != WRITE and not written.all():
            raise Fault(f"it reads byte {index[written == 0][0] * self.grain} of {self.name}, which nothing wrote")
        self._check(access, index, WRITE, written, self.writers.take(index))
        for (other, channel), stamps in self.others.items():
            if other != kind:
                self._check(access, index, other, stamps.take(index), channel)
        if not record:
            return
        stamp = (self._base(clock) | epoch.count_) << _STATEMENT_BITS | np.asarray(statements)[..., None]
        if kind == WRITE:
            self.written[index], self.writers[index] = stamp, epoch.channel
        else:
            if (kind, epoch.channel) not in self.others:
                self.others[kind, epoch.channel] = np.zeros(len(self.written), np.int64)
            stamps = self.others[kind, epoch.channel]
            if self.space == "global":  # Another cluster's access is ordered before nothing, so it stays.
                old = stamps.take(index)
                stamp = np.where((old > 0) & ((old ^ stamp) >> _STATEMENT_BITS + _COUNT_BITS > 0), old, stamp)
            stamps[index] = stamp

    def _entries(self, offsets: Array, size: int) -> Array:
        """The indices of the entries that the accesses cover."""
        grain = math.gcd(self.grain, size, int(np.bitwise_or.reduce(offsets, None)))
        finer = self.grain // grain
        if finer > 1:
            self.grain, self.written, self.writers = grain, self.written.repeat(finer), self.writers.repeat(finer)
            self.others = {key: stamps.repeat(finer) for key, stamps in self.others.items()}
        index: Array = (offsets // grain)[..., None] + np.arange(size // grain)
        return index

    def _base(self, clock: Clock) -> int:
        """The cluster's part of a stamp. Shared memory needs none, since only one cluster sees it."""
        return clock.channels.cluster << _COUNT_BITS if self.space == "global" else 0

    def _check(self, access: Access, index: Array, kind: str, stamps: Array, channels: Array | int) -> None:
        """Raises a `Fault` unless the earlier accesses of one kind, which left these stamps, come before `access`."""
        clock = access.clock
        limits = plain = clock.time[OVER if kind == READ else VISIBLE]
        if clock.channels.is_async[access.epoch.channel]:
            limits = np.where(clock.channels.is_async, plain, np.minimum(plain, clock.time[FENCED[self.space]]))
        counts = stamps >> _STATEMENT_BITS
        if base := self._base(clock):
            counts = np.where(counts, counts ^ base, 0)
        late = counts > limits[channels]
        if not late.any():
            return
        count, channel = counts[late][0], np.broadcast_to(channels, late.shape)[late][0]
        who, why = clock.channels.names[channel % len(clock.channels.names)], "no barrier or wait orders them"
        if count >> _COUNT_BITS:
            who, why = "another block", "work items run in no fixed order"
        elif count <= plain[channel]:
            why = "no `fence.proxy.async` lies between them"
        elif count <= clock.time[OVER, channel]:
            why = "what orders them publishes no writes"
        statement = self.statements[stamps[late][0] & (1 << _STATEMENT_BITS) - 1]
        raise Fault(
            f"its {access.kind} of byte {index[late][0] * self.grain} of {self.name} races with the {kind} at "
            f"{statement} by {who}: {why}"
        )
