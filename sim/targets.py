"""What each card allows a launch, and which instructions each PTX target has.

A card's limits come from its row in `turnout.dsl.arch`. The instructions are ptxas's matter and not Turnout's, so they
have a table of their own here, and a wrong feature in a row shows as an instruction that the simulator refuses.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from turnout.dsl.arch import CARDS, default_branch
from turnout.sim.faults import Fault


class Limits(NamedTuple):
    """The most that one launch may ask of a card."""

    shared_bytes: int
    cluster_blocks: int


# Cards that have no branch, and more shared memory than the branch that they run.
_SHARED_BYTES_WITHOUT_A_ROW = {87: 166_912, 100: 232_448}
_LARGEST_CLUSTER = 16  # The launcher opts in to more than the portable 8.


def limits_of(capability: int) -> Limits:
    cards = CARDS.get(f"sm{capability}") or default_branch(capability).cards
    return Limits(
        shared_bytes=_SHARED_BYTES_WITHOUT_A_ROW.get(capability, cards.shared_bytes),
        cluster_blocks=_LARGEST_CLUSTER if "clusters" in cards.features else 1,
    )


class Target(NamedTuple):
    """The `.target` of a PTX module, such as `sm_89` or `sm_120a`."""

    name: str

    @property
    def capability(self) -> int:
        return int(re.sub(r"\D", "", self.name))

    @property
    def is_portable(self) -> bool:
        """Whether later cards run it too. A letter at the end buys more instructions, for one kind of card."""
        return self.name[-1].isdigit()

    def runs_on(self, capability: int) -> bool:
        return self.capability <= capability if self.is_portable else self.capability == capability

    def includes(self, other: "Target") -> bool:
        """Whether it has every instruction that `other` has."""
        return other.capability <= self.capability if other.is_portable else other == self


class Requirement(NamedTuple):
    """Instructions that not every target has."""

    what: str
    pattern: str
    """Matches the start of an opcode, or a special register's name."""
    targets: tuple[str, ...]
    """Those that have them. A portable one stands for all later ones too."""
    operands: int | None = None
    """If it is given, only the form with so many operands is meant."""


# An instruction that is in no row is in every target from sm_80 on.
REQUIREMENTS = (
    Requirement("`wgmma`", r"wgmma\.", ("sm_90a",)),
    Requirement("`setmaxnreg`", r"setmaxnreg\.", ("sm_90a", "sm_120a")),
    Requirement("`mma` with a `.kind`", r"mma\..*\.kind::", ("sm_120a",)),
    Requirement("mixed precision", r"(add|sub|fma)\..*f32\.b?f16", ("sm_100",)),
    Requirement("a pair of f32", r".*\.f32x2", ("sm_100",)),
    Requirement("a third input", r"(min|max)\.", ("sm_100",), operands=4),
    Requirement("an 8-bit float", r".*\.(e4m3|e5m2)", ("sm_89",)),
    Requirement("a bulk copy", r"cp\.(reduce\.)?async\.bulk|prefetch\..*tensormap", ("sm_90",)),
    Requirement("the asynchronous proxy", r"fence\.proxy\.async", ("sm_90",)),
    Requirement("an mbarrier's count of bytes", r"mbarrier\..*(expect_tx|complete_tx)", ("sm_90",)),
    Requirement("`mbarrier.try_wait`", r"mbarrier\.try_wait", ("sm_90",)),
    Requirement("an arrival with a count", r"mbarrier\.arrive\.", ("sm_90",), operands=3),
    Requirement("`stmatrix`", r"stmatrix\.", ("sm_90",)),
    Requirement("a dependent launch", r"griddepcontrol\.", ("sm_90",)),
    Requirement("`elect`", r"elect\.", ("sm_90",)),
    Requirement("an atomic operation on bf16 or on a vector", r"(atom|red)\.(.*\.)?(bf16|v2|v4)", ("sm_90",)),
    Requirement("a cluster", r".*cluster|mapa\.", ("sm_90",)),
    Requirement("this operation on bf16", r"(add|sub|mul|setp?|ex2|tanh)\.(.*\.)?bf16", ("sm_90",)),
    Requirement("bf16 to or from any type but f32", r"cvt(?!.*\.f32).*\.bf16", ("sm_90",)),
    Requirement("a pair of 16-bit integers", r".*\.[su]16x2", ("sm_90",)),
    Requirement("an integer `.relu`", r"(min|max)\..*relu", ("sm_90",)),
)


@lru_cache(8192)
def require(target: Target, name: str, operands: int = 0) -> None:
    """Raises a `Fault` if the target lacks an opcode, or a special register."""
    for row in REQUIREMENTS:
        applies = re.match(row.pattern, name) and row.operands in (None, operands)
        if applies and not any(target.includes(Target(other)) for other in row.targets):
            wanted = [f"{other} or later" if Target(other).is_portable else other for other in row.targets]
            raise Fault(f"{row.what} needs {' or '.join(wanted)}, and the PTX is for {target.name}")
