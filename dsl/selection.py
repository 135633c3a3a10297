"""Which variants a build makes: every value of every axis, narrowed by the command line's options."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from turnout.dsl.arch import Arch, parse_arch
from turnout.dsl.declarations import Choice
from turnout.dsl.errors import VariantError
from turnout.dsl.switches import AxisValue, Switch, spell, spell_all

MAX_VARIANTS = 100_000
AMPERE = (Arch.sm80, Arch.sm86)

Value = AxisValue | Arch


def _split(texts: Iterable[str]) -> list[str]:
    return [item for text in texts for item in re.split(r"[,\s]+", text) if item]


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
        kept: dict[str, list[Value]] = {}
        for text in [*(f"arch={text}" for text in self.arch), *self.only]:
            name, values = space.assignment(text, "--only")
            kept.setdefault(name, []).extend(values)
        enabled = {space.axis(text) for text in _split(self.enable)}
        for name, switch in axes.items():
            if switch.opt_in and switch.off is not None and name not in enabled:
                kept.setdefault(name, [switch.off])
        dropped: set[tuple[str, str]] = set()
        for text in self.disable:
            losses = [space.assignment(text, "--disable")] if "=" in text else map(space.disabled, _split([text]))
            dropped.update((name, spell(value)) for name, lost in losses for value in lost)
        result = {}
        for name, every in space.values.items():
            result[name] = [v for v in every if v in kept.get(name, every) and (name, spell(v)) not in dropped]
            if not result[name]:
                raise VariantError(f"{' '.join(self.options())} leaves axis {name} with none of {spell_all(every)}")
        return result

    def variants(self, axes: Mapping[str, Switch]) -> list[tuple[Arch, Choice]]:
        values = self.values(axes)
        if (count := math.prod(map(len, values.values()))) > MAX_VARIANTS:
            raise VariantError(f"that is {count:,} variants, and the limit is {MAX_VARIANTS:,}; narrow it with --only")
        return [(arch, dict(zip(axes, rest))) for arch, *rest in itertools.product(*values.values())]  # type: ignore[misc, arg-type]


class _Space:
    def __init__(self, axes: Mapping[str, Switch]) -> None:
        self.axes = axes
        self.values: dict[str, Sequence[Value]] = {"arch": list(Arch)} | {n: axis.values for n, axis in axes.items()}

    def find(self, text: str) -> str | None:
        return next((name for name in self.values if name.lower() == text.strip().lower().replace("-", "_")), None)

    def axis(self, text: str) -> str:
        name = self.find(text)
        if name is None:
            raise VariantError(f"there is no axis {text.strip()!r}: the axes are {spell_all(self.values)}")
        return name

    def parse(self, name: str, text: str) -> Sequence[Value]:
        if name != "arch":
            return [self.axes[name].parse(text)]
        return AMPERE if text.lower().replace("_", "") == "sm8x" else [parse_arch(text)]

    def assignment(self, text: str, flag: str) -> tuple[str, list[Value]]:
        left, _, right = text.partition("=")
        if not _split([right]):
            raise VariantError(f"{flag} takes AXIS=VALUE[,VALUE], not {text!r}; the axes are {spell_all(self.values)}")
        name = self.axis(left)
        return name, [value for item in _split([right]) for value in self.parse(name, item)]

    def disabled(self, text: str) -> tuple[str, Sequence[Value]]:
        """An axis loses all but its off value. A value is lost alone."""
        if name := self.find(text):
            off = self.axes[name].off if name in self.axes else None
            if off is None:
                example = f"--only {name}={spell(self.values[name][0])}"
                raise VariantError(
                    f"axis {name} has no off value, so it cannot be disabled; keep a subset, as in {example}"
                )
            return name, [value for value in self.values[name] if value != off]
        if text.lower().startswith("sm") and text.lstrip("smSM_")[:1].isdigit():
            return "arch", self.parse("arch", text)
        owners = [name for name, axis in self.axes.items() if axis.find(text) is not None]
        if len(owners) > 1:
            raise VariantError(f"{text!r} is a value of {spell_all(owners)}; write --disable {owners[0]}={text}")
        if not owners:
            listed = "; ".join(f"{name} ({spell_all(values)})" for name, values in self.values.items())
            raise VariantError(f"--disable {text} names no axis and no value. The axes are: {listed}")
        return owners[0], self.parse(owners[0], text)
