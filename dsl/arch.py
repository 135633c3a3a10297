"""The architecture axis, and the rule by which a card selects its branch."""

import re
from enum import Enum

from turnout.dsl.errors import VariantError


class Arch(Enum):
    """A branch that kernels are compiled for."""

    sm80 = 80
    sm86 = 86
    sm90 = 90

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


def select_arch(capability: int) -> Arch:
    """The branch that FlashAttention's `ARCH_SWITCH` selects."""
    if capability in (86, 89):
        return Arch.sm86
    return Arch.sm80 if capability < 90 else Arch.sm90


def runnable_arch(capability: int) -> Arch:
    """The branch that a card runs. Past 9.0 `ARCH_SWITCH` selects sm90, whose code no later card can load."""
    return Arch.sm86 if capability > 90 else select_arch(capability)


def parse_capability(text: str) -> int:
    """Reads `90`, `9.0`, `sm90`, `sm_90a` and the like."""
    found = re.fullmatch(r"(?:sm|compute)?[_-]?([1-9][0-9]?)\.?([0-9])[af]?(?:\+ptx)?", text.strip().lower())
    if not found:
        raise VariantError(f"{text!r} is not an architecture; write one like sm80, sm86 or sm90")
    return int(found[1] + found[2])


def parse_arch(text: str) -> Arch:
    capability = parse_capability(text)
    if capability not in [arch.value for arch in Arch]:
        hint = f"; such a card runs the {runnable_arch(capability)} branch" * (capability > 80)
        raise VariantError(f"axis arch has no value {text.strip()!r}: its values are sm80, sm86, sm90{hint}")
    return Arch(capability)
