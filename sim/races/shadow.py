"""Who last wrote each byte, and who has read it or added to it. Races are judged by clocks, never by values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.numerics.dtypes import Array
from turnout.sim.ptx import Statement
from turnout.sim.races.clocks import FENCED, OVER, VISIBLE, Clock, Epoch

READ, WRITE, ATOMIC, POLL = "read", "write", "atomic access", "atomic read"
# Every kind races with a write. These are the other kinds that each races with.
_CONFLICTS = {READ: (ATOMIC,), WRITE: (READ, ATOMIC, POLL), ATOMIC: (READ,), POLL: ()}

# A stamp is | cluster | count | statement |, and 0 where there has been no access.
_STATEMENT_BITS, _COUNT_BITS = 20, 24
_CLUSTER_SHIFT = _STATEMENT_BITS + _COUNT_BITS


class Access(NamedTuple):
    kind: str
    clock: Clock  # of the warp that issues it
    epoch: Epoch
    statements: Array | int  # their numbers, which broadcast against the offsets


class Shadow:
    """The record of one memory. It keeps an entry for each `grain` bytes, and splits them for a finer access."""

    def __init__(
        self, space: str, name: str, size: int, statements: Sequence[Statement], has_flags: bool = False
    ) -> None:
        self.space, self.name, self.statements, self.grain = space, name, statements, 16
        self.has_flags = has_flags  # whether the launch can order one cluster after another
        self.written: Array = np.zeros(-(-size // self.grain) + 1, np.int64)
        self.writers: Array = np.zeros(len(self.written), np.int16)
        self.others: dict[tuple[str, int], Array] = {}  # by kind and channel, with a row for each cluster at a byte

    def access(self, access: Access, offsets: Array, size: int, record: bool = True) -> None:
        """Of `size` bytes at each offset."""
        index = self._entries(offsets, size)
        kind, clock, epoch, statements = access
        written = self.written.take(index)
        if self.space == "shared" and kind != WRITE and not written.all():
            raise Fault(f"it reads byte {index[written == 0][0] * self.grain} of {self.name}, which nothing wrote")
        self._check(access, index, WRITE, written, self.writers.take(index))
        for (other, channel), stamps in self.others.items():
            if other in _CONFLICTS[kind]:
                self._check(access, index, other, stamps.take(index, 1), channel)
        if not record:
            return
        stamp = (self._base(clock) | epoch.count_) << _STATEMENT_BITS | np.asarray(statements)[..., None]
        if kind == WRITE:
            self.written[index], self.writers[index] = stamp, epoch.channel
        else:
            self._record((kind, epoch.channel), index, stamp, self._base(clock) >> _COUNT_BITS)

    def _record(self, key: tuple[str, int], index: Array, stamp: Array, cluster: int) -> None:
        """Keeps a stamp beside those of other clusters, since a later write must follow each of them."""
        if key not in self.others:
            self.others[key] = np.zeros((1, len(self.written)), np.int64)
        stamps = self.others[key]
        if self.space == "shared":
            stamps[0][index] = stamp
            return
        old = stamps.take(index, 1)
        is_free = (old == 0) | (old >> _CLUSTER_SHIFT == cluster)
        if not self.has_flags:  # Nothing can follow another cluster's access, so one of those is enough.
            stamps[0][index] = np.where(is_free[0], stamp, old[0])
        elif is_free.any(0).all():
            stamps[is_free.argmax(0), index] = stamp
        else:
            self.others[key] = np.concatenate([stamps, np.zeros_like(stamps)])
            self._record(key, index, stamp, cluster)

    def _entries(self, offsets: Array, size: int) -> Array:
        """The indices of the entries that the accesses cover."""
        grain = math.gcd(self.grain, size, int(np.bitwise_or.reduce(offsets, None)))
        finer = self.grain // grain
        if finer > 1:
            self.grain, self.written, self.writers = grain, self.written.repeat(finer), self.writers.repeat(finer)
            self.others = {key: stamps.repeat(finer, 1) for key, stamps in self.others.items()}
        index: Array = (offsets // grain)[..., None] + np.arange(size // grain)
        return index

    def _base(self, clock: Clock) -> int:
        """The cluster's part of a stamp. Shared memory needs none, since only one cluster sees it."""
        return clock.channels.cluster << _COUNT_BITS if self.space == "global" else 0

    def _check(self, access: Access, index: Array, kind: str, stamps: Array, channels: Array | int) -> None:
        """Raises a `Fault` unless the earlier accesses of one kind, which left these stamps, come before `access`."""
        clock = access.clock
        counts = stamps >> _STATEMENT_BITS
        if base := self._base(clock):
            counts = np.where(counts, counts ^ base, 0)  # Another cluster's are now past every limit.
        late = counts > self._limits(access, kind, clock.time, clock.channels.is_async)[channels]
        if not late.any():
            return

        index, stamps, channels = (np.broadcast_to(each, late.shape)[late] for each in (index, stamps, channels))
        clusters, counts = stamps >> _CLUSTER_SHIFT, stamps >> _STATEMENT_BITS & (1 << _COUNT_BITS) - 1
        others = clock.of_others()
        for cluster in np.unique(clusters).tolist():
            is_own = cluster == base >> _COUNT_BITS
            time = clock.time if is_own else others.get(cluster, np.zeros_like(clock.time))
            late = clusters == cluster
            if not is_own:
                late &= counts > self._limits(access, kind, time, False)[channels]
            if late.any():
                at = late.argmax()
                who = clock.channels.names[channels[at]] if is_own else "another block"
                why = self._reason(kind, time, Epoch(channels[at], counts[at]), is_own)
                statement = self.statements[stamps[at] & (1 << _STATEMENT_BITS) - 1]
                raise Fault(
                    f"its {access.kind} of byte {index[at] * self.grain} of {self.name} races with the {kind} at "
                    f"{statement} by {who}: {why}"
                )

    def _limits(self, access: Access, kind: str, time: Array, needs_no_fence: Array | bool) -> Array:
        """For each channel, the highest count at which an earlier access of this kind is in order."""
        plain: Array = time[_row(kind)]
        if access.clock.channels.is_async[access.epoch.channel]:
            return np.where(needs_no_fence, plain, np.minimum(plain, time[FENCED[self.space]]))
        return plain

    def _reason(self, kind: str, time: Array, earlier: Epoch, is_own: bool) -> str:
        if earlier.count_ <= time[_row(kind), earlier.channel]:
            return "no `fence.proxy.async` lies between them"
        if earlier.count_ <= time[OVER, earlier.channel]:
            return "what orders them publishes no writes"
        if is_own:
            return "no barrier or wait orders them"
        if self.has_flags:
            return "work items run in no fixed order, and no flag or lock orders these two"
        return "work items run in no fixed order"


def _row(kind: str) -> int:
    """A read need only be over, and a write must be visible."""
    return OVER if kind in (READ, POLL) else VISIBLE
