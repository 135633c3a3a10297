"""Options that several commands have."""

import importlib.util
from pathlib import Path

from turnout.dsl.errors import ArgumentError
from turnout.dsl.switches import SEPARATORS


def require_packages(what: str, *names: str) -> None:
    for name in names:
        if not importlib.util.find_spec(name):
            raise ArgumentError(f"{what} needs the package {name}, which Turnout's `bench` extra installs")


def words(given: list[str] | None) -> list[str]:
    """Those of an option that may be repeated, and may have several in one."""
    return [word.lower() for text in given or () for word in SEPARATORS.split(text) if word]


def check_outputs(command: str, json: Path | None, plot: Path | None) -> None:
    """Refuses at once what would fail only when the work is done."""
    if plot:
        require_packages(command, "matplotlib")
    if plot and plot.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise ArgumentError(f"--plot takes a file that ends in .svg, .png or .pdf, not {plot}")
    for path in filter(None, (json, plot)):
        if not path.parent.is_dir():
            raise ArgumentError(f"there is no folder {path.parent} to write {path.name} in")
        if path.is_dir():
            raise ArgumentError(f"{path} is a folder; name a file to write")
