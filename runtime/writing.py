"""Writes a bundle, so that no interruption harms the one that was there."""

import dataclasses
import json
import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import filelock

from turnout.dsl.errors import BundleError
from turnout.dsl.labels import axes_that_are_on
from turnout.dsl.switches import spell
from turnout.runtime.bundle import MANIFEST, Bundle, Files, checksum, launches_of, sha256
from turnout.runtime.manifest import FORMAT, KIND, Built, Interface, Json, Variant, write_kernel
from turnout.runtime.validation import SUFFIXES

LOCK = ".lock"
LONGEST_STEM = 200  # With its tag and its suffix, a name then stays within the 255 bytes that file systems allow.


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, whatever stops this process."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # Some file systems tell of a full disk no sooner.
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_bundle(
    folder: Path,
    built: Built,
    files: Sequence[Sequence[Files]],
    join: Callable[[Bundle, Built], Built] | None = None,
) -> None:
    """Adds one kernel to a bundle. The manifest changes last, and in one step.

    If the bundle has a kernel of that name, `join` is given the bundle and the new kernel, and returns what to keep of
    both. It runs under the folder's lock, so it sees every build that finished first. With no `join`, the new kernel
    replaces the old.
    """
    contents: dict[str, bytes] = {}
    named = _with_file_names(built, files, contents)
    try:
        with filelock.FileLock(folder / LOCK):  # Several builds may share the folder.
            earlier = kernels_in(folder)
            if join and named.interface.name in earlier:
                named = join(Bundle(folder), named)
            try:
                for name, content in contents.items():
                    write_atomically(folder / name, content)
                write_atomically(folder / MANIFEST, _manifest({**earlier, named.interface.name: named}))
            finally:
                for name in (_file_names(earlier) | contents.keys()) - _file_names(kernels_in(folder)):
                    (folder / name).unlink(missing_ok=True)
                for left in folder.glob(f".{'[0-9a-f]' * 32}.partial"):  # by a build that was killed
                    left.unlink()
    except OSError as error:
        raise BundleError(f"cannot write the bundle in {folder}: {error.strerror}") from None


def kernels_in(folder: Path) -> dict[str, Built]:
    return Bundle(folder).kernels if (folder / MANIFEST).exists() else {}


def _file_names(kernels: Mapping[str, Built]) -> set[str]:
    return {file["name"] for launch in launches_of(kernels) for file in launch.files.values()}


def _manifest(kernels: Mapping[str, Built]) -> bytes:
    manifest = {"kind": KIND, "format": FORMAT, "kernels": {n: write_kernel(kernels[n]) for n in sorted(kernels)}}
    return json.dumps(manifest | {"sha256": checksum(manifest)}, allow_nan=False).encode() + b"\n"


def _stem(interface: Interface, variant: Variant) -> str:
    """The kernel's name and the variant's label, as in `attention-sm90-dtype_bf16-head_dim_128-softcap`."""
    parts = [interface.name, variant.arch.name]
    for axis, value in axes_that_are_on(variant.choice, interface.axes).items():
        parts.append(axis if value is True else f"{axis}_{spell(value)}")
    return "-".join(re.sub(r"\W+", "_", part, flags=re.ASCII) for part in parts)[:LONGEST_STEM]


def _with_file_names(built: Built, files: Sequence[Sequence[Files]], contents: dict[str, bytes]) -> Built:
    """Fills `contents`, by file name. Names follow contents, so no file that an earlier manifest needs changes."""
    variants = []
    for variant, codes in zip(built.variants, files):
        stem = _stem(built.interface, variant)
        launches = []
        for launch, code in zip(variant.launches, codes):
            tag = sha256(b"".join(code[kind] for kind in SUFFIXES))[:12]
            listed: dict[str, Json] = {}
            for kind, suffix in SUFFIXES.items():
                listed[kind] = {"name": f"{stem}-{tag}{suffix}", "sha256": sha256(code[kind])}
                contents[listed[kind]["name"]] = code[kind]
            launches.append(dataclasses.replace(launch, files=listed))
        variants.append(dataclasses.replace(variant, launches=launches))
    return dataclasses.replace(built, variants=variants)
