"""The benchmark's problems by name, and the variants that their calls take. Run it to list the names."""

import contextlib
import functools
import importlib
import os
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any
from unittest import mock

import turnout as tn
from turnout import gallery, kernels
from turnout.dsl.declarations import Choice
from turnout.dsl.errors import ArgumentError
from turnout.runtime import dispatch
from turnout.tools.bench import hooked, hooked_backward
from turnout.tools.bench.contenders import Contender
from turnout.tools.bench.problems import Entry
from turnout.tools.bench.scale import FULL, Scale
from turnout.tools.bench.speed import TABLES


def problems(scale: Scale) -> Iterator[tuple[str, Entry]]:
    """Each problem at a scale, under the name that it has at full size: its table, and then its title."""
    for name, table in TABLES.items():
        for full, entry in zip(table.entries(FULL, False), table.entries(scale, False), strict=True):
            branches = tuple(branch for branch in entry.branches if branch in table.branches)
            yield f"{name} {full.title}", entry._replace(branches=branches)


def matching(patterns: Sequence[str], scale: Scale) -> dict[str, Entry]:
    """The problems whose names fit any of the patterns, in which `*` stands for any text."""
    every = dict(problems(scale))
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in every):
            raise ArgumentError(f"no problem is named like {pattern!r}; `python -m {__spec__.name}` lists them")
    return {name: entry for name, entry in every.items() if any(fnmatchcase(name, each) for each in patterns)}


@functools.cache
def from_source() -> dict[str, tn.Kernel]:
    """Every kernel that a problem may call, by name."""
    modules = [hooked, hooked_backward]
    for package in (kernels, gallery):
        listed = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        modules += [importlib.import_module(each.name) for each in listed]
    return {item.__name__: item for module in modules for item in vars(module).values() if isinstance(item, tn.Kernel)}


@contextlib.contextmanager
def listening(hear: Callable[[dispatch.Planned, dict[str, Any], tuple[int, ...]], None]) -> Iterator[None]:
    """Hands each kernel call to `hear`, in place of running it."""
    token = dispatch.listener.set(hear)
    try:
        yield
    finally:
        dispatch.listener.reset(token)


def variants_taken(contender: Contender) -> list[tuple[str, Choice]]:
    """The kernel and the axes of each call that it makes with CPU tensors. Nothing is compiled, and nothing runs."""
    taken: list[tuple[str, Choice]] = []
    with (
        mock.patch.dict(os.environ, TURNOUT_BACKEND="reference"),
        listening(lambda planned, tensors, addresses: taken.append((planned.kernel, planned.choice))),
        contender.setting(),
    ):
        contender.run()
    return taken


if __name__ == "__main__":
    print(*dict(problems(FULL)), sep="\n")
