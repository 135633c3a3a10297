"""Finds the packages in the folders that `package-dir` lists, in pyproject.toml. All other settings are in that file.

setuptools can search folders for packages, but not folders that lie apart from the package that they belong to.
"""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parent
NOT_SHIPPED = "turnout.tools.card_kit"  # It needs the tests, so it is of use only in a checkout.


def packages() -> list[str]:
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    del folders[""]  # That is `src`, where the rest of `turnout` is only linked in.
    found = {"turnout"}
    for package, folder in folders.items():
        for file in (ROOT / folder).rglob("*.py"):
            found.add(".".join([package, *file.relative_to(ROOT / folder).parent.parts]))
    return sorted(name for name in found if not name.startswith(NOT_SHIPPED))


if __name__ == "__main__":
    from setuptools import setup

    setup(packages=packages())
