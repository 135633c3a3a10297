"""How the chunk scan runs on each card. None of this has been timed."""

from dataclasses import dataclass
from types import EllipsisType

import turnout as tn

# The tensor cores read the state while the scores are weighed.
OVERLAPPED = ("narrow", "scores", "read", "mix", "add")
# The scores are gone before y starts, which takes fewer registers.
IN_TURN = ("scores", "mix", "narrow", "read", "add")


@dataclass(frozen=True, kw_only=True)
class Plan(tn.Schedule):
    """Its tile is a chunk's tokens by some of a head's channels."""

    stretch: int = 4
    """The chunks whose steps and decays are worked out at a time."""
    shares_state: bool = False
    """Whether the tensor cores read the state from shared memory, which saves the registers of its 16-bit copy."""
    summary_depth: int = 3
    """The depth of the launch that summarises spans. Its trips are short, and it has no C to make room for."""

    def for_summaries(self) -> tn.Schedule:
        depth = self.summary_depth
        return tn.Schedule(warps=self.warps, resident=self.resident, depth={"x": depth, ...: depth})


def schedule(arch: tn.Arch, dtype: tn.DType, state_dim: int) -> Plan:
    has_large_state = state_dim > 128
    size = 32 if has_large_state and arch == tn.sm86 else 64  # sm86 has the least shared memory.
    depth = 1 if has_large_state and arch != tn.sm90 else 2  # Only sm90 has room for two chunks of a large B and C.
    overlaps = arch.has("wgmma") and not has_large_state
    depths: dict[str | EllipsisType, int] = {"x": depth, ...: depth}
    # Where TMA serves mma.sync, a slot for z would leave no room for a producer. Few models pass a z.
    if arch.has("wgmma") or not arch.has("tma"):
        depths["z"] = 1
    return Plan(
        tile=(size, size),
        # Beside the operands of mma.sync, a thread has no room for a large state unless two warps share each row.
        warps=(size // 16, 2 if has_large_state and not arch.has("wgmma") else 1),
        resident=2 if overlaps else 1,  # Two blocks on a multiprocessor hide each other's waits.
        order=OVERLAPPED if overlaps else IN_TURN,
        depth=depths,
        stretch=_stretch(arch, dtype),
        shares_state=has_large_state,
        summary_depth=4 if arch == tn.sm90 else 3,
    )


def _stretch(arch: tn.Arch, dtype: tn.DType) -> int:
    """With a producer, loads run ahead past a stretch's end. With none, it is as long as shared memory allows."""
    if arch.has("tma"):
        return 4
    if arch == tn.sm80:
        return 16
    return 4 if dtype is tn.f16 else 8  # The scalings of f16 take room too.
