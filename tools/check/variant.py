"""Checks one variant."""

import contextlib
import io
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from turnout.dsl.declarations import Choice
from turnout.dsl.definition import Definition
from turnout.dsl.errors import ArgumentError, CompilerError, DeviceError
from turnout.dsl.ir.statements import Atomic, Program, Signal, Store, each, orders_memory, stored_tensors, waits, walk
from turnout.lowering.reports.source_lines import source_lines
from turnout.providers import host
from turnout.runtime.arguments import listed
from turnout.runtime.bundle import Compiled, Files
from turnout.runtime.launch_context import Host
from turnout.runtime.launcher import Loaded, Prepared
from turnout.runtime.manifest import Interface
from turnout.runtime.replay import Run
from turnout.sim import Simulator
from turnout.tools.check.arrays import Comparison, Placed, difference
from turnout.tools.check.cases import Case, Cases
from turnout.tools.check.leeway import leeways

CROWD = 16  # multiprocessors: enough for each work item of most cases to have a block of its own
MAX_TRIPS = 5000  # of a while loop: a few seconds of the interpreter, and far more than a case of a few tiles needs
_LOOSER: dict[Comparison, Comparison] = {"in place": "sorted", "sorted": "not at all"}
_NOTES = {"sorted": "compared only in sorted order", "not at all": "not compared"}
_ONLY_ALONE = "the results depend on the order of atomics, and are compared only with one resident block"


class Verdict(NamedTuple):
    cases: int  # how many passed
    fault: str = ""
    arguments: str = ""  # those of the case that showed the fault
    notes: tuple[str, ...] = ()  # on results that could not be compared in full


class Expected(NamedTuple):
    """A case, with its tensors before and after the reference interpreter."""

    case: Case
    before: dict[str, Placed]
    after: dict[str, Placed]

    @property
    def writes_something(self) -> bool:
        return any((self.after[name].raw != self.before[name].raw).any() for name in self.after)


class Checker:
    """Runs a variant's cases in the reference interpreter, once. Compiled code is then held to those results."""

    def __init__(
        self, definition: Definition, interface: Interface, program: Program, choice: Choice, seed: int
    ) -> None:
        self.program, self.devices = program, _devices(program, seed)
        self.results = interface.results
        self.written = {tensor.name for tensor in stored_tensors(program.body)}
        self.leeways = leeways(program)
        cases = Cases(definition, interface, program, choice)
        self.expected: list[Expected] = []
        self.stuck: Verdict | None = None  # if the interpreter itself meets a wait or a loop that does not end
        for case in cases.draw(seed):
            try:
                after = _interpreted(program, case)
            except DeviceError as error:
                self.stuck = Verdict(0, str(error), _arguments(case))
                break
            self.expected.append(Expected(case, _placed(case), after))
        self.refusal = cases.refusal
        if each(Atomic, program.body):
            self.allow_for_order()

    def allow_for_order(self) -> None:
        """Runs each case backward too. What differs then depends on the order of atomics, which a card does not fix."""
        for expected in self.expected:
            try:
                got = _interpreted(self.program, expected.case, backward=True)
            except DeviceError as error:
                self.stuck = Verdict(0, str(error), _arguments(expected.case))
                return
            for name in self.written & got.keys():
                while difference(name, got[name], expected.after[name], expected.before[name], self.leeways[name]):
                    looser = _LOOSER[self.leeways[name].compared]
                    self.leeways[name] = self.leeways[name]._replace(compared=looser)

    def check(self, compiled: Compiled, locates: bool = True) -> Verdict:
        """Stops at the first fault. To locate one in the source takes another compile."""
        if self.stuck:
            return self.stuck
        if not any(expected.writes_something for expected in self.expected):
            tried = "make it write nothing" if self.expected else f"are refused, as in: {self.refusal}"
            return Verdict(0, f"all the arguments that were tried {tried}. Supply some with check_inputs")
        notes = dict.fromkeys(
            f"{name} depends on the order of atomics, and is {_NOTES[leeway.compared]}"
            for name, leeway in sorted(self.leeways.items())
            if leeway.compared != "in place"
        )
        # The interpreter cannot reverse a launch that waits, but one resident block takes its items in the same order.
        may_depend_on_order = waits(self.program.body) and bool(each(Atomic, self.program.body))
        loaded: dict[Simulator, Loaded] = {}
        for (number, expected), device in itertools.product(enumerate(self.expected), self.devices):
            try:
                if device not in loaded:
                    loaded[device] = Loaded(compiled, device, cubin_fits=False)
                prepared = Prepared(loaded[device], Host(device), expected.case.call, self.written)
                fault = self.compare(_ran(expected.case, prepared.run), expected)
                if fault and may_depend_on_order and device.multiprocessors > 1:
                    fault, notes[_ONLY_ALONE] = None, None
            except (DeviceError, ArgumentError) as error:
                fault = self.located(str(error), compiled) if locates else str(error)
            if fault:
                return Verdict(number, fault, _arguments(expected.case))
        return Verdict(len(self.expected), notes=tuple(notes))

    def disagreement(self, other: Program) -> str | None:
        """How the same variant under another schedule differs from this one, in the reference interpreter."""
        for expected in self.expected:
            try:
                got = _interpreted(other, expected.case)
            except (ArgumentError, DeviceError) as refusal:
                return str(refusal)
            if fault := self.compare({name: got[name] for name in got if name in self.results}, expected):
                return fault
        return None

    def compare(self, got: dict[str, Placed], expected: Expected) -> str | None:
        for name in (name for name in got if name in self.written):
            if fault := difference(name, got[name], expected.after[name], expected.before[name], self.leeways[name]):
                writes = [stmt for stmt in walk(self.program.body) if isinstance(stmt, Store | Atomic | Signal)]
                stores = [stmt for stmt in writes if stmt.access.tensor.name == name]
                return f"{fault}. It is stored at {', '.join(dict.fromkeys(str(store.source) for store in stores))}."
        return None

    def located(self, message: str, compiled: Compiled) -> str:
        """Puts the source's line before each line of PTX that a message names."""
        files = _launch_named(message, compiled.files)
        if files is None:
            return message
        try:
            lines = source_lines(files["source"].decode(), self.program.arch, files["ptx"].decode())
        except CompilerError as error:
            return f"{message} (Its source lines are unknown: {error}.)"

        def with_source(mention: re.Match[str]) -> str:
            line = lines.get(int(mention[1]))
            return f"{line}, {mention[0]}" if line else mention[0]

        return re.sub(r"PTX line (\d+)", with_source, message)


def _devices(program: Program, seed: int) -> list[Simulator]:
    """Each case runs on each of these. Where work items hand data on, much depends on which of them run together."""
    capability = program.arch.value
    if not (waits(program.body) or any(map(orders_memory, walk(program.body)))):
        return [Simulator(capability, seed=seed)]
    alone = Simulator(capability, multiprocessors=1, seed=seed, descending=True)
    crowd = Simulator(capability, multiprocessors=CROWD, seed=seed)
    return [alone, crowd, crowd]  # A second launch shuffles the warps.


def _arguments(case: Case) -> str:
    call = case.call
    return listed({**{name: call.tensors[name] for name in call.given}, **call.scalars})


def _launch_named(message: str, launches: Sequence[Files]) -> Files | None:
    """A variant's launches share a symbol, so this goes by the text that the message quotes."""
    quoted = [(int(line), text.split(" ... ")[0]) for line, text in re.findall(r"PTX line (\d+) \(`(.*?)`\)", message)]
    for files in launches if quoted else ():
        lines = files["ptx"].decode().splitlines()
        if all(text in " ".join(" ".join(lines[line - 1 : line + 9]).split()) for line, text in quoted):
            return files
    return None


def _placed(case: Case) -> dict[str, Placed]:
    return {name: Placed(case.call.tensors[name], values) for name, values in case.contents.items()}


def _interpreted(program: Program, case: Case, backward: bool = False) -> dict[str, Placed]:
    return _ran(case, host.interpreted(program, case.call, backward, MAX_TRIPS)[0])


def _ran(case: Case, run: Run) -> dict[str, Placed]:
    tensors = _placed(case)
    with contextlib.redirect_stdout(io.StringIO()):  # of tn.print
        run(tuple(tensor.raw.ctypes.data for tensor in tensors.values()))
    return tensors
