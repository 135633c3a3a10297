"""A bundle on disk: `manifest.json`, and a cubin, a PTX and a CuTe source file for each launch."""

import dataclasses
import hashlib
import json
import os
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from turnout.dsl.arch import Arch
from turnout.dsl.declarations import Choice
from turnout.dsl.errors import BundleError, Error, VariantError
from turnout.dsl.switches import spell, spell_all
from turnout.runtime.manifest import FORMAT, Built, Json, Launch, Variant, label, read_kernel, write_kernel

MANIFEST = "manifest.json"
SUFFIXES = {"cubin": ".cubin", "ptx": ".ptx", "source": ".py"}
_FILE_NAME = re.compile(r"\w[\w.-]*", re.ASCII)

Files = Mapping[str, bytes]
"""One launch's contents, by the keys of `SUFFIXES`."""


@dataclass(frozen=True)
class Compiled:
    """A variant with its code."""

    variant: Variant
    files: Sequence[Files]


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _checksum(kernels: Json) -> str:
    return sha256(json.dumps(kernels, sort_keys=True).encode())


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, whatever stops this process."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


class Bundle:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        path = Path(folder).expanduser().absolute()
        self.folder = path.parent if path.name == MANIFEST else path
        path = self.folder / MANIFEST
        try:
            data = json.loads(path.read_bytes())
            if data["format"] > FORMAT:
                raise BundleError(
                    f"its format is {data['format']}, and this Turnout reads up to {FORMAT}; upgrade Turnout"
                )
            if data["sha256"] != _checksum(data["kernels"]):
                raise BundleError("it does not match its checksum, so it was edited or damaged; build it again")
            self.format: int = data["format"]
            self.toolchain: str = data["toolchain"]
            self.kernels = {name: read_kernel(name, kernel) for name, kernel in data["kernels"].items()}
            for name in self.file_names():
                if not _FILE_NAME.fullmatch(name):
                    raise BundleError(f"it names {name!r}, which is not a file in its own folder")
        except OSError as error:
            raise BundleError(f"{self.folder} is not a bundle: cannot read {MANIFEST}: {error.strerror}") from None
        except Error as error:
            raise BundleError(f"cannot open {path}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise BundleError(f"{path} is not a Turnout manifest ({type(error).__name__}: {error})") from None

    def file_names(self) -> set[str]:
        launches = [launch for built in self.kernels.values() for v in built.variants for launch in v.launches]
        return {file["name"] for launch in launches for file in launch.files.values()}

    def read(self, launch: Launch, kind: str) -> bytes:
        path: Path = self.folder / launch.files[kind]["name"]
        try:
            content = path.read_bytes()
        except OSError as error:
            raise BundleError(f"cannot read {path}: {error.strerror}; build the bundle again") from None
        if sha256(content) != launch.files[kind]["sha256"]:
            raise BundleError(f"{path} does not match its checksum; build the bundle again")
        return content

    def load(self, variant: Variant) -> Compiled:
        return Compiled(variant, [{k: self.read(launch, k) for k in ("cubin", "ptx")} for launch in variant.launches])

    def find(self, name: str, arch: Arch, choice: Choice) -> Variant:
        """Narrows the built variants axis by axis, so that a refusal names the first that has no match."""
        built = self.kernels[name]
        left = built.variants
        for axis, value in {"arch": arch, **choice}.items():
            values = [variant.arch if axis == "arch" else variant.choice[axis] for variant in left]
            left = [variant for variant, other in zip(left, values) if spell(other) == spell(value)]
            if not left:
                options = f" It was built with {' '.join(built.options)}." * bool(built.options)
                raise VariantError(
                    f"this call needs {axis}={spell(value)} ({label(arch, choice)}), but the bundle "
                    f"{self.folder} has only {axis}={spell_all(dict.fromkeys(values))} for it.{options}"
                )
        return left[0]


def write_bundle(folder: Path, built: Built, files: Sequence[Sequence[Files]], toolchain: str) -> None:
    """Adds one kernel to a bundle, in place of any of its name. The manifest changes last, and in one step."""
    earlier = Bundle(folder) if (folder / MANIFEST).exists() else None
    name, variants = built.interface.name, []
    for variant, contents in zip(built.variants, files):
        parts = [name, str(variant.arch), *(f"{axis}_{spell(value)}" for axis, value in variant.choice.items())]
        stem = "-".join(re.sub(r"\W+", "_", part, flags=re.ASCII) for part in parts)[:200]
        launches = [
            dataclasses.replace(launch, files=_write_files(folder, stem, content))
            for launch, content in zip(variant.launches, contents)
        ]
        variants.append(dataclasses.replace(variant, launches=launches))
    kernels = {**(earlier.kernels if earlier else {}), name: dataclasses.replace(built, variants=variants)}
    described = {name: write_kernel(kernels[name]) for name in sorted(kernels)}
    manifest = {"format": FORMAT, "toolchain": toolchain, "sha256": _checksum(described), "kernels": described}
    write_atomically(folder / MANIFEST, json.dumps(manifest, allow_nan=False).encode() + b"\n")
    for stale in earlier.file_names() - Bundle(folder).file_names() if earlier else ():
        (folder / stale).unlink(missing_ok=True)


def _write_files(folder: Path, stem: str, contents: Files) -> dict[str, Json]:
    """Names follow contents, so a build never overwrites a file that the earlier manifest needs."""
    tag = sha256(b"".join(contents[kind] for kind in SUFFIXES))[:8]
    listed = {
        kind: {"name": f"{stem}-{tag}{suffix}", "sha256": sha256(contents[kind])} for kind, suffix in SUFFIXES.items()
    }
    for kind, file in listed.items():
        write_atomically(folder / file["name"], contents[kind])
    return listed
