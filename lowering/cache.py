"""Compiled code, by a hash of what decides it: the emitted source less its comments, the options, the toolchain."""

import io
import json
import os
import warnings
import zipfile
from pathlib import Path

import filelock

from turnout.lowering.toolchain import TOOLCHAIN, Binary, compile_source
from turnout.runtime.bundle import sha256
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
    try:
        with zipfile.ZipFile(_entry(source, options)) as entry:
            return Binary(entry.read("cubin"), entry.read("ptx").decode(), **json.loads(entry.read("report")))
    except Exception:  # Each of zipfile's decoders has errors of its own.
        return None


def compile_cached(source: str, options: str) -> Binary:
    """Of several processes that want one entry, one compiles it while the others wait."""
    if found := cached(source, options):
        return found
    path, binary = _entry(source, options), None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            if found := cached(source, options):
                return found
            binary = compile_source(source, options)
            write_atomically(path, _packed(binary))
    except OSError as error:
        warnings.warn(
            f"Turnout cannot write to its cache at {path.parent} ({error.strerror}), so it will compile again in each "
            "process; set TURNOUT_CACHE to a folder that it can write to",
            stacklevel=2,
        )
    return binary or compile_source(source, options)


def _packed(binary: Binary) -> bytes:
    report = {"registers": binary.registers, "spilled_bytes": binary.spilled_bytes, "notices": binary.notices}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as entry:
        entry.writestr("cubin", binary.cubin)
        entry.writestr("ptx", binary.ptx)
        entry.writestr("report", json.dumps(report))
    return content.getvalue()
