"""The imports and the helpers that head an emitted file. It copies in those of `emit/device` that the file uses.

The helpers are read as text, so that `cutlass` stays out of this process. They are formatted, which makes them easy to
cut apart. `ast.parse` would do too, but in Python 3.11 it can fail when two threads call it at once.
"""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from turnout.dsl.dtypes import DTYPES

# What the emitted functions themselves use, beyond what the helpers import.
_OWN_IMPORTS = f"""
import functools
import operator
import cutlass
from cutlass import {", ".join(dtype.cute for dtype in DTYPES.values())}
from cutlass.cute.nvgpu import OperandMajorMode, warp, warpgroup
"""

_IMPORT = re.compile(r"^(?:from (\S+) )?import (\([^)]*\)|.*)", re.MULTILINE)
_CONSTANT = re.compile(r"^([A-Z_]+) = .*", re.MULTILINE)
_FUNCTION = re.compile(r"^def (\w+)\(.*?(?=\n\n\n|\n\Z)", re.MULTILINE | re.DOTALL)
_COMMENT = re.compile(r'^ *""".*?"""|^ *#[^\n]*', re.MULTILINE | re.DOTALL)


class _Import(NamedTuple):
    module: str
    """What stands after `from`, or nothing."""
    what: str


@dataclass(frozen=True)
class _Library:
    """Each thing that emitted code may use, by its name."""

    imports: dict[str, _Import] = field(default_factory=dict)
    constants: dict[str, str] = field(default_factory=dict)
    functions: dict[str, str] = field(default_factory=dict)
    needs: dict[str, set[str]] = field(default_factory=dict)
    """The words in each constant and function."""

    def add(self, source: str) -> None:
        for module, listed in _IMPORT.findall(source):
            if not module.startswith("turnout."):  # Those are copied in too.
                for what in re.findall(r"[\w.]+(?: as \w+)?", listed):
                    self.imports[what.split()[-1]] = _Import(module, what)
        for pattern, definitions in ((_CONSTANT, self.constants), (_FUNCTION, self.functions)):
            for found in pattern.finditer(source):
                name, text = found[1], found[0]
                assert name not in self.needs, f"two helpers are named {name}"
                definitions[name], self.needs[name] = text, _words(text)


@cache
def _library() -> _Library:
    library = _Library()
    library.add(_OWN_IMPORTS)
    for file in sorted((files(__package__) / "device").iterdir(), key=lambda file: file.name):
        if re.fullmatch(r"\w+\.py", file.name):
            library.add(file.read_text(encoding="utf-8"))
    return library


@cache
def reserved_names() -> frozenset[str]:
    """The names that a kernel's own must not hide."""
    return frozenset([*_library().imports, *_library().needs])


def _words(code: str) -> set[str]:
    """The names that code may use. Attributes are left out."""
    return set(re.findall(r"(?<![\w.])\w+", _COMMENT.sub("", code)))


def prelude(code: str) -> str:
    library = _library()
    used: set[str] = set()
    pending = list(_words(code))
    while pending:
        name = pending.pop()
        if name not in used:
            used.add(name)
            pending += library.needs.get(name, ())
    imports = _import_lines(each for name, each in library.imports.items() if name in used)
    constants = "\n".join(text for name, text in library.constants.items() if name in used)
    head = f"{imports}\n\n{constants}" if constants else imports
    return "\n\n\n".join([head, *(text for name, text in library.functions.items() if name in used)])


def _import_lines(imports: Iterable[_Import]) -> str:
    lines = []
    for module, group in itertools.groupby(sorted(imports), key=lambda each: each.module):
        listed = [each.what for each in group]
        if module:
            lines.append(f"from {module} import {', '.join(listed)}")
        else:
            lines += [f"import {what}" for what in listed]
    return "\n".join(lines)
