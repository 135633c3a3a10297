"""Checks one variant."""

import contextlib
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

from turnout.dsl.declarations import Choice
from turnout.dsl.definition import Definition
from turnout.dsl.errors import ArgumentError, CompilerError, DeviceError
from turnout.dsl.ir.statements import Program, Store, each, stored_tensors, walk
from turnout.lowering.reports.source_lines import source_lines
from turnout.providers import host
from turnout.runtime.arguments import listed
from turnout.runtime.bundle import Compiled, Files
from turnout.runtime.launch_context import Host
from turnout.runtime.launcher import Loaded, Prepared
from turnout.runtime.manifest import Interface
from turnout.runtime.replay import Run
from turnout.sim import Simulator
from turnout.tools.check.arrays import Placed, difference, tolerance
from turnout.tools.check.cases import Case, Cases


class Verdict(NamedTuple):
    cases: int  # how many passed
    fault: str = ""
    arguments: str = ""  # those of the case that showed the fault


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
        self.program, self.device = program, Simulator(program.arch.value, seed=seed)
        self.results = interface.results
        self.written = {tensor.name for tensor in stored_tensors(program.body)}
        self.tolerance = tolerance({value.dtype for stmt in walk(program.body) for value in stmt.writes})
        cases = Cases(definition, interface, program, choice)
        self.expected = [
            Expected(case, _placed(case), _ran(case, host.interpreted(program, case.call)[0]))
            for case in cases.draw(seed)
        ]
        self.refusal = cases.refusal

    def check(self, compiled: Compiled, locates: bool = True) -> Verdict:
        """Stops at the first fault. To locate one in the source takes another compile."""
        if not any(expected.writes_something for expected in self.expected):
            tried = "make it write nothing" if self.expected else f"are refused, as in: {self.refusal}"
            return Verdict(0, f"all the arguments that were tried {tried}. Supply some with check_inputs")
        loaded = None
        for number, expected in enumerate(self.expected):
            call = expected.case.call
            try:
                loaded = loaded or Loaded(compiled, self.device, cubin_fits=False)
                got = _ran(expected.case, Prepared(loaded, Host(self.device), call, self.written).run)
                fault = self.compare(got, expected)
            except (DeviceError, ArgumentError) as error:
                fault = self.located(str(error), compiled) if locates else str(error)
            if fault:
                return Verdict(number, fault, listed({**{n: call.tensors[n] for n in call.given}, **call.scalars}))
        return Verdict(len(self.expected))

    def disagreement(self, other: Program) -> str | None:
        """How the same variant under another schedule differs from this one, in the reference interpreter."""
        for expected in self.expected:
            try:
                got = _ran(expected.case, host.interpreted(other, expected.case.call)[0])
            except ArgumentError as refusal:
                return str(refusal)
            if fault := self.compare({name: got[name] for name in got if name in self.results}, expected):
                return fault
        return None

    def compare(self, got: dict[str, Placed], expected: Expected) -> str | None:
        for name in (name for name in got if name in self.written):
            if fault := difference(name, got[name], expected.after[name], expected.before[name], self.tolerance):
                stores = [store for store in each(Store, self.program.body) if store.access.tensor.name == name]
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


def _ran(case: Case, run: Run) -> dict[str, Placed]:
    tensors = _placed(case)
    with contextlib.redirect_stdout(io.StringIO()):  # of tn.print
        run(tuple(tensor.raw.ctypes.data for tensor in tensors.values()))
    return tensors
