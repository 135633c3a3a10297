"""`scripts/card-kit`: builds a kit's folder. It needs the compiler and `cc`, and no GPU."""

import argparse
import datetime
import importlib.metadata
import json
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
import zipfile
from pathlib import Path
from typing import Any

from driver import library
from packaging.requirements import Requirement

from turnout.dsl.errors import ArgumentError, Error
from turnout.providers.origin import compiler_digest, installed_compiler
from turnout.tools.card_kit.bundles import build_bundles
from turnout.tools.card_kit.run import INNER_ARCHIVE

CHECKOUT = Path(__file__).resolve().parents[2]
MOST_BYTES = 40 << 20
PURE_PYTHON = ("pytest", "filelock")  # They travel with the kit, and so does whatever they need.
PARTS = ("run", "README.md", "LICENSE", "bundles.zip", "python", "tests", "kit.json")
_NOT_SOURCE = ("__pycache__", "*.pyc")


def main() -> int:
    parser = argparse.ArgumentParser(prog="card-kit", description="Builds a folder that tests Turnout on any card.")
    parser.add_argument("folder", metavar="DIR", type=lambda text: Path(text).expanduser().absolute())
    parser.add_argument("--quick", action="store_true", help="with a few tests and sizes of each kind")
    arguments, start = parser.parse_args(), time.monotonic()
    try:
        size = build(arguments.folder, arguments.quick)
    except (Error, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ArgumentError) else 1
    except KeyboardInterrupt:
        return 130
    print(f"Built {arguments.folder}: {size / 2**20:.1f} MiB, in {time.monotonic() - start:.0f} s")
    print(f"Copy it to a machine with a card, and start {arguments.folder.name}/run there.")
    return 0


def build(folder: Path, quick: bool) -> int:
    """Returns the kit's bytes. An earlier kit in the folder is replaced at the end, and its results stay."""
    if folder.is_file() or (folder.exists() and any(folder.iterdir()) and not (folder / "kit.json").exists()):
        raise ArgumentError(f"{folder} is there, and is neither empty nor a kit; choose another folder")
    if not shutil.which("cc"):
        raise ArgumentError("the rehearsal's stand-in for the driver needs a C compiler, and there is no `cc`")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        kit, compiled = Path(scratch, "kit"), Path(scratch, "compiled")
        copy_sources(kit, quick)
        if compiler_digest(kit / "python/turnout") != installed_compiler():  # The kit would pass its own bundles over.
            raise Error(f"the Turnout that is running is not the one in {CHECKOUT}; build with scripts/card-kit")
        build_bundles(compiled, quick)
        pack(compiled, kit / "bundles.zip", quick)
        size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
        if size > MOST_BYTES:
            raise Error(f"the kit would take {size / 2**20:.1f} MiB, and the limit is {MOST_BYTES >> 20}")
        for name in PARTS:
            if (folder / name).is_dir():
                shutil.rmtree(folder / name)
            shutil.move(kit / name, folder / name)
    return size


def pack(folder: Path, archive: Path, quick: bool) -> None:
    """The full kit is one LZMA stream, which is slow to make, but stores only once what its variants have in common."""
    if quick:
        _zip(folder, archive, zipfile.ZIP_DEFLATED)
        return
    with tempfile.TemporaryDirectory() as scratch:
        _zip(folder, Path(scratch, INNER_ARCHIVE), zipfile.ZIP_STORED)
        _zip(Path(scratch), archive, zipfile.ZIP_LZMA)


def _zip(folder: Path, archive: Path, compression: int) -> None:
    with zipfile.ZipFile(archive, "w", compression) as packed:
        for path in sorted(folder.rglob("*")):
            packed.write(path, path.relative_to(folder))


def copy_sources(kit: Path, quick: bool) -> None:
    """All of a kit but its compiled code."""
    _copy_turnout(kit / "python/turnout")
    for name in PURE_PYTHON:
        _copy_distribution(name, kit / "python")
    _copy_tests(kit / "tests")
    shutil.copy(Path(__file__).with_name("launcher.txt"), kit / "run")
    (kit / "run").chmod(0o755)
    shutil.copy(CHECKOUT / "docs/card-kit.md", kit / "README.md")
    shutil.copy(CHECKOUT / "LICENSE", kit / "LICENSE")
    built = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    (kit / "kit.json").write_text(json.dumps({"commit": _commit(), "quick": quick, "built": built}) + "\n")


def _settings() -> dict[str, Any]:
    return dict(tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"])


def _copy_turnout(target: Path) -> None:
    """Each folder is copied from where it lies, since a clone may have no links to them."""
    listed = _settings()["setuptools"]["package-dir"]
    folders = {package.removeprefix("turnout."): folder for package, folder in listed.items() if package}
    shutil.copytree(CHECKOUT / "src/turnout", target, ignore=shutil.ignore_patterns(*folders, *_NOT_SOURCE))
    for name, folder in folders.items():
        shutil.copytree(CHECKOUT / folder, target / name, ignore=shutil.ignore_patterns(*_NOT_SOURCE))


def _copy_distribution(name: str, target: Path) -> None:
    """As it is installed here, with its licence, and with those that it needs."""
    distribution = importlib.metadata.distribution(name)
    for file in distribution.files or ():
        if file.suffix == ".so":
            raise Error(f"{name} is not pure Python, so it cannot travel in a kit: it has {file}")
        if file.suffix != ".pyc" and ".." not in file.parts:  # Those are its commands.
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file.locate(), target / file)
    for needed in map(Requirement, distribution.requires or ()):
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            _copy_distribution(needed.name, target)


def _copy_tests(target: Path) -> None:
    """The GPU tests, the modules that they share with other tests, and the stand-in for the driver."""
    tests = CHECKOUT / "tests"
    for folder in ("gpu", "support"):
        shutil.copytree(tests / folder, target / folder, ignore=shutil.ignore_patterns("data", *_NOT_SOURCE))
    library.build(target / "support/driver")
    # Warnings are no errors here, since a kit meets versions of torch that we never saw.
    markers = _settings()["pytest"]["ini_options"]["markers"]
    options = "--import-mode=importlib --strict-markers --quiet --tb=short -p no:cacheprovider"
    lines = ["[pytest]", f"addopts = {options}", "markers =", *(f"    {marker}" for marker in markers)]
    (target / "pytest.ini").write_text("\n".join(lines) + "\n")


def _commit() -> str:
    if not (CHECKOUT / ".git").exists():
        return "unknown"
    command = ["git", "describe", "--always", "--abbrev=12", "--exclude=*", "--dirty= with changes"]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True).stdout.strip() or "unknown"


if __name__ == "__main__":
    sys.exit(main())
