"""Statements → steps: each is decoded, and its operands are given slots and views."""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from turnout.sim import isa
from turnout.sim.faults import Fault
from turnout.sim.isa.forms import Action, Kind, Role, Shape
from turnout.sim.machine.lanes import ALL
from turnout.sim.machine.memory import RANK_SHIFT
from turnout.sim.machine.registers import PREDICATE, SPECIALS, Register, RegisterLayout, file_of, integer, literal_bits
from turnout.sim.numerics.dtypes import DTYPES, DType
from turnout.sim.ptx import Scope, Statement
from turnout.sim.targets import Target, require

SLOTS = -1  # the view of an operand whose slots are passed, in place of its values
_CARRY = "<carry>"
_NAME = re.compile(r"[^\s{},]+")
_SUM = re.compile(r"\s*([^\s+-]+)\s*(?:\+?\s*(-?\s*\w+))?")
_U32, _S64 = DTYPES["u32"], DTYPES["s64"]


class Operand(NamedTuple):
    file: int  # its registers' width in bytes
    view: int  # which of the warp's typed views of that file it is seen through
    slots: tuple[int, ...]
    vector: bool = False


class Step(NamedTuple):
    """An instruction whose operands are slots of a warp's registers."""

    statement: Statement
    action: Action
    kind: Kind
    reads: list[Operand]
    writes: list[Operand]
    family: object  # steps of one family, with operands in the same views, do the same thing
    members: int | None = None  # the slot that names the lanes which must all be here
    role: Role = Role.NONE


class Symbol(NamedTuple):
    address: int  # within its state space
    shared: bool


@lru_cache(1024)
def _words(signature: str) -> list[tuple[str, DType, int]]:
    """Each operand's role, type and vector length."""
    words = []
    for word in signature.split():
        role, name, length = re.findall(r"([=+&#@[]?)]?(\w*)\*?(\d*)", word)[0]
        words.append((role, DTYPES[name or "u32"], int(length or 0)))
    return words


class Binder:
    """Gives each register, literal and special register a slot in `layout`, as statements come to name them."""

    def __init__(self, symbols: dict[str, Symbol], target: Target, capability: int) -> None:
        self._target, self._capability = target, capability
        self.layout = RegisterLayout()
        self.every_lane = self.layout.constant(4, ALL).slot
        self._symbols = symbols
        self._registers: dict[tuple[Scope | None, str], Register] = {(None, _CARRY): self.layout.fresh(PREDICATE)}
        self._operands: dict[tuple[Scope, str, bool, DType, int], Operand] = {}
        self._shapes: dict[tuple[Scope, str], Shape] = {}
        self._steps: list[Step] = []

    def bind(self, statement: Statement) -> list[Step]:
        """The statement's step, after any that compute its addresses and negate its predicates."""
        scope, self._steps = statement.scope, []
        shapes = tuple([self._shape(scope, text) for text in statement.operands])
        form, literals = isa.decode(statement.opcode, shapes, self._capability)
        require(self._target, statement.opcode, len(shapes))
        words = _words(form.signature)
        if len(words) != len(shapes) + form.carries:
            raise Fault(f"it has {len(shapes)} operands, and the simulator expects {len(words) - form.carries}")
        reads, writes = [], []
        members = self.every_lane if form.aligned else None
        for text, (role, dtype, length) in zip(statement.operands + [_CARRY] * form.carries, words):
            if role == "[":
                reads.append(self._address(statement, text))
            elif text[0] == "!":
                reads.append(self._derive(statement, np.logical_not, [self.operand(scope, text[1:], dtype)], PREDICATE))
            elif role != "#":
                if role in ("=", "+"):
                    writes.append(self.operand(scope, text, dtype, length, write=True))
                if role != "=":
                    operand = self.operand(scope, text, dtype, length)
                    reads.append(operand._replace(view=SLOTS) if role == "&" else operand)
                if role == "@":
                    members = reads[-1].slots[0]
        family = statement.opcode, form.signature, literals, *[operand.view for operand in reads + writes]
        return [*self._steps, Step(statement, form.action, form.kind, reads, writes, family, members, form.role)]

    def operand(self, scope: Scope, text: str, dtype: DType, length: int = 0, write: bool = False) -> Operand:
        key = scope, text, write, dtype, length
        if found := self._operands.get(key):
            return found
        register = None if length else self._declared(scope, text)
        if register and register.file == file_of(dtype):
            return Operand(register.file, self.layout.view(register.file, dtype), (register.slot,))
        names = _NAME.findall(text.lstrip("|"))
        if len(names) != (length or 1) or text[0] == "[":
            raise Fault(f"`{text}` should be {f'a vector of {length} values' if length else 'a single value'}")
        declared = [self._declared(scope, name) for name in names]
        files = {register.file for register in declared if register} or {file_of(dtype)}
        file = files.pop()
        if files or file < file_of(dtype) or (file > file_of(dtype) and dtype.kind == "b"):
            raise Fault(f"`{text}` does not have the width of the instruction's type")
        slots = [(register or self._other(name, dtype, file, write)).slot for name, register in zip(names, declared)]
        # A narrow integer is extended to fill its register.
        view = self.layout.view(file, DTYPES[f"u{8 * file}"] if write and file > dtype.itemsize else dtype)
        operand = Operand(file, view, tuple(slots), length > 0)
        if "_" not in names:
            self._operands[key] = operand
        return operand

    def _declared(self, scope: Scope | None, name: str) -> Register | None:
        found = self._registers.get((scope, name))
        if found or scope is None:
            return found
        if declared := scope.register_type(name):
            found = self._registers[scope, name] = self.layout.fresh(file_of(DTYPES[declared]))
            return found
        return self._declared(scope.parent, name)

    def _other(self, name: str, dtype: DType, file: int, write: bool) -> Register:
        """A sink, a special register, a variable's address or a literal."""
        if write:
            if name != "_":
                raise Fault(f"`{name}` is not a declared register")
            return self.layout.fresh(file)
        if name in SPECIALS:
            require(self._target, name)
            return self.layout.special(file, SPECIALS[name])
        base, _, offset = name.partition("+")
        if base not in self._symbols:
            return self.layout.constant(file, literal_bits(name, dtype))
        symbol = self._symbols[base]
        address = symbol.address + _offset(offset)
        if symbol.shared:
            return self.layout.special(file, lambda at: (at.rank << RANK_SHIFT) + address)
        return self.layout.constant(file, address % 256**file)

    def _address(self, statement: Statement, text: str) -> Operand:
        parts = _SUM.fullmatch(text[1:])
        if text[0] != "[" or not parts:
            raise Fault(f"`{text.lstrip('[')}` should be an address")
        scope, base, offset = statement.scope, parts[1], _offset(parts[2])
        register = self._declared(scope, base)
        dtype = _U32 if register and register.file == 4 else _S64
        if dtype is _S64 and not offset:
            return self.operand(scope, base, dtype)
        return self._derive(statement, np.add, [self.operand(scope, part, dtype) for part in (base, str(offset))], 8)

    def _derive(self, statement: Statement, action: Action, reads: list[Operand], file: int) -> Operand:
        view = self.layout.view(file, _S64) if file else self.layout.predicates
        result = Operand(file, view, (self.layout.fresh(file).slot,))
        self._steps.append(Step(statement, action, Kind.LANEWISE, reads, [result], (action, reads[0].view)))
        return result

    def _shape(self, scope: Scope, text: str) -> Shape:
        if text[0] in "[|":
            return text[0]
        if text[0] == "{":
            return f"{{{text.count(',') + 1}"
        if (scope, text) not in self._shapes:
            register = self._declared(scope, text.lstrip("!"))
            value = None if register else integer(text)
            if register and register.file == PREDICATE:
                self._shapes[scope, text] = "p"
            else:
                self._shapes[scope, text] = "r" if value is None else value
        return self._shapes[scope, text]


def _offset(text: str | None) -> int:
    value = integer("".join(text.split())) if text else 0
    if value is None:
        raise Fault(f"the offset `{text}` should be an integer")
    return value
