"""The branches that kernels are compiled for, and what the cards of each one offer.

A *branch* is one compiled form of a kernel, named after the cards that it is for. There is a row for each in `CARDS`.
An *arch* is what a schedule sees of a branch: one of the three cases of FlashAttention's `ARCH_SWITCH`. Cards that came
later get a branch of their own but no new arch, so a schedule that knows only those three serves them too. To use what
such a card adds, a schedule asks for it by name, as in `arch.has("tma")`.
"""

import contextlib
import contextvars
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

from turnout.dsl.errors import KernelError, VariantError

FEATURES = {
    "fp8": "tiles of 8-bit floats, and their products on tensor cores",
    "tma": "the Tensor Memory Accelerator, and a producer warp to drive it",
    "stmatrix": "stores from a product's registers to shared memory, four 8 x 8 matrices at a time",
    "wide_atomics": "atomic additions of bf16, and of four f32 at a time",
    "wgmma": "asynchronous products by a warpgroup, which read their operands from shared memory",
    "clusters": "blocks that run together, multicast their loads, and reach each other's shared memory",
    "dependent_launch": "launches that may start before the one ahead of them in the stream has ended",
}


class Arch(Enum):
    """What a schedule or a pick sees of the card: `tn.sm80`, `tn.sm86` or `tn.sm90`."""

    sm80 = 80
    sm86 = 86
    sm90 = 90

    def has(self, feature: str) -> bool:
        """Whether the card that the kernel is being compiled for has a feature, such as "tma" or "fp8"."""
        if feature not in FEATURES:
            raise KernelError(f"arch.has knows no feature {feature!r}; the features are {', '.join(FEATURES)}")
        branch = _compiled_for.get()
        if branch is None or branch.arch is not self:
            branch = Branch(self.value)
        return branch.has(feature)

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


@dataclass(frozen=True, kw_only=True)
class Cards:
    """What the cards of one branch have in common."""

    arch: Arch
    """What they are to a schedule."""
    gpu_arch: str
    """The assembler's name for them. Code for a name that ends in "a" loads on no other card."""
    features: tuple[str, ...]
    shared_bytes: int
    """The most shared memory that one block may use."""
    resident_threads: int
    """The most threads that one multiprocessor holds."""
    tensor_operations: int
    """A multiprocessor's peak in one cycle, for 16-bit operands and f32 sums. Where cards differ, it is a GeForce's."""
    small_map_erratum: bool = False
    """Whether drivers encode the tensor maps of small tensors wrongly for them. `runtime/cuda.py` has the remedy."""


CARDS = {
    "sm80": Cards(  # A100, A30
        arch=Arch.sm80,
        gpu_arch="sm_80",
        features=(),
        shared_bytes=166_912,
        resident_threads=2048,
        tensor_operations=2048,
    ),
    "sm86": Cards(  # RTX 30, A10, A40
        arch=Arch.sm86,
        gpu_arch="sm_86",
        features=(),
        shared_bytes=101_376,
        resident_threads=1536,
        tensor_operations=512,
    ),
    "sm89": Cards(  # RTX 40, L4, L40S
        arch=Arch.sm86,
        gpu_arch="sm_89",
        features=("fp8",),
        shared_bytes=101_376,
        resident_threads=1536,
        tensor_operations=512,
    ),
    "sm90": Cards(  # H100, H200
        arch=Arch.sm90,
        gpu_arch="sm_90a",
        features=("fp8", "tma", "stmatrix", "wide_atomics", "wgmma", "clusters", "dependent_launch"),
        shared_bytes=232_448,
        resident_threads=2048,
        tensor_operations=4096,
    ),
    "sm120": Cards(  # RTX 50, RTX PRO 6000
        arch=Arch.sm86,
        gpu_arch="sm_120a",
        features=("fp8", "tma", "stmatrix", "wide_atomics", "dependent_launch"),
        shared_bytes=101_376,
        resident_threads=1536,
        tensor_operations=512,
        small_map_erratum=True,
    ),
}


class Branch(Enum):
    """A row of `CARDS`. Its value is its cards' compute capability."""

    sm80 = 80
    sm86 = 86
    sm89 = 89
    sm90 = 90
    sm120 = 120

    @property
    def cards(self) -> Cards:
        return CARDS[self.name]

    @property
    def arch(self) -> Arch:
        return self.cards.arch

    @property
    def default(self) -> "Branch":
        """The branch of the default build that this one is to a schedule, a pick or a tuning entry."""
        return Branch(self.arch.value)

    def has(self, feature: str) -> bool:
        return feature in self.cards.features

    def runs_on(self, capability: int) -> bool:
        """Whether a card can load this branch's code, as a cubin or as PTX."""
        if self.cards.gpu_arch.endswith("a"):
            return capability == self.value
        return capability >= self.value

    @contextlib.contextmanager
    def as_arch(self) -> Iterator[Arch]:
        """The `arch` to give a user's function, whose `has` answers for this branch until the block ends.

        Users compare with `is`, as for any enum, so it must be `tn.sm86` itself and not an object that equals it.
        """
        token = _compiled_for.set(self)
        try:
            yield self.arch
        finally:
            _compiled_for.reset(token)

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


_compiled_for: contextvars.ContextVar[Branch | None] = contextvars.ContextVar("compiled_for", default=None)

DEFAULT_BRANCHES = tuple(Branch(arch.value) for arch in Arch)
"""What a build makes unless it is asked for others."""


def select_arch(capability: int) -> Branch:
    """The branch that FlashAttention's `ARCH_SWITCH` selects."""
    if capability in (86, 89):
        return Branch.sm86
    return Branch.sm80 if capability < 90 else Branch.sm90


def default_branch(capability: int) -> Branch:
    """The default branch that a card runs. Past 9.0 `ARCH_SWITCH` selects sm90, whose code no later card can load."""
    return Branch.sm86 if capability > 90 else select_arch(capability)


def own_branch(capability: int) -> Branch | None:
    """The branch that is named after cards of this capability, if there is one."""
    return next((branch for branch in Branch if branch.value == capability), None)


def parse_capability(text: str) -> int:
    """Reads `90`, `9.0`, `sm90`, `sm_90a` and the like."""
    found = re.fullmatch(r"(?:sm|compute)?[_-]?([1-9][0-9]?)\.?([0-9])[af]?(?:\+ptx)?", text.strip().lower())
    if not found:
        raise VariantError(f"{text!r} is not an architecture; write one like sm80, sm86 or sm90")
    return int(found[1] + found[2])


def parse_arch(text: str) -> Branch:
    capability = parse_capability(text)
    if branch := own_branch(capability):
        return branch
    message = f"axis arch has no value {text.strip()!r}: its values are {', '.join(CARDS)}"
    if capability > 80:
        message += f"; such a card runs the {default_branch(capability)} branch"
    raise VariantError(message)
