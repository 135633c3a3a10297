"""Takes the place of the simulator for CPU tensors, and profiles each launch that comes to it."""

import contextlib
import threading
from collections.abc import Collection, Iterator
from functools import cache, partial
from typing import Any

from turnout.dsl.errors import ArgumentError
from turnout.dsl.ir.statements import Program
from turnout.providers.from_source import FromSource
from turnout.runtime import settings
from turnout.runtime.dispatch import Planned, Provider, listener
from turnout.runtime.launch_context import Host
from turnout.runtime.launcher import Loaded, Prepared
from turnout.runtime.replay import Run
from turnout.runtime.tensors import as_array
from turnout.tools.profile.calls import Calls, Options
from turnout.tools.profile.cards import card_named
from turnout.tools.profile.device import Launched, ProfiledCard
from turnout.tools.profile.launch import LaunchProfile
from turnout.tools.profile.outputs import Backlog, PutOff


@contextlib.contextmanager
def profiling(
    card: str = "h100", in_full: Collection[str] = (), skipped: Collection[str] = (), lines: bool = True
) -> Iterator[list[LaunchProfile]]:
    """Gives a list that grows by each launch on CPU tensors.

    Kernels named by `in_full` compute their results. Those named by `skipped` do not do so merely for their integers.
    """
    in_full, skipped = ({name.lower() for name in names} for names in (in_full, skipped))
    session = _Session(Options(card_named(card), in_full, skipped, lines))
    outer, settings.profiler = settings.profiler, session
    listening = listener.set(session.run_with_tensors)
    try:
        yield session.launches
    finally:
        listener.reset(listening)
        settings.profiler = outer
        session.backlog = Backlog()  # The kernels' caches keep the session, and it must not keep their tensors.


class _Session:
    def __init__(self, options: Options) -> None:
        self.context = Host(ProfiledCard(options.card, self._launch))
        self.launches: list[LaunchProfile] = []
        self.backlog = Backlog()
        self._options = options
        self._traced = cache(_trace)
        self._lock = threading.RLock()
        self._owners: dict[str, Any] | None = None
        self._running: tuple[Calls, PutOff] | None = None

    def runner(self, provider: Provider, prepared: Prepared) -> Run:
        if not isinstance(provider, FromSource):
            raise ArgumentError("the profiler needs the kernel's source: import it, in place of opening its bundle")
        results = {tensor.name for tensor in provider.interface.tensors if tensor.role == "Out"}
        return partial(self._run, Calls(prepared, self._traced(provider, prepared.loaded), results, self._options))

    def run_with_tensors(self, planned: Planned, tensors: dict[str, Any], addresses: tuple[int, ...]) -> None:
        with self._lock:
            self._owners = tensors
            try:
                planned.run(addresses)
            finally:
                self._owners = None

    def _run(self, calls: Calls, addresses: tuple[int, ...]) -> None:
        call = calls.prepared.call
        given = dict(zip(call.given, addresses))
        tensors = {name: as_array(geometry, given.get(name, 0)) for name, geometry in call.tensors.items()}
        with self._lock:
            self.backlog.compute([tensors[name] for name in calls.steered_by])
            put_off = PutOff(tensors, self._owners)
            self._running = calls, put_off
            try:
                calls.prepared.run(addresses)
            finally:
                self._running = None
            self.backlog.keep(put_off)

    def _launch(self, launched: Launched) -> None:
        assert self._running
        calls, put_off = self._running
        self.launches.append(calls.launch(launched, put_off))


def _trace(provider: FromSource, loaded: Loaded) -> Program:
    """A bundle's variant may have been tuned otherwise than the tuning file now says."""
    return provider.definition.trace(loaded.variant.arch, loaded.variant.choice, loaded.variant.changes)
