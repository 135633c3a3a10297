"""The build finds every package without the links in `src/turnout`. `.ci/packaging` tries the packages themselves."""

import runpy
import tomllib

from checkout import ROOT

FOLDERS = {file.parent.name: file.parent.name for file in ROOT.glob("*/__init__.py")} | {"gallery": "examples/gallery"}


def test_each_folder_of_the_package_is_listed_for_the_build_and_linked_for_the_checkers():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    assert listed == {"": "src"} | {f"turnout.{name}": folder for name, folder in FOLDERS.items()}
    # A clone without symbolic links has a plain file for each.
    entries = [path.name for path in (ROOT / "src/turnout").iterdir() if not path.suffix and path.name != "__pycache__"]
    assert sorted(entries) == sorted(FOLDERS)


def test_the_build_has_every_subpackage_but_the_card_kit():
    packages = set(runpy.run_path(str(ROOT / "setup.py"))["packages"]())
    assert {"turnout", "turnout.dsl", "turnout.sim.isa", "turnout.tools.cli"} <= packages
    with_modules = {
        ".".join(["turnout", name, *file.parent.relative_to(ROOT / folder).parts])
        for name, folder in FOLDERS.items()
        for file in (ROOT / folder).rglob("*.py")
    }
    left_out = with_modules - packages
    assert left_out == {"turnout.tools.card_kit", "turnout.tools.card_kit.suites"}
