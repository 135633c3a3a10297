"""Finds the kernel that TARGET names."""

import importlib
import itertools
import linecache
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import turnout.kernels
from turnout._kernel import Kernel, definition_of
from turnout.dsl.definition import Definition
from turnout.dsl.errors import ArgumentError, KernelError
from turnout.dsl.switches import spell_all
from turnout.providers.origin import installed_kernels, is_shipped, source_digest
from turnout.tools.cli.users_code import users_code

IS_OWN_PROCESS = False
"""Whether `turnout` runs as a program of its own, where no caller can have patched anything."""


class Found(NamedTuple):
    """A kernel, and where it was found."""

    definition: Definition
    target: str  # as module:name, however it was typed
    source: str  # a digest of that module's file, or of all the shipped kernels
    is_pristine: bool = False  # It is a shipped kernel, and this process has run none but Turnout's own code.


def find_target(target: str) -> Definition:
    return locate(target).definition


def locate(target: str) -> Found:
    """Runs the file or imports the module that TARGET names, and takes the kernel from it."""
    target = target.strip()
    place, name = target, ""
    if ":" in target and not target.endswith(".py"):  # A file's path may have a colon of its own.
        place, _, name = target.rpartition(":")
    place = place.rstrip(":")
    if place.endswith(".py"):
        module, module_name = _load_file(Path(place)), _module_name(Path(place))
    elif place != target:
        module, module_name = _load_module(place), place
    else:
        return where_defined(_shipped(target))._replace(is_pristine=IS_OWN_PROCESS)
    kernels = _kernels(module)
    if not name and len(kernels) == 1:
        (name,) = kernels
    if not kernels:
        raise ArgumentError(f"{place} has no kernel: no function at its top level is decorated with @tn.kernel")
    if name not in kernels:
        fault = f"has no kernel named {name!r}" if name else f"has several kernels, so write {place}:NAME"
        raise ArgumentError(f"{place} {fault}; its kernels are {spell_all(kernels)}")
    if is_shipped(kernels[name]):
        return where_defined(kernels[name])
    return Found(kernels[name], f"{module_name}:{name}", _digest_of(module))


def where_defined(definition: Definition) -> Found:
    """For one of Turnout's own kernels, which needs no TARGET to say where it is."""
    return Found(definition, f"{definition.function.__module__}:{definition.name}", installed_kernels())


def _module_name(path: Path) -> str:
    """The name that a file would be imported by. Unlike its path, that is the same in every checkout."""
    packages = itertools.takewhile(lambda folder: (folder / "__init__.py").exists(), path.resolve().parents)
    names = [path.stem, *(package.name for package in packages)]
    return ".".join(reversed(names)).removesuffix(".__init__")


def _digest_of(module: ModuleType) -> str:
    """It is empty for a module that is no plain file, as in a zip archive."""
    file = Path(getattr(module, "__file__", None) or "")
    return source_digest(file) if file.is_file() else ""


def _kernels(module: ModuleType) -> dict[str, Definition]:
    found = {name: definition_of(item) for name, item in vars(module).items() if isinstance(item, Kernel)}
    return {name: definition for name, definition in found.items() if definition}


def shipped_kernels() -> dict[str, Definition]:
    shipped: dict[str, Definition] = {}
    for module in pkgutil.walk_packages(turnout.kernels.__path__, "turnout.kernels."):
        shipped |= _kernels(importlib.import_module(module.name))
    return shipped


def _shipped(name: str) -> Definition:
    shipped = shipped_kernels()
    if name not in shipped:
        raise ArgumentError(f"there is no kernel {name!r}; give {spell_all(shipped)}, file.py:name or module:name")
    return shipped[name]


def _load_file(path: Path) -> ModuleType:
    """As Python runs a script: its neighbours can be imported, and no bytecode hides an edit of a second ago."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    linecache.checkcache(str(path))
    module = ModuleType("_turnout_target")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.resolve().parent))
    try:
        with users_code():
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except SyntaxError as error:  # One with no line, as for a file that is not text.
        raise KernelError(f"{path} is not Python source in UTF-8: {error.msg}") from None
    return module


def _load_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ArgumentError(f"{name!r} is neither a module's name nor a file that ends in .py")
    sys.path.append(str(Path.cwd()))
    try:
        with users_code():
            return importlib.import_module(name)
    except (ImportError, SyntaxError) as error:
        raise ArgumentError(f"cannot import {name}: {error}") from None
