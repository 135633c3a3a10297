"""The digest that tells one state of the compiler from another."""

import shutil
import zipfile
from pathlib import Path

import pytest

import turnout
from turnout.providers.origin import compiler_digest, installed_compiler


@pytest.fixture
def package(tmp_path):
    """A copy of the package with no links in it, as a wheel installs one and as the card kit holds one."""
    ignored = shutil.ignore_patterns("__pycache__", "sim", "cli", "_bench")
    return shutil.copytree(Path(turnout.__file__).parent, tmp_path / "turnout", ignore=ignored)


def test_every_copy_of_the_package_agrees(package, tmp_path):
    assert compiler_digest(package) == installed_compiler()
    archive = shutil.make_archive(tmp_path / "zipped", "zip", tmp_path, "turnout")
    assert compiler_digest(zipfile.Path(archive, "turnout/")) == installed_compiler()


def test_line_endings_and_litter_play_no_part(package):
    for file in [*package.rglob("*.py"), *package.rglob("*.txt")]:
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    (package / "dsl/__pycache__").mkdir()
    for litter in ("._arch.py", "arch.py~", "arch.py.orig", ".DS_Store", "__pycache__/arch.pyc"):
        (package / "dsl" / litter).write_text("litter")
    assert compiler_digest(package) == installed_compiler()


@pytest.mark.parametrize(
    "file", ["dsl/operations.py", "lowering/emit/device/mma.py", "lowering/driver/toolchain.py", "runtime/limits.py"]
)
def test_any_edit_of_the_compiler_changes_it(file, package):
    with (package / file).open("a") as opened:
        opened.write("fixed = True\n")
    assert compiler_digest(package) != installed_compiler()
