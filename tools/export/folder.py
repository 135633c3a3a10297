"""Writes a bundle's kernels into a folder, and replaces no file but those of an earlier export."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from turnout.dsl.errors import ArgumentError, BundleError
from turnout.dsl.labels import full_label
from turnout.runtime.bundle import Bundle
from turnout.runtime.manifest import Built, Variant
from turnout.runtime.tuning import Tuning
from turnout.runtime.writing import write_atomically
from turnout.tools.export.api import DEFAULT_PREFIX, Api, apis_of
from turnout.tools.export.header import MARK, header
from turnout.tools.export.source import source
from turnout.tools.export.text import handwritten

CMAKE = "CMakeLists.txt"


class Exported(NamedTuple):
    api: Api
    variants: int
    source_bytes: int


def export(bundle: Bundle, folder: Path, prefix: str = DEFAULT_PREFIX, tuning: Tuning | None = None) -> list[Exported]:
    """Everything is made before anything is written, so a bundle that is refused leaves the folder as it was."""
    files: dict[str, bytes] = {}
    exported = []
    for api in apis_of([built.interface for built in bundle.kernels.values()], prefix):
        built = bundle.kernels[api.interface.name]
        variants = _serving(built, tuning or Tuning())
        compiled = [bundle.load(variant) for variant in variants]
        try:
            files[f"{api.file}.c"] = source(api, built, compiled, bundle.folder.resolve().name).encode("ascii")
        except BundleError as error:
            raise BundleError(f"cannot export {api.interface.name}: {error}") from None
        files[f"{api.file}.h"] = header(api, variants).encode("ascii")
        exported.append(Exported(api, len(variants), len(files[f"{api.file}.c"])))
    targets = [f"add_exported_kernel({each.api.function} {each.api.file}.c)" for each in exported]
    files[CMAKE] = "\n".join([f"# {MARK}", handwritten(CMAKE), "", *targets, ""]).encode("ascii")
    _write(folder, files)
    return exported


def left_over(folder: Path, exported: list[Exported]) -> Iterator[Path]:
    """The sources of an earlier export whose kernels this one does not have."""
    own = {f"{each.api.file}.c" for each in exported}
    return (path for path in sorted(folder.glob("*.c")) if path.name not in own and _is_ours(path))


def _serving(built: Built, tuning: Tuning) -> list[Variant]:
    """Of several schedules for one variant the tuned one serves, or else the first."""
    name, axes = built.interface.name, built.interface.axes
    if not built.variants:
        raise BundleError(f"cannot export {name}: the bundle has no variant of it")
    alike: dict[str, list[Variant]] = {}
    for variant in built.variants:
        alike.setdefault(full_label(variant.arch, variant.choice), []).append(variant)
    serving = []
    for first, *others in alike.values():
        tuned = tuning.changes(name, axes, first.arch, first.choice)
        serving.append(next((each for each in (first, *others) if tuned and each.changes == tuned), first))
    return serving


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.readline(200)


def _write(folder: Path, files: dict[str, bytes]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in (folder / name for name in files):
            if path.exists() and not _is_ours(path):
                raise ArgumentError(f"{path} is there, and is not from an export. Move it, or choose another folder")
        for name, content in files.items():
            path = folder / name
            if not path.exists() or path.read_bytes() != content:  # A file that keeps its time is not built again.
                write_atomically(path, content)
    except OSError as error:
        fault = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise ArgumentError(f"cannot write to the folder {folder}: {fault}") from None
