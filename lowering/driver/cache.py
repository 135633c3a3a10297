"""The cache on disk. Each entry is a zip file, named by a hash of all that decides it. There are two kinds:

a blueprint   by the traced program and Turnout's compiler                             saves the passes and the emitter
a binary      by the emitted source less its comments, the options and the toolchain   saves the CuTe compiler
"""

import contextlib
import io
import json
import os
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock

from turnout.lowering.driver.cache_limit import BLUEPRINT, CUBIN, mark_used, trim
from turnout.lowering.driver.toolchain import TOOLCHAIN, Binary, compile_source
from turnout.runtime import settings
from turnout.runtime.bundle import sha256
from turnout.runtime.manifest import Json
from turnout.runtime.writing import write_atomically


def cache_folder() -> Path:
    if chosen := os.environ.get("TURNOUT_CACHE", "").strip():
        return Path(os.path.expanduser(chosen))
    import platformdirs  # `turnout inspect` imports this module, and runs where only the runtime's needs are met.

    return platformdirs.user_cache_path("turnout")


def _entry(source: str, options: str) -> Path:
    code = [line for line in source.splitlines() if not line.lstrip().startswith("#")]
    return cache_folder() / f"{sha256(json.dumps([TOOLCHAIN, options, code]).encode())}.zip"


def cached(source: str, options: str) -> Binary | None:
    """A damaged entry counts as missing."""
    path = _entry(source, options)
    try:
        with zipfile.ZipFile(path) as entry:
            binary = Binary(entry.read(CUBIN), entry.read("ptx").decode(), **json.loads(entry.read("report")))
    except Exception:  # Each of zipfile's decoders has errors of its own.
        return None
    mark_used(path)
    return binary


def compile_cached(source: str, options: str) -> Binary:
    """Of several processes that want one entry, one compiles it while the others wait."""
    limit = settings.cache_limit()
    if found := cached(source, options):
        return found
    path, binary = _entry(source, options), None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(path):
            if found := cached(source, options):
                return found
            binary = compile_source(source, options)
            write_atomically(path, _packed(binary))
        trim(path.parent, limit)
    except OSError as error:
        if found := cached(source, options):  # Another process wrote it, and took the lock's file away.
            return found
        warnings.warn(
            f"Turnout cannot write to its cache at {path.parent} ({error.strerror}), so it will compile again in each "
            "process; set TURNOUT_CACHE to a folder that it can write to",
            stacklevel=2,
        )
    return binary or compile_source(source, options)


def _blueprint_entry(key: str) -> Path:
    return cache_folder() / f"{sha256(key.encode())}.zip"


def cached_blueprint(key: str) -> Json | None:
    path = _blueprint_entry(key)
    try:
        with zipfile.ZipFile(path) as entry:
            blueprint: Json = json.loads(entry.read(BLUEPRINT))
    except Exception:  # As for a binary.
        return None
    mark_used(path)
    return blueprint


def keep_blueprint(key: str, blueprint: Json) -> None:
    """It is small and soon made again, so locking, trimming and warning of a failure are left to the binaries."""
    path = _blueprint_entry(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _zipped({BLUEPRINT: json.dumps(blueprint)}))


@contextlib.contextmanager
def _locked(entry: Path) -> Iterator[None]:
    """Holds an entry's lock, and leaves no file behind.

    Deleting a lock's file can let two processes hold it. The lock only saves work, so at worst both write the entry.
    """
    lock = entry.with_suffix(".lock")
    try:
        with filelock.FileLock(lock):
            yield
    finally:
        with contextlib.suppress(OSError):
            lock.unlink()


def _packed(binary: Binary) -> bytes:
    report = {"registers": binary.registers, "spilled_bytes": binary.spilled_bytes, "notices": binary.notices}
    return _zipped({CUBIN: binary.cubin, "ptx": binary.ptx, "report": json.dumps(report)})


def _zipped(members: Mapping[str, bytes | str]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as entry:
        for name, member in members.items():
            entry.writestr(name, member)
    return content.getvalue()
