"""A hash of everything in a traced program, by which the cache knows that it has lowered it before.

A `fingerprint` leaves out what does not change the cubin, such as names and lines. This leaves out only the folders of
the source files. It reads every field of every node, so a field that is added to the IR counts with no change here.
"""

import dataclasses
import functools
import hashlib
import operator
import struct
from collections.abc import Callable, Mapping
from types import EllipsisType, NoneType
from typing import Any

from turnout.dsl.arch import Branch
from turnout.dsl.dtypes import DType
from turnout.dsl.ir.expressions import Source
from turnout.dsl.ir.statements import Program
from turnout.dsl.schedule import Schedule

_SAID_BY_REPR = {int, bool, str, range, NoneType, EllipsisType, DType, Branch}


class _Opaque(Exception):
    """An object whose whole state may not be in sight."""


def exact_digest(program: Program) -> str | None:
    """None if the program holds an object of a type that is not the language's own."""
    try:
        text = _Describer().text(program)
    except _Opaque:
        return None
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


class _Describer:
    def __init__(self) -> None:
        self.numbers: dict[object, str] = {}  # for each line, and for each thing that is known by its identity

    def text(self, item: Any) -> str:
        kind: Any = type(item)
        if kind in _SAID_BY_REPR:
            return repr(item)
        if kind is tuple or kind is list:
            return f"({','.join(map(self.text, item))})"
        if kind is float:
            return f"f{struct.pack('<d', item).hex()}"  # It tells NaNs apart.
        if kind is Source or kind.__eq__ is object.__eq__:
            if number := self.numbers.get(item):
                return number
            self.numbers[item] = f"#{len(self.numbers)}"
        if kind is Source:
            return repr(f"{item} {item.text}")
        if isinstance(item, Mapping):
            return f"mapping{self.text(list(item.items()))}"
        if isinstance(item, Schedule):  # A subclass's own fields count only through the statements made of them.
            kind = Schedule
        return self.text(_reader(kind)(item))


@functools.cache
def _reader(kind: type) -> Callable[[object], tuple[object, ...]]:
    """Gives the name of an object's class, and then its fields."""
    if not (dataclasses.is_dataclass(kind) and kind.__module__.startswith("turnout.dsl.")):
        raise _Opaque
    names = [field.name for field in dataclasses.fields(kind)]
    if kind is Schedule:  # A subclass may have overridden a property.
        names += [name for name, member in vars(kind).items() if isinstance(member, property)]
    return operator.attrgetter("__class__.__name__", *names)
