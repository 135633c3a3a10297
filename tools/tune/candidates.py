"""Which schedules to try: those that the user lists, or else the neighbours of the kernel's own."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from turnout.dsl.errors import ArgumentError
from turnout.dsl.schedule import NAME_FIELDS, Schedule, tunable
from turnout.dsl.switches import Flag, spell

Changes = dict[str, Any]
MOST = 1000  # for one variant
LEAST_GAIN = 1.01  # A candidate that gains less has only met noise.


def described(changes: Mapping[str, Any]) -> str:
    """Changes as `--try` takes them, such as `tile=128x256 turns=scores+output`."""
    return " ".join(f"{name}={_written(name, value)}" for name, value in changes.items()) or "-"


def _written(name: str, value: Any) -> str:
    if not isinstance(value, list):
        return spell(value)
    separator = "+" if name in NAME_FIELDS else "x"
    return separator.join(map(str, value)) or "none"


def candidates(plan: Schedule, tries: Sequence[str], has_products: bool) -> list[Changes]:
    """The changes to try on a schedule. Each differs from it, and from the others."""
    own = {name: list(value) if isinstance(value, tuple) else value for name, value in tunable(plan).items()}
    found: list[Changes] = []
    for fields in _listed(own, tries) if tries else _neighbours(own, has_products):
        changes = {name: value for name, value in fields.items() if value != own[name]}
        if changes and changes not in found:
            found.append(changes)
    return found


def _neighbours(own: Changes, has_products: bool) -> Iterator[Changes]:
    """The schedules that are one step from the kernel's own."""
    for factor in (0.5, 2):
        tiles = [_scaled(own["tile"], axis, factor) for axis in range(len(own["tile"]))]
        warps = [_scaled(own["warps"], axis, factor) for axis in range(len(own["warps"]))]
        yield from ({"tile": each} for each in tiles)
        yield from ({"warps": each} for each in warps)
        yield from ({"tile": tile, "warps": each} for tile, each in zip(tiles, warps))  # Each warp keeps its share.
        yield {"group": int(own["group"] * factor)}
    yield {"persistent": not own["persistent"], "balance": False}
    if has_products:
        yield from ({"depth": max(own["depth"] + step, 1)} for step in (-1, 1))
        yield {"resident": 2}
        yield {"turns": []}
        yield {"cluster": [2, 1], "balance": False}


def _scaled(sizes: list[int], axis: int, factor: float) -> list[int]:
    return [math.ceil(size * factor) if n == axis else size for n, size in enumerate(sizes)]


def _listed(own: Changes, tries: Sequence[str]) -> Iterator[Changes]:
    """Every combination of the values in the `--try` options."""
    values: dict[str, list[Any]] = {}
    for text in tries:
        name, _, listed = (part.strip() for part in text.partition("="))
        name = name.lower().replace("-", "_")
        if name not in own or not listed.strip(", "):
            raise ArgumentError(f"--try takes FIELD=VALUE[,VALUE], not {text!r}. The schedule has {described(own)}")
        words = filter(None, map(str.strip, listed.split(",")))
        values.setdefault(name, []).extend(_value(name, word, own[name]) for word in words)
    count = math.prod(map(len, values.values()))
    if count > MOST:
        raise ArgumentError(f"--try makes {count:,} schedules for each variant, and the limit is {MOST:,}")
    return (dict(zip(values, each)) for each in itertools.product(*values.values()))


def _value(name: str, word: str, like: Any) -> Any:
    """Reads a field's value, which must be of the same kind as the schedule's own, `like`."""
    try:
        if name in NAME_FIELDS:
            return [] if word.lower() == "none" else [part.strip() for part in word.split("+")]
        if isinstance(like, list):
            sizes = [int(part) for part in re.split("[xX\u00d7]", word)]
            if len(sizes) == len(like):
                return sizes
        elif isinstance(like, bool):
            return Flag(name).parse(word)
        else:
            number = type(like)(word)
            if math.isfinite(number):
                return number
    except ValueError:
        pass
    raise ArgumentError(f"--try cannot read {word!r}; the schedule's own is written {described({name: like})}")
