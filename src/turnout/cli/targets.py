"""What `compile` and `emit` share: their options, and finding the kernel that TARGET names."""

import importlib
import importlib.util
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer

import turnout.kernels
from turnout._kernel import Kernel, definition_of
from turnout.dsl.definition import Definition
from turnout.dsl.errors import ArgumentError, Error, KernelError
from turnout.dsl.ir.expressions import Source, mistake
from turnout.dsl.switches import spell_all

Target = Annotated[
    str, typer.Argument(metavar="TARGET", help="A shipped kernel (gemm, attention), file.py:name or module:name.")
]
Archs = Annotated[
    list[str] | None, typer.Option("--arch", metavar="A[,A]", help="Architectures; by default sm80,sm86,sm90.")
]
Only = Annotated[list[str] | None, typer.Option("--only", metavar="AXIS=V[,V]", help="Keep these values of an axis.")]
Disable = Annotated[
    list[str] | None, typer.Option("--disable", metavar="AXIS", help="Pin an axis to its off value, or drop one value.")
]
Enable = Annotated[list[str] | None, typer.Option("--enable", metavar="AXIS", help="Build an opt-in axis.")]


@contextmanager
def users_code() -> Iterator[None]:
    """Reports what a user's file or kernel raises at its line, with no traceback."""
    try:
        yield
    except KernelError:
        raise
    except SyntaxError as error:
        raise mistake(Source(error.filename or "?", error.lineno or 0), f"SyntaxError: {error.msg}") from None
    except Exception as error:
        frames = [
            Source(frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "").partition(".")[0] not in ("turnout", *sys.stdlib_module_names)
        ]
        if not frames:
            raise
        kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
        raise mistake(frames[-1], f"{kind}{error}") from None


def _kernels(module: ModuleType) -> dict[str, Definition]:
    found = {name: definition_of(item) for name, item in vars(module).items() if isinstance(item, Kernel)}
    return {name: definition for name, definition in found.items() if definition}


def find_target(target: str) -> Definition:
    place, colon, name = target.strip().rpartition(":")
    if not colon or name.endswith(".py"):
        place, name = target.strip(), ""
    if place.endswith(".py") or name:
        kernels = _kernels(_load_file(Path(place).expanduser()) if place.endswith(".py") else _load_module(place))
        if not name and len(kernels) == 1:
            (name,) = kernels
        if name not in kernels:
            fault = f"has no kernel named {name!r}" if name else "needs a kernel's name, as in file.py:name"
            raise ArgumentError(f"{place} {fault}; its kernels are: {spell_all(kernels) or 'none'}")
        return kernels[name]
    modules = pkgutil.iter_modules(turnout.kernels.__path__, "turnout.kernels.")
    shipped = {n: d for module in modules for n, d in _kernels(importlib.import_module(module.name)).items()}
    if place not in shipped:
        raise ArgumentError(
            f"there is no kernel {place!r}; give one of {spell_all(shipped)}, file.py:name or module:name"
        )
    return shipped[place]


def _load_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_turnout_target_{path.stem}".replace(".", "_"), path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ArgumentError(f"there is no file {path}")
    sys.path.insert(0, str(path.resolve().parent))  # As for a script, its neighbours can be imported.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with users_code():
        spec.loader.exec_module(module)
    return module


def _load_module(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))
    try:
        with users_code():
            return importlib.import_module(name)
    except (ImportError, TypeError, ValueError) as error:
        if isinstance(error, Error):
            raise
        raise ArgumentError(f"cannot import {name!r}: {error}") from None
