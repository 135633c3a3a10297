"""Switch axes: the only things that select another compiled variant of a kernel."""

import keyword
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from turnout.dsl.dtypes import TENSOR_DTYPES, DType
from turnout.dsl.errors import KernelError, VariantError

AxisValue = bool | int | str | DType

_ALIASES = {
    **{dtype.name: (dtype.long_name, *dtype.aliases) for dtype in TENSOR_DTYPES},
    "true": ("1", "on", "yes"),
    "false": ("0", "off", "no"),
}
SEPARATORS = re.compile(r"[,;\s]+")
"""What stands between values on the command line."""


def one_of(choices: Iterable[str]) -> str:
    """Choices as a sentence lists them: "a, b or c"."""
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last


def spell(value: object) -> str:
    """An axis value as manifests, file names and messages write it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def spell_all(values: Iterable[object]) -> str:
    return ", ".join(map(spell, values))


def _as_text(typed: Any) -> str:
    """What a caller gave for an axis, be it a string, a number, or NumPy's or torch's dtype, as a word."""
    if isinstance(typed, type) and issubclass(typed, np.generic):
        typed = typed.__name__
    elif getattr(typed, "ndim", None) == 0 and not isinstance(typed, np.dtype):
        typed = typed.item()
    return spell(typed).strip().lower().removeprefix("torch.").removeprefix("tn.")


def _is_alias(entry: tuple[object, object]) -> bool:
    word, meant = entry
    return isinstance(word, str) and word.isidentifier() and isinstance(meant, tuple) and bool(meant)


class Switch:
    """An axis with a few static values. Each value is compiled on its own, and a call selects one.

        DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)
        HEAD_DIM = tn.Switch("head_dim", 64, 128, pick=lambda q: q.shape[-1])

    It is what `BOOL_SWITCH` and `HEADDIM_SWITCH` are to FlashAttention, and a `tl.constexpr` to Triton. A call's value
    comes from the caller's keyword, else from `pick`, else from the argument whose type names the axis.

    `pick` is a function that takes any of the kernel's arguments, `arch` and other axes, by name. It returns one of:

    - a condition, for an axis whose values are False and True;
    - a number: the least value that holds it is taken, or with `exact` the one that equals it;
    - `{value: condition}`: the first value whose condition is true is taken.

    With `opt_in`, a build has only the axis's off value (False, "none" or "off") unless the axis is enabled.
    `fallback` maps a value to another that computes the same, for a bundle that lacks the first.
    `aliases` maps a word to a tuple of values, so that `--disable WORD` leaves all of those out of a build.
    """

    def __init__(
        self,
        name: str,
        *values: AxisValue,
        pick: Callable[..., Any] | None = None,
        exact: bool = False,
        opt_in: bool = False,
        fallback: Mapping[Any, Any] | None = None,
        aliases: Mapping[str, tuple[AxisValue, ...]] | None = None,
    ) -> None:
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name) or name == "arch":
            raise KernelError(f"an axis needs a name that is a Python identifier other than 'arch', not {name!r}")
        if not values or not all(isinstance(value, AxisValue) for value in values):
            raise KernelError(f"axis {name} needs values that are flags, integers, strings or dtypes, not {values!r}")
        for text in map(spell, values):
            if not text or "=" in text or SEPARATORS.search(text):
                raise KernelError(f"axis {name} has the value {text!r}, but each must be one word with no , ; or =")
        if pick is not None and not callable(pick):
            raise KernelError(f"the pick of axis {name} must be a function of the kernel's arguments, not {pick!r}")
        if len({spell(value).lower() for value in values}) < len(values):
            raise KernelError(f"axis {name} lists a value twice: {spell_all(values)}")
        self.name, self.values, self.pick, self.exact, self.opt_in = name, values, pick, exact, opt_in
        if opt_in and self.off is None:
            raise KernelError(f"axis {name} is opt-in, so it needs an off value: False, 'none' or 'off'")
        if not isinstance(fallback, Mapping | None):
            raise KernelError(f"the fallback of axis {name} must be a dict from value to value, not {fallback!r}")
        self.fallback = {self.parse(lacking): self.parse(other) for lacking, other in (fallback or {}).items()}
        if not isinstance(aliases, Mapping | None) or not all(map(_is_alias, (aliases or {}).items())):
            raise KernelError(
                f"the aliases of axis {name} must be a dict from word to tuple of values, not {aliases!r}"
            )
        self.aliases = {word: tuple(map(self.parse, meant)) for word, meant in (aliases or {}).items()}

    def __repr__(self) -> str:
        return f"Switch({self.name}: {spell_all(self.values)})"

    @property
    def off(self) -> AxisValue | None:
        """The value that a build pins the axis to when it is disabled."""
        return next((value for value in self.values if value is False or value in ("none", "off")), None)

    def map(self, function: Callable[[Any], Any]) -> "Mapped":
        """A tensor's dtype, or a field of its `Strides`, as a function of this axis's value.

        `DTYPE.map(lambda dtype: tn.f32 if dtype is tn.f16 else dtype)` stands wherever a dtype can.
        """
        if not callable(function):
            raise KernelError(f"the map of axis {self.name} takes a function of its value, not {function!r}")
        return Mapped(self, tuple(map(function, self.values)))

    def stand_ins(self, value: AxisValue) -> list[AxisValue]:
        """The value, then those that it falls back to, nearest first."""
        chain = [value]
        while chain[-1] in self.fallback and self.fallback[chain[-1]] not in chain:
            chain.append(self.fallback[chain[-1]])
        return chain

    def find(self, typed: object) -> AxisValue | None:
        """The value that a person means by `typed`, if any."""
        text = _as_text(typed)
        by_spelling = {spell(value).lower(): value for value in self.values}
        if self.off is not None:
            by_spelling.setdefault("false", self.off)
        meant = [text, *(name for name, aliases in _ALIASES.items() if text in aliases)]
        return next((by_spelling[name] for name in meant if name in by_spelling), None)

    def parse(self, typed: object) -> AxisValue:
        value = self.find(typed)
        if value is None:
            raise VariantError(f"axis {self.name} has no value {typed!r}: its values are {spell_all(self.values)}")
        return value

    def select(self, answer: Any) -> AxisValue:
        """The value that one answer of `pick` selects."""
        if isinstance(answer, Mapping):
            for value, holds in answer.items():
                if holds:
                    return self.parse(value)
            raise VariantError(f"axis {self.name} has no value for these arguments: none of {spell_all(answer)} holds")
        if all(isinstance(value, bool) for value in self.values):
            return self.parse(bool(answer))
        if self.exact or isinstance(answer, bool) or not isinstance(answer, numbers.Real):
            return self.parse(answer)
        holding = [value for value in self.values if type(value) is int and answer <= value]
        if not holding:
            raise VariantError(f"axis {self.name} has no value that holds {answer!s}: it has {spell_all(self.values)}")
        return min(holding)


class Flag(Switch):
    """An axis that is off or on: a `Switch` whose values are False and True."""

    def __init__(
        self,
        name: str,
        *,
        pick: Callable[..., Any] | None = None,
        opt_in: bool = False,
        fallback: Mapping[bool, bool] | None = None,
    ) -> None:
        super().__init__(name, False, True, pick=pick, opt_in=opt_in, fallback=fallback)


@dataclass(frozen=True)
class Mapped:
    """A part of a tensor's type that follows an axis, with one result for each of its values."""

    switch: Switch
    results: tuple[Any, ...]

    @property
    def name(self) -> str:
        return f"{self.switch.name} -> {'|'.join(map(spell, self.results))}"
