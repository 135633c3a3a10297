"""Which variants a build makes: every value of every axis, narrowed by the command line's options."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from turnout.dsl.arch import Arch, parse_arch
from turnout.dsl.declarations import Choice
from turnout.dsl.errors import VariantError
from turnout.dsl.switches import SEPARATORS, AxisValue, Switch, spell, spell_all

MAX_VARIANTS = 100_000
AMPERE = (Arch.sm80, Arch.sm86)

Value = AxisValue | Arch
Pair = tuple[str, str]
"""An axis, and one of its values as it is spelled."""


@dataclass(frozen=True)
class Selection:
    """The options as the user typed them."""

    arch: Sequence[str] = ()
    only: Sequence[str] = ()
    disable: Sequence[str] = ()
    enable: Sequence[str] = ()

    def options(self) -> list[str]:
        return [f"--{flag} {text.strip()}" for flag, texts in vars(self).items() for text in texts]

    def values(self, axes: Mapping[str, Switch]) -> dict[str, list[Value]]:
        """The values to build on each axis, with the architecture first."""
        space = _Space(axes)
        kept = {pair for word in _words(self.arch, "--arch") for pair in space.pairs("arch", word)}
        dropped: set[Pair] = set()
        for name, word in space.assignments(self.only, "--only"):
            if name is None:
                raise VariantError(f"--only takes AXIS=VALUE[,VALUE], not {word!r}. {space}")
            kept |= space.pairs(name, word)
        for name, word in space.assignments(self.disable, "--disable"):
            dropped |= space.pairs(name, word) if name else space.disabled(word)
        narrowed = {name for name, _ in kept}
        enabled = {space.axis(word) for word in _words(self.enable, "--enable")}
        result = {}
        for name, every in space.values.items():
            wanted = [value for value in every if name not in narrowed or (name, spell(value)) in kept]
            if name in axes and axes[name].opt_in and name not in narrowed | enabled:
                wanted = [value for value in wanted if value is axes[name].off]
            result[name] = [value for value in wanted if (name, spell(value)) not in dropped]
            if not result[name]:
                raise VariantError(f"{' '.join(self.options())} leaves axis {name} with none of {spell_all(every)}")
            if name in enabled and name in axes and all(value is axes[name].off for value in result[name]):
                raise VariantError(f"{' '.join(self.options())} both enables axis {name} and leaves it off")
        return result

    def variants(self, axes: Mapping[str, Switch]) -> list[tuple[Arch, Choice]]:
        values: dict[str, list[Any]] = self.values(axes)
        if (count := math.prod(map(len, values.values()))) > MAX_VARIANTS:
            raise VariantError(f"that is {count:,} variants, and the limit is {MAX_VARIANTS:,}; narrow it with --only")
        return [(arch, dict(zip(axes, rest))) for arch, *rest in itertools.product(*values.values())]


def _words(texts: Iterable[str], flag: str) -> Iterator[str]:
    for text in texts:
        words = [word for word in SEPARATORS.split(re.sub(r"\s*=\s*", "=", text)) if word]
        if not words:
            raise VariantError(f"{flag} needs a value, not {text!r}")
        yield from words


def _loosely(name: str) -> str:
    return re.sub("[-_]", "", name.lower())


class _Space:
    """A kernel's axes and the architecture, looked up by what people type."""

    def __init__(self, axes: Mapping[str, Switch]) -> None:
        self.axes = axes
        self.values: dict[str, Sequence[Value]] = {"arch": list(Arch)} | {n: axis.values for n, axis in axes.items()}

    def __str__(self) -> str:
        return "The axes are " + "; ".join(f"{name} ({spell_all(values)})" for name, values in self.values.items())

    def find(self, word: str) -> str | None:
        if word in self.values:
            return word
        alike = [name for name in self.values if _loosely(name) == _loosely(word)]
        return alike[0] if len(alike) == 1 else None

    def axis(self, word: str) -> str:
        name = self.find(word)
        if name is None:
            raise VariantError(f"there is no axis {word!r}. {self}")
        return name

    def pairs(self, name: str, word: str) -> set[Pair]:
        if name != "arch":
            return {(name, spell(self.axes[name].parse(word)))}
        archs = AMPERE if re.fullmatch(r"(sm)?8\.?x", _loosely(word)) else [parse_arch(word)]
        return {(name, spell(arch)) for arch in archs}

    def assignments(self, texts: Iterable[str], flag: str) -> Iterator[tuple[str | None, str]]:
        """Each word, with the axis that its option last named: `a=1,2,b=3` gives two values for a, and one for b."""
        for text in texts:
            name = None
            for word in _words([text], flag):
                left, equals, value = word.rpartition("=")
                name = self.axis(left) if equals else name
                yield name, value

    def disabled(self, word: str) -> set[Pair]:
        """An axis loses all but its off value. A value is lost alone."""
        if name := self.find(word):
            off = self.axes[name].off if name in self.axes else None
            if off is None:
                example = f"--only {name}={spell(self.values[name][0])}"
                raise VariantError(
                    f"axis {name} has no off value, so it cannot be disabled; keep a subset, as in {example}"
                )
            return {(name, spell(value)) for value in self.values[name] if value is not off}
        owners = [name for name, axis in self.axes.items() if axis.find(word) is not None]
        if re.fullmatch(r"sm[0-9].*|8\.?x|8\.?[06]|9\.?0a?", _loosely(word)):
            owners.append("arch")
        if len(owners) > 1:
            raise VariantError(f"{word!r} is a value of {spell_all(owners)}; write --disable {owners[0]}={word}")
        if not owners:
            raise VariantError(f"--disable {word} names no axis and no value. {self}")
        return self.pairs(owners[0], word)
