"""Notices when a global, a closure or an object that a kernel's trace read has changed since."""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from turnout.dsl.tracing.snapshots import Snapshot

_in_trace: ContextVar[Snapshot | None] = ContextVar("snapshot", default=None)


class Surroundings:
    """A kernel's traces hold the values of the globals that they read. When one of those changes, they are stale."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        """The roots are the functions that a trace runs: the kernel's own, its schedule, its hooks and its picks."""
        self.roots = roots
        self.last_changed = ""  # as code would spell it
        self.forget()

    def forget(self) -> None:
        """For when every earlier trace has been thrown away."""
        self._keep(Snapshot({}))
        self.is_stale = False

    def have_changed(self) -> bool:
        """Every call of a kernel asks this, so the usual answer must take no loop in Python."""
        if self.is_stale:
            return True
        if not self.readers or all(map(operator.is_, map(operator.call, self.readers), self.values)):
            return False
        for place, _ in self.snapshot.changes():
            self.is_stale, self.last_changed = True, place.path
        self._keep(Snapshot(self.roots))  # An equal value may have taken the old one's place.
        return self.is_stale

    @contextmanager
    def traced(self) -> Iterator[Snapshot]:
        """Around a trace. What the trace itself changes, such as a log, is no reason to trace again.

        Snapshots take longer than a small trace, so the traces within one such block share its own.
        """
        if (outer := _in_trace.get()) and outer.roots is self.roots:
            yield outer
            return
        self.have_changed()
        before = Snapshot(self.roots)
        token = _in_trace.set(before)
        try:
            yield before
        finally:
            _in_trace.reset(token)
            self._keep(Snapshot(self.roots))

    def _keep(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.readers: list[Callable[[], object]] = [place.read for place in snapshot.places]
        self.values = [place.value for place in snapshot.places]
