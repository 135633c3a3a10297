"""Finds the gallery's problems, by listing this folder."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from turnout.tools.bench.gallery.exhibit import Exhibit
from turnout.tools.bench.problems import Entry
from turnout.tools.bench.scale import Scale


def exhibits() -> list[type[Exhibit]]:
    found = []
    for listed in pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}."):
        for item in vars(importlib.import_module(listed.name)).values():
            is_exhibit = inspect.isclass(item) and issubclass(item, Exhibit) and not inspect.isabstract(item)
            if is_exhibit and item.__module__ == listed.name:
                found.append(item)
    return found


def gallery(scale: Scale, quick: bool) -> Iterator[Entry]:
    for exhibit in exhibits()[:2] if quick else exhibits():
        yield Entry(exhibit.title, partial(exhibit, scale), tuple(map(str, exhibit.branches())))
