"""Takes the place of the simulator for CPU tensors, and profiles each launch that comes to it."""

import contextlib
import dataclasses
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial

from turnout.dsl.errors import ArgumentError
from turnout.dsl.interpreter import Array
from turnout.dsl.ir import statements as ir
from turnout.lowering.driver.build import lower_variant
from turnout.lowering.reports.source_lines import source_lines
from turnout.providers.from_source import FromSource
from turnout.runtime import settings
from turnout.runtime.device import Code, Span, TensorMap
from turnout.runtime.dispatch import Provider
from turnout.runtime.launch_context import Host
from turnout.runtime.launcher import Loaded, Prepared
from turnout.runtime.replay import Run
from turnout.runtime.tensors import as_array
from turnout.sim.device import Kernel, Simulator
from turnout.tools.profile import outputs
from turnout.tools.profile.cards import Card, card_named
from turnout.tools.profile.launch import LaunchProfile, Profiling
from turnout.tools.profile.sample.sampling import Packed
from turnout.tools.profile.survey.amounts import EFFORT
from turnout.tools.profile.survey.in_step import can_go_in_step, survey_in_step
from turnout.tools.profile.survey.one_by_one import survey_one_by_one
from turnout.tools.profile.survey.steering import steering, tensors_read
from turnout.tools.profile.survey.work import Work

_MOST_STEERING_BYTES = 1 << 22  # A launch that more than these steer is profiled anew each time.


@contextlib.contextmanager
def profiling(card: str = "h100", in_full: Collection[str] = (), lines: bool = True) -> Iterator[list[LaunchProfile]]:
    """Gives a list that grows by each launch on CPU tensors. Kernels named by `in_full` compute their results."""
    session = _Session(card_named(card), in_full, lines)
    outer, settings.profiler = settings.profiler, session
    try:
        yield session.launches
    finally:
        settings.profiler = outer


class _Session:
    """It is the `Device` too, so that the launcher sizes its grids for the card."""

    def __init__(self, card: Card, in_full: Collection[str], lines: bool) -> None:
        self.card, self.in_full, self.wants_lines = card, {name.lower() for name in in_full}, lines
        self.capability, self.multiprocessors = card.branch.value, card.multiprocessors
        self.simulator = Simulator(self.capability)
        self.context = Host(self)
        self.launches: list[LaunchProfile] = []
        self.lock = threading.Lock()
        self.running: tuple[_Call, dict[str, Array]] | None = None
        self._traced = cache(self._trace)

    def load(self, code: Code) -> "_Function":
        return _Function(self, code)

    def encode(self, tensor_map: TensorMap) -> bytes:
        return self.simulator.encode(tensor_map)

    def runner(self, provider: Provider, prepared: Prepared) -> Run:
        if not isinstance(provider, FromSource):
            raise ArgumentError("the profiler needs the kernel's source: import it, in place of opening its bundle")
        return _Call(self, provider, prepared, self._traced(provider, prepared.loaded)).run

    @staticmethod
    def _trace(provider: FromSource, loaded: Loaded) -> ir.Program:
        """A bundle's variant may have been tuned otherwise than the tuning file now says."""
        return provider.definition.trace(loaded.variant.arch, loaded.variant.choice, loaded.variant.changes)


class _Function:
    def __init__(self, session: _Session, code: Code) -> None:
        self._session, self.code = session, code

    @cached_property
    def kernel(self) -> Kernel:
        return self._session.simulator.load(self.code)

    def launch(self, grid: tuple[int, int, int], parameters: bytes, stream: int, memory: Sequence[Span]) -> None:
        assert self._session.running
        call, tensors = self._session.running
        call.launch(self, grid[0], parameters, memory, tensors)


class _Call:
    """The calls of one kernel that have the same sizes and scalars."""

    def __init__(self, session: _Session, provider: FromSource, prepared: Prepared, program: ir.Program) -> None:
        self._session, self._prepared, self._program = session, prepared, program
        self._outputs = {tensor.name for tensor in provider.interface.tensors if tensor.role == "Out"}
        self._launches = ir.each(ir.Tiles, program.body)
        self._seen: dict[object, tuple[LaunchProfile, bool]] = {}

    def run(self, addresses: tuple[int, ...]) -> None:
        call = self._prepared.call
        given = dict(zip(call.given, addresses))
        tensors = {name: as_array(geometry, given.get(name, 0)) for name, geometry in call.tensors.items()}
        with self._session.lock:
            self._session.running = self, tensors
            self._prepared.run(addresses)

    def launch(
        self, function: _Function, blocks: int, parameters: bytes, memory: Sequence[Span], tensors: dict[str, Array]
    ) -> None:
        loaded = self._prepared.loaded
        number = loaded.functions.index(function)
        tiles = self._launches[number]
        work = Work(self._program, tiles, self._prepared.call)
        is_needed = self._program.name.lower() in self._session.in_full or outputs.may_steer(
            tiles, self._launches[number + 1 :], tensors
        )

        results, key = None, _likeness(number, work, tensors)
        if key in self._seen:
            profile, is_quick = self._seen[key]
        else:
            in_step = can_go_in_step(work)
            survey = survey_in_step(work, tensors) if in_step else survey_one_by_one(work, tensors, is_needed)
            packed = Packed(function.kernel, function.code, loaded.variant.launches[number], blocks, parameters, memory)
            found = Profiling(packed, work, survey, tensors, self._session.card)
            profile = found.figures(self._program.name, self._program.label, tiles.source)
            if self._session.wants_lines:
                profile.lines = found.lines(partial(self._lines_of_ptx, number))
            results = survey.results
            is_quick = results is not None or survey.amounts[EFFORT].sum() <= outputs.QUICK
            if key is not None:
                self._seen[key] = profile, is_quick

        if results is not None:
            for name, values in results.items():
                tensors[name][...] = values
        elif is_needed or is_quick:
            work.run_in_full(tensors)
        else:
            stored = ir.stored_tensors(tiles.body)
            outputs.fill((tensors[tensor.name], tensor.dtype) for tensor in stored if tensor.name in self._outputs)
        self._session.launches.append(dataclasses.replace(profile, ran_in_full=bool(is_needed or is_quick)))

    def _lines_of_ptx(self, number: int) -> Mapping[int, str]:
        loaded = self._prepared.loaded
        _, emitted = lower_variant(self._program, loaded.variant.choice).launches[number]
        return source_lines(emitted.source, self._program.arch, loaded.codes[number].ptx)


def _likeness(number: int, work: Work, tensors: Mapping[str, Array]) -> object:
    """What is the same for two launches of these sizes that have the same profile, as a model's layers do."""
    steered_by = [tensors[name] for name in sorted(tensors_read(steering(work.body, with_coordinates=True)))]
    if sum(tensor.nbytes for tensor in steered_by) > _MOST_STEERING_BYTES:
        return None
    addresses = [tensor.ctypes.data for tensor in tensors.values() if tensor.size]
    aliases = [addresses.index(address) for address in addresses]
    return number, *aliases, *(tensor.tobytes() for tensor in steered_by)
