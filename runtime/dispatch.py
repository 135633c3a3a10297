"""From a call to a launch: binds the arguments, finds the device and the branch, and fills the call cache."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from turnout.dsl.arch import Branch
from turnout.dsl.declarations import Choice, ScalarType, absent
from turnout.dsl.errors import ArgumentError, ArgumentTypeError, VariantError
from turnout.dsl.switches import spell, spell_all
from turnout.runtime import autograd, settings
from turnout.runtime.arguments import Call, check_call, listed, python_number
from turnout.runtime.branches import Request, branches_for, cubin_fits, warn_of_older_branch
from turnout.runtime.bundle import Compiled
from turnout.runtime.call_cache import CallCache, Miss, picker
from turnout.runtime.launch_context import HostFactory, LaunchContext
from turnout.runtime.launcher import Loaded, Prepared
from turnout.runtime.manifest import Interface
from turnout.runtime.overlap import OverlapCheck
from turnout.runtime.replay import CALL_ERRORS, KernelCall, Pointer, Replay, Run
from turnout.runtime.tensors import Geometry, describe

SIMULATED_CAPABILITY = 90
_PLAIN_NUMBERS = (int, float, bool)


class Planned(NamedTuple):
    """What serves the calls of some sizes, whatever library their tensors are from."""

    kernel: str
    run: Run
    written: set[str]  # the tensors that it may write
    choice: Choice  # of the variant that runs, which may be a fallback
    prepared: Prepared | None  # None in the reference interpreter


listener: ContextVar[Callable[[Planned, dict[str, Any], tuple[int, ...]], None] | None]
listener = ContextVar("listener", default=None)
"""Is handed each call of this thread, with its tensors and their addresses, and must run it."""

observers: list[Callable[[Planned, dict[str, Any]], None]] = []
"""Are told, from any thread, of each call that is like none before, and of its tensors, before it runs."""


class Provider(Protocol):
    """Where a kernel's variants come from."""

    def compiled(self, requests: Sequence[Request], pinned: Collection[str]) -> Compiled:
        """One of these variants, which are best first, or one that it falls back to on the axes that are not pinned."""

    def interpreted(self, branch: Branch, call: Call) -> tuple[Run, set[str]]:
        """What runs a call in the reference interpreter, and the tensors that it writes."""


class Profiler(Protocol):
    """What takes the calls on CPU tensors under `turnout profile`."""

    @property
    def context(self) -> LaunchContext:
        """Its device has the capability and the multiprocessors of the card that is profiled."""

    def runner(self, provider: Provider, prepared: Prepared) -> Run:
        """What runs a call in place of `prepared.run`."""


class Dispatcher:
    """Runs one kernel's calls. A call takes the first of three ways that is open to it:

    1. The cache knows it as it stands, with torch's tensors, and has a `Replay`.
    2. The cache knows it once its tensors are described, and has what was `Planned` for it.
    3. It is checked in full, and its variant is found and loaded.
    """

    def __init__(self, interface: Interface, provider: Provider, host: HostFactory) -> None:
        self.interface, self.provider, self.host = interface, provider, host
        self.names = [parameter.name for parameter in interface.parameters]
        self.scalars = {p.name for p in interface.parameters if isinstance(p, ScalarType)}
        self.written = {tensor.name for tensor in interface.tensors if tensor.role != "In"}
        self.optional = {tensor.name for tensor in interface.tensors if tensor.optional}
        self.cache: CallCache[Replay | Planned] = CallCache()
        self.loaded: dict[tuple[object, ...], Loaded] = {}
        self.ever_written: set[str] = set()  # by the variants that have been called

    def call(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        found, tensors, addresses = self.cache.find(args, keywords)
        if type(found) is Replay and not listener.get():
            found.run(tensors, addresses)
            return
        passed = [name for name, value in (*zip(self.names, args), *keywords.items()) if hasattr(value, "data_ptr")]
        try:
            planned, taken = self.run_described(args, keywords)
        except CALL_ERRORS as error:
            raise type(error)(f"{self.interface.name}: {error}") from None
        # If more tensors were passed than taken, one stood for a scalar, and its value must be read every time.
        if isinstance(found, Miss) and len(passed) == len(taken) and not autograd.is_traced():
            self.cache.keep(found, _replay_of(planned, tensors, passed, taken))

    def run_described(self, args: Sequence[Any], keywords: dict[str, Any]) -> tuple[Planned, list[str]]:
        """Runs any call, and names the tensors that it took. It leaves in `keywords` the axes that the caller sets."""
        if len(args) != len(self.names):
            args = self.bind(args, keywords)
        autograd.refuse_tangents(self.interface.name, args)
        autograd.refuse_tracing(self.interface.name)
        values: dict[str, Any] = {}  # a number for each scalar, and a geometry for each tensor
        tensors, addresses = {}, []
        for name, value in zip(self.names, args):
            if name in self.scalars:
                values[name] = value if type(value) in _PLAIN_NUMBERS else python_number(name, value)
            elif not ((value is None or value is absent) and name in self.optional):
                values[name], address, tensors[name] = describe(name, value)
                addresses.append(address)

        planned = self.planned(values, tensors, keywords)
        if hand_over := listener.get():
            hand_over(planned, tensors, tuple(addresses))
        else:
            planned.run(tuple(addresses))
        autograd.record_writes(planned.kernel, (tensors[name] for name in planned.written if name in tensors))
        return planned, list(tensors)

    def bind(self, args: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        """Every argument, in order."""
        if len(args) > len(self.names):
            takes = f"the arguments {spell_all(self.names)}"
            if self.interface.axes:
                takes += f", and the axes {spell_all(self.interface.axes)} by keyword"
            raise ArgumentTypeError(f"it takes {takes}, but got {len(args)}")
        bound = list(args)
        for parameter in self.interface.parameters[len(args) :]:
            bound.append(keywords.pop(parameter.name, getattr(parameter, "default", None)))
            if bound[-1] is None and parameter.name not in self.optional:
                raise ArgumentTypeError(f"{parameter.name} is missing; the arguments are {spell_all(self.names)}")
        return bound

    def planned(self, values: dict[str, Any], tensors: dict[str, Any], overrides: Mapping[str, Any]) -> Planned:
        """What serves a described call, from the cache if it is there."""
        # A float goes as text, since a NaN equals nothing. So do the axes, whose values may be of any type.
        plain = [value.hex() if type(value) is float else value for value in values.values()]
        found, _, _ = self.cache.find((*plain, " ".join(values), repr(overrides)), {})
        if isinstance(found, Planned):
            return found
        planned = self.prepare(values, overrides)
        if isinstance(found, Miss):
            self.cache.keep(found, planned)
        self.ever_written |= planned.written
        for observe in observers:
            observe(planned, tensors)
        return planned

    def prepare(self, values: dict[str, Any], overrides: Mapping[str, Any]) -> Planned:
        """Checks a call in full, and makes ready to run it. `overrides` has the axes that the caller sets."""
        for name in overrides:
            if name not in self.interface.axes:
                fault = "is given twice" if name in self.names else "is neither an argument nor an axis"
                raise ArgumentTypeError(f"{name} {fault}; it takes {spell_all([*self.names, *self.interface.axes])}")
        reference = settings.wants_reference()
        where = destination(values)
        calls = self.checked_on(where.branches, values, overrides)
        try:
            profiler: Profiler | None = None if where.card else settings.profiler
            if reference and not where.card and not profiler:
                return self.interpreted(calls)
            context = where.card or (profiler.context if profiler else self.host(where.capability))
            pinned = frozenset(name for name, value in overrides.items() if value is not None)
            loaded = self.load(context, calls, pinned)
            warn_of_older_branch(loaded.variant.arch, where.seen)
            written = self.written.difference(loaded.variant.only_read)
            prepared = Prepared(loaded, context, calls[loaded.variant.arch], written)
            run = profiler.runner(self.provider, prepared) if profiler else prepared.run
            return Planned(self.interface.name, run, written, loaded.variant.choice, prepared)
        except ArgumentError as error:
            raise ArgumentError(f"{error}; got {listed(values)}") from None

    def checked_on(
        self, branches: Sequence[Branch], values: dict[str, Any], overrides: Mapping[str, Any]
    ) -> dict[Branch, Call]:
        """The call as each branch would take it. Only a pick that asks `arch.has` can make them differ."""
        own = branches[0]
        calls = dict.fromkeys(branches, check_call(self.interface, own, values, overrides))
        if len(branches) > 1 and self.interface.picks_differ_on(own):
            for branch in branches[1:]:
                try:
                    calls[branch] = check_call(self.interface, branch, values, overrides)
                except CALL_ERRORS:  # Only the card's own branch takes the call.
                    del calls[branch]
        return calls

    def load(self, context: LaunchContext, calls: Mapping[Branch, Call], pinned: frozenset[str]) -> Loaded:
        """The variant that serves these calls, which is found and loaded only once."""
        wanted = tuple((branch, *map(spell, call.choice.values())) for branch, call in calls.items())
        key = (context, wanted, pinned, settings.snapshot())
        loaded = self.loaded.get(key)
        if loaded is None:
            compiled = self.provider.compiled([Request(branch, call.choice) for branch, call in calls.items()], pinned)
            fits = cubin_fits(compiled.variant.arch, context.device.capability)
            loaded = self.loaded[key] = Loaded(compiled, context.device, fits)
        return loaded

    def interpreted(self, calls: Mapping[Branch, Call]) -> Planned:
        """On the first branch that does not rule the variant out."""
        refusals = []
        for branch, call in calls.items():
            try:
                return self.interpreted_on(branch, call)
            except VariantError as ruled_out:
                refusals.append(ruled_out)
        raise refusals[0]

    def interpreted_on(self, branch: Branch, call: Call) -> Planned:
        """The reference interpreter refuses the overlaps that a launch does."""
        interpret, written = self.provider.interpreted(branch, call)
        check_overlap = OverlapCheck(call, written)

        def run(addresses: tuple[int, ...]) -> None:
            check_overlap(addresses)
            interpret(addresses)

        return Planned(self.interface.name, run, written, call.choice, None)


def _replay_of(planned: Planned, tensors: tuple[Any, ...], passed: list[str], taken: list[str]) -> Replay:
    """`passed` names the call's tensors in the caller's order, and `taken` in the kernel's."""
    written = picker([n for n, name in enumerate(passed) if name in planned.written])
    return Replay(
        calls=[KernelCall(planned.kernel, planned.run, [Pointer(passed.index(name)) for name in taken])],
        written=written,
        record_writes=autograd.recorder(planned.kernel, written(tensors)),
    )


class Destination(NamedTuple):
    """Where a call runs, and which branches it may take there."""

    card: LaunchContext | None  # None for the CPU
    capability: int  # of the card, or of the one that is simulated
    seen: int  # the capability that dispatch goes by, which TURNOUT_ARCH may set
    branches: Sequence[Branch]  # best first


def destination(values: Mapping[str, Any]) -> Destination:
    """For a call's arguments, with a `Geometry` for each tensor."""
    forced = settings.forced_capability()
    card = _card_of({name: value for name, value in values.items() if isinstance(value, Geometry)})
    context = card or (settings.profiler.context if settings.profiler else None)
    actual = context.device.capability if context else forced or SIMULATED_CAPABILITY
    seen = forced or actual
    return Destination(card, actual, seen, branches_for(seen, actual))


def _card_of(tensors: Mapping[str, Geometry]) -> LaunchContext | None:
    """The card that holds the tensors, or None for the CPU."""
    devices = {str(geometry.device) for geometry in tensors.values()}
    if len(devices) > 1:
        places = ", ".join(f"{name} on {geometry.device}" for name, geometry in tensors.items())
        raise ArgumentError(f"the tensors must be on one device, but got {places}")
    (name,) = devices
    if name == "cpu":
        return None
    if not name.startswith("cuda"):
        raise ArgumentError(f"the tensors are on device {name}, and Turnout runs on cuda and cpu")
    from turnout.runtime.cuda import card  # The driver's bindings take a while to load, and the CPU needs none.

    return card(int(name.partition(":")[2]))
