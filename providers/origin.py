"""What built a kernel's variants: the release, the state of its compiler, and the kernel's source.

The compiler's own faults get fixed, so code that another state of it produced may be wrong. A version number does not
tell those states apart, and a digest of the compiler's files does. They are read and never imported, which takes a few
milliseconds. A checkout, a wheel and the card kit's copy of the package all give the same digest.
"""

import functools
import hashlib
import importlib.resources
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from importlib.resources.abc import Traversable
from pathlib import Path

from turnout.dsl import IMPORTED_AT
from turnout.dsl.definition import Definition

COMPILER = ("dsl", "lowering", "runtime/limits.py")
"""All that decides the code of a traced program. `lowering/driver/toolchain.py` pins the CuTe compiler's version."""

SOURCE_SUFFIXES = ("py", "txt", "pyc")  # A `.pyc` counts outside `__pycache__`, where it stands in for its source.


def release() -> str:
    """The version of the installed package."""
    import importlib.metadata  # It is slow to load, and a call never needs it.

    installed = next(iter(importlib.metadata.distributions(name="turnout")), None)
    return installed.version if installed else "(not installed)"


def installed_compiler() -> str:
    """The digest of the compiler that this process uses."""
    return installed_digest(COMPILER)


@functools.cache
def installed_digest(parts: tuple[str, ...]) -> str:
    """The digest of some folders and files of the running package."""
    return _digest(_installed_files(parts))


def is_as_imported(parts: tuple[str, ...]) -> bool:
    """False after an upgrade or an edit under a running process, whose code the digest may then not describe."""
    files = (file for _, file in _installed_files(parts) if isinstance(file, Path))
    try:
        return all(file.stat().st_ctime < IMPORTED_AT for file in files)  # Unlike its mtime, no copy can keep this.
    except OSError:
        return False


@functools.cache
def _installed_files(parts: tuple[str, ...]) -> list[tuple[str, Traversable]]:
    return [file for part in parts for file in _source_files(_installed(part), part)]


@functools.cache
def installed_kernels() -> str:
    """The digest of the shipped kernels' source. They share helpers, so one digest covers them all."""
    return source_digest(_installed("kernels"))


def compiler_digest(package: Traversable) -> str:
    """The digest of the compiler in one copy of the `turnout` package."""
    return _digest(file for part in COMPILER for file in _source_files(package.joinpath(part), part))


def source_digest(source: Traversable) -> str:
    """The digest of one source file, or of all those in a folder."""
    return _digest(_source_files(source, ""))


def is_shipped(definition: Definition) -> bool:
    """A shipped kernel's function under another schedule is a user's kernel."""
    module = definition.function.__module__ or ""
    original = getattr(sys.modules.get(module), definition.name, None)
    provider = getattr(original, "_provider", None)
    return module.startswith("turnout.kernels.") and getattr(provider, "definition", None) is definition


def _installed(part: str) -> Traversable:
    """A folder or a file of the running package, by its path under `turnout`."""
    package, (folder, *rest) = importlib.resources.files("turnout"), part.split("/")
    if package.joinpath(folder).is_dir() or folder.endswith(".py"):
        return package.joinpath(part)
    # In an editable install of a clone without symbolic links, the folders lie apart from the package.
    spec = importlib.util.find_spec(f"turnout.{folder}")
    assert spec and spec.origin
    return Path(spec.origin).parent.joinpath(*rest)


def _source_files(place: Traversable, name: str) -> Iterator[tuple[str, Traversable]]:
    """Each source file at or under a place, with its name, in the same order on every system."""
    if not place.is_dir():
        yield name, place
        return
    for child in sorted(place.iterdir(), key=lambda child: child.name):
        stem, _, suffix = child.name.partition(".")
        is_source = child.is_dir() or suffix in SOURCE_SUFFIXES
        # Editors and archivers leave files such as `.#cache.py` and `._cache.py`, whose stems are no identifiers.
        if is_source and stem.isidentifier() and stem != "__pycache__":
            yield from _source_files(child, f"{name}/{child.name}")


def _digest(files: Iterable[tuple[str, Traversable]]) -> str:
    digest = hashlib.sha256()
    for name, file in files:
        text = file.read_bytes().replace(b"\r\n", b"\n")  # Windows line endings do not make other source.
        digest.update(f"{name} {len(text)}\n".encode())
        digest.update(text)
    return digest.hexdigest()
