"""Which variants a build makes: all of them or the kernel's default sets, narrowed by the command line's options."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from turnout.dsl.arch import DEFAULT_BRANCHES, Branch, own_branch, parse_arch
from turnout.dsl.declarations import Choice
from turnout.dsl.errors import VariantError
from turnout.dsl.switches import SEPARATORS, AxisValue, Switch, spell, spell_all

MAX_VARIANTS = 100_000
SM8X = [branch for branch in DEFAULT_BRANCHES if branch.value // 10 == 8]
"""What `sm8x` means. As in FlashAttention's build, it is only of the default branches."""

Value = AxisValue | Branch
Pair = tuple[str, str]
"""An axis, and one of its values as it is spelled."""
Product = dict[str, list[Value]]
"""Every combination of some values of each axis, with the architecture first."""


def read_sets(stated: Sequence[Mapping[str, Any]], axes: Mapping[str, Switch]) -> list[Product]:
    """A kernel's `default_variants`. An axis that a set leaves out is off, or takes every value if it cannot be."""
    if not isinstance(stated, Sequence) or not all(isinstance(each, Mapping) for each in stated):
        raise VariantError(f"give a list of dicts from an axis to a value or a tuple of them, not {stated!r}")
    space, sets = _Space(axes), []
    for each in stated:
        kept = {(name, spell(axis.off)) for name, axis in axes.items() if axis.off is not None and name not in each}
        for name, values in each.items():
            for value in values if isinstance(values, tuple | list) else [values]:
                kept |= space.pairs(space.axis(name), spell(value))
        sets.append(space.narrowed(kept))
    return sets


@dataclass(frozen=True)
class Selection:
    """The options as the user typed them."""

    arch: Sequence[str] = ()
    only: Sequence[str] = ()
    disable: Sequence[str] = ()
    enable: Sequence[str] = ()

    def options(self) -> list[str]:
        return [f"--{flag} {text.strip()}" for flag, texts in vars(self).items() for text in texts]

    def values(self, axes: Mapping[str, Switch], default_sets: Sequence[Product] = ()) -> Product:
        """The values that the options allow on each axis.

        A branch outside the default build is allowed only if an option or one of the kernel's sets names it.
        """
        space = _Space(axes)
        kept, dropped, enabled = self._read(space)
        result, asked_for = space.narrowed(kept), enabled | {name for name, _ in kept}
        for name, wanted in result.items():
            if name == "arch" and not any(axis == "arch" for axis, _ in kept):
                in_sets = {branch for each in default_sets for branch in each["arch"]}
                wanted = [branch for branch in Branch if branch in DEFAULT_BRANCHES or branch in in_sets]
            if name in axes and axes[name].opt_in and name not in asked_for:
                wanted = [value for value in wanted if value is axes[name].off]
            result[name] = [value for value in wanted if (name, spell(value)) not in dropped]
            if not result[name]:
                every = spell_all(space.values[name] if name in axes else wanted)
                raise VariantError(f"{' '.join(self.options())} leaves axis {name} with none of {every}")
            if name in enabled and name in axes and all(value is axes[name].off for value in result[name]):
                raise VariantError(f"{' '.join(self.options())} both enables axis {name} and leaves it off")
        return result

    def products(self, axes: Mapping[str, Switch], default_sets: Sequence[Product] = ()) -> list[Product]:
        """The kernel's default sets as the options change them, less any set that another one contains.

        An axis that the options keep or enable takes their values in every set, and that goes for `--arch` too. A set
        that loses all its values of an axis takes the nearest that one of them falls back to, or else all that remain.
        """
        allowed = self.values(axes, default_sets)
        kept, _, enabled = self._read(_Space(axes))
        named = {name for name, _ in kept} | enabled

        def within(default: Product, name: str) -> list[Value]:
            wanted: list[Any] = allowed[name] if name in named else default[name]
            stand_ins = [other for value in wanted for other in axes[name].stand_ins(value)] if name in axes else []
            nearest: list[Value] = [value for value in stand_ins if value in allowed[name]]
            return [value for value in allowed[name] if value in wanted] or nearest[:1] or allowed[name]

        products = [{name: within(default, name) for name in allowed} for default in default_sets or [allowed]]
        distinct: list[Product] = []
        for product in sorted(products, key=size, reverse=True):
            if not any(all(set(product[name]) <= set(other[name]) for name in allowed) for other in distinct):
                distinct.append(product)
        return sorted(distinct, key=products.index)

    def variants(self, axes: Mapping[str, Switch], default_sets: Sequence[Product] = ()) -> list[tuple[Branch, Choice]]:
        """Each selected variant, once."""
        products = self.products(axes, default_sets)
        count = sum(map(size, products))
        if count > MAX_VARIANTS:
            raise VariantError(f"that is {count:,} variants, and the limit is {MAX_VARIANTS:,}; narrow it with --only")
        rows: Iterator[Any] = (row for product in products for row in itertools.product(*product.values()))
        return [(branch, dict(zip(axes, rest))) for branch, *rest in dict.fromkeys(rows)]

    def _read(self, space: "_Space") -> tuple[set[Pair], set[Pair], set[str]]:
        """The values that are kept, those that are dropped, and the axes that are enabled."""
        kept = {pair for word in _words(self.arch, "--arch") for pair in space.pairs("arch", word)}
        dropped: set[Pair] = set()
        for name, word in space.assignments(self.only, "--only"):
            if name is None:
                raise VariantError(f"--only takes AXIS=VALUE[,VALUE], not {word!r}. {space}")
            kept |= space.pairs(name, word)
        for name, word in space.assignments(self.disable, "--disable"):
            dropped |= space.pairs(name, word) if name else space.disabled(word)
        return kept, dropped, {space.axis(word) for word in _words(self.enable, "--enable")}


def size(product: Product) -> int:
    return math.prod(map(len, product.values()))


def _words(texts: Iterable[str], flag: str) -> Iterator[str]:
    for text in texts:
        words = [word for word in SEPARATORS.split(re.sub(r"\s*=\s*", "=", text)) if word]
        if not words:
            raise VariantError(f"{flag} needs a value, not {text!r}")
        yield from words


def _loosely(name: str) -> str:
    return re.sub("[-_]", "", name.lower())


def _branch_numbered(word: str) -> Branch | None:
    """The branch that a bare capability such as `86`, `9.0` or `90a` names."""
    number = re.fullmatch(r"([0-9]{1,2})\.?([0-9])a?", _loosely(word))
    return own_branch(int(number[1] + number[2])) if number else None


class _Space:
    """A kernel's axes and the architecture, looked up by what people type."""

    def __init__(self, axes: Mapping[str, Switch]) -> None:
        self.axes = axes
        self.values: dict[str, Sequence[Value]] = {"arch": list(Branch)}
        self.values |= {name: axis.values for name, axis in axes.items()}

    def __str__(self) -> str:
        return "The axes are " + "; ".join(f"{name} ({spell_all(values)})" for name, values in self.values.items())

    def narrowed(self, kept: set[Pair]) -> Product:
        """An axis with no value among these keeps all of its own, and the architecture those of the default build."""
        product: Product = {}
        for name, every in self.values.items():
            named = [value for value in every if (name, spell(value)) in kept]
            product[name] = named or list(DEFAULT_BRANCHES if name == "arch" else every)
        return product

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
        """The values of an axis that a word stands for."""
        if name != "arch":
            return {(name, spell(self.axes[name].parse(word)))}
        branches = SM8X if re.fullmatch(r"(sm)?8\.?x", _loosely(word)) else [parse_arch(word)]
        return {(name, spell(branch)) for branch in branches}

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
        if aliased := self._aliased(word):
            return aliased
        owners = [name for name, axis in self.axes.items() if axis.find(word) is not None]
        if not owners and self._abbreviated(word):
            return self._abbreviated(word)
        # A number such as 120 is an axis's value, if it can be, before it is a branch that a build makes only if asked.
        numbered = _branch_numbered(word)
        is_branch = numbered in DEFAULT_BRANCHES or (numbered is not None and not owners)
        if is_branch or re.fullmatch(r"sm[0-9].*|8\.?x", _loosely(word)):
            owners.append("arch")
        if len(owners) > 1:
            raise VariantError(f"{word!r} is a value of {spell_all(owners)}; write --disable {owners[0]}={word}")
        if not owners:
            raise VariantError(f"--disable {word} names no axis and no value. {self}")
        return self.pairs(owners[0], word)

    def _aliased(self, word: str) -> set[Pair]:
        """The values that the axes' `aliases` give this name."""
        return {
            (name, spell(value))
            for name, axis in self.axes.items()
            for alias, meant in axis.aliases.items()
            if _loosely(alias) == _loosely(word)
            for value in meant
        }

    def _abbreviated(self, word: str) -> set[Pair]:
        """The value that a word such as `hdim64` is short for, `head_dim=64`, if only one axis fits."""
        joined = re.fullmatch(r"([a-z]+)([0-9]+)", _loosely(word))
        if joined is None or joined[1] == "sm":
            return set()
        letters, number = ".*".join(joined[1]), joined[2]
        meant = [name for name, axis in self.axes.items() if re.match(letters, name) and axis.find(number)]
        return self.pairs(meant[0], number) if len(meant) == 1 else set()
