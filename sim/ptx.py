"""PTX text → one entry point's declarations and statements. Operands stay text; `isa` gives instructions meaning."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from turnout.dsl.errors import DeviceError
from turnout.sim.faults import abbreviate
from turnout.sim.numerics.dtypes import DTYPES
from turnout.sim.targets import Target

_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.S)
_ITEM = re.compile(
    r"""\s*(?: (?P<brace>[{}])
             | (?P<label>[\w$%]+)\s*:(?!:)
             | \.loc\s[^\n]*
             | (?P<directive>\.[^;]*);
             | (?P<text>(?:@(?P<guard>!?[\w$%]+)\s+)?(?P<opcode>[a-z][\w.:]*)(?P<operands>[^;]*)); )""",
    re.X,
)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\],]*|\|?[^\s,|\]][^,|]*")
_VARIABLE = re.compile(
    r"(?P<qualifiers>(?:\.\w+(?:\s+\d+)?\s*)+)(?P<name>[\w$%]+)\s*(?P<extents>(?:\[\d*\])*)\s*(?:=(?P<values>.*))?",
    re.S,
)
_MODULE_VARIABLE = re.compile(r"^(?:\.(?:extern|visible|weak)\s+)?\.(?:shared|global|const)\b[^;]*", re.M)
_REGISTER = re.compile(r"([\w$%]+)(?:<(\d+)>)?")
_SPACES = ("param", "shared", "local", "global", "const")
_TUNING = {"reqntid", "maxntid", "minnctapersm", "maxnreg", "reqnctapercluster", "explicitcluster", "maxclusterrank"}


@dataclass(eq=False)
class Scope:
    """The names of one pair of braces. Inline assembly reuses its labels and registers in each copy."""

    parent: "Scope | None"
    registers: dict[str, str] = field(default_factory=dict)  # name → type
    numbered: dict[str, tuple[str, int]] = field(default_factory=dict)  # `%r<9>` as prefix → type and count
    labels: dict[str, int] = field(default_factory=dict)  # name → index of the statement that follows
    tables: dict[str, list[str]] = field(default_factory=dict)  # name → the labels of a `.branchtargets`

    def register_type(self, name: str) -> str | None:
        prefix = name.rstrip("0123456789")
        if prefix != name and prefix in self.numbered and int(name[len(prefix) :]) < self.numbered[prefix][1]:
            return self.numbered[prefix][0]
        return self.registers.get(name)

    def table(self, name: str) -> list[str] | None:
        """The labels of the nearest `.branchtargets` of this name."""
        return next((scope.tables[name] for scope in self.outwards() if name in scope.tables), None)

    def outwards(self) -> list["Scope"]:
        return [self, *self.parent.outwards()] if self.parent else [self]


class Statement(NamedTuple):
    """One instruction. An address is "[a+4", unclosed, and the second destination of `p|q` is "|q"."""

    line: int
    text: str
    guard: str | None
    opcode: str
    operands: list[str]
    scope: Scope
    number: int  # among the entry's statements

    def __str__(self) -> str:
        return f"PTX line {self.line} (`{abbreviate(self.text)}`)"


class Variable(NamedTuple):
    name: str
    space: str
    type: str
    size: int  # in bytes; 0 for dynamic shared memory
    align: int
    values: list[str]


class Entry(NamedTuple):
    target: Target
    tuning: dict[str, tuple[int, ...]]  # `.reqntid 384, 1, 1` and its kin
    variables: list[Variable]
    statements: list[Statement]
    labelled: set[int]  # the statements that a label names


def parse(ptx: str, symbol: str) -> Entry:
    text = _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), ptx)
    target = re.search(r"\.target\s+(sm_\d+[a-z]?)", text)
    if not target or not re.search(r"\.address_size\s+64", text):
        raise DeviceError("The PTX does not declare a `.target` and `.address_size 64`.")
    header = re.search(rf"\.entry\s+{re.escape(symbol)}(?![\w$])\s*(?:\(([^)]*)\))?([^{{]*)\{{", text)
    if not header:
        names = ", ".join(f"`{abbreviate(name)}`" for name in re.findall(r"\.entry\s+([\w$]+)", text))
        raise DeviceError(f"The PTX has no entry point `{abbreviate(symbol)}`; it has {names or 'none'}.")
    declarations = [part for part in (header[1] or "").split(",") if part.strip()]
    declarations += _MODULE_VARIABLE.findall(text, 0, header.start())
    entry = Entry(Target(target[1]), _tuning(header[2]), [_variable(part) for part in declarations], [], set())
    _body(text, header.end(), entry)
    return entry


def _tuning(text: str) -> dict[str, tuple[int, ...]]:
    found = {name: tuple(map(int, re.findall(r"\d+", rest))) for name, rest in re.findall(r"\.(\w+)([^.]*)", text)}
    if unknown := sorted(found.keys() - _TUNING - {"pragma"}):
        raise DeviceError(f"The simulator lacks the directive `.{unknown[0]}`.")
    return found


def _variable(text: str) -> Variable:
    match = _VARIABLE.fullmatch(text.strip())
    # What follows `.ptr` describes the memory that a parameter points to.
    qualifiers = match["qualifiers"].partition(".ptr")[0] if match else ""
    words = dict(re.findall(r"\.(\w+)\s*(\d*)", qualifiers))
    spaces, types = [word for word in words if word in _SPACES], [word for word in words if word in DTYPES]
    unknown = words.keys() - {*spaces, *types, "align", "extern", "visible", "weak"}
    if not match or unknown or len(spaces) != 1 or len(types) != 1:
        raise DeviceError(f"The simulator cannot read the declaration `{abbreviate(text)}`.")
    size = DTYPES[types[0]].itemsize
    count = math.prod(int(extent or 0) for extent in re.findall(r"\[(\d*)\]", match["extents"]))
    values = re.findall(r"[^\s{},]+", match["values"] or "")
    return Variable(match["name"], spaces[0], types[0], size * count, int(words.get("align") or size), values)


def _body(text: str, position: int, entry: Entry) -> None:
    scope: Scope | None = Scope(None)
    line, counted, label = 1, 0, ""
    while scope:
        item = _ITEM.match(text, position)
        if not item:
            rest = text[position:].lstrip()
            line = text.count("\n", 0, len(text) - len(rest)) + 1
            raise DeviceError(f"The simulator cannot read PTX line {line}: `{abbreviate(rest[:60]) or 'the end'}`.")
        position = item.end()
        if item["opcode"]:
            line, counted = line + text.count("\n", counted, item.start("text")), item.start("text")
            operands = [operand.rstrip() for operand in _OPERAND.findall(item["operands"])]
            opcode, operands = _without_parameters(item["opcode"], operands, scope)
            number = len(entry.statements)
            entry.statements.append(Statement(line, item["text"], item["guard"], opcode, operands, scope, number))
        elif item["brace"]:
            scope = Scope(scope) if item["brace"] == "{" else scope.parent
        elif item["label"]:
            label = item["label"]
            scope.labels[label] = len(entry.statements)
            entry.labelled.add(len(entry.statements))
        elif item["directive"]:
            _directive(item["directive"], label, scope, entry)


def _without_parameters(opcode: str, operands: list[str], scope: Scope) -> tuple[str, list[str]]:
    """A call's parameters are held as registers, and its function's name joins its opcode."""
    if opcode.partition(".")[0] == "call":
        names = re.findall(r"[\w$%]+", " ".join(operands))
        function = next((name for name in names if name not in scope.registers), "")
        return opcode.replace("call", f"call.{function}"), [name for name in names if name != function]
    if opcode.startswith(("st.param.", "ld.param.")):
        names = [operand.removeprefix("[").removesuffix("+0") for operand in operands]
        if any(name != operand and name in scope.registers for name, operand in zip(names, operands)):
            return f"mov.{opcode.rpartition('.')[2]}", names
    return opcode, operands


def _directive(text: str, label: str, scope: Scope, entry: Entry) -> None:
    registers = re.fullmatch(r"\.(?:reg|param)\s*\.(\w+)\s+([^.[]*)", text)
    if registers and registers[1] in DTYPES:
        for name, count in _REGISTER.findall(registers[2]):
            if count:
                scope.numbered[name] = registers[1], int(count)
            else:
                scope.registers[name] = registers[1]
    elif text.startswith(".branchtargets"):
        scope.tables[label] = re.findall(r"[\w$%]+", text)[1:]
    elif text.startswith((".shared", ".local")):
        entry.variables.append(_variable(text))
    elif not text.startswith(".pragma"):
        raise DeviceError(f"The simulator lacks the directive `{abbreviate(text)}`.")
