"""How the chunk scan's backward pass runs on each card. None of this has been timed."""

from dataclasses import dataclass

import turnout as tn
from turnout.kernels.mamba.chunk_backward.arguments import ACROSS, CHUNK, DOWN
from turnout.kernels.mamba.steps import MAX_STATES


@dataclass(frozen=True, kw_only=True)
class Plan(tn.Schedule):
    """For the launch of `products.py`. Its tile is a chunk's tokens by some of a head's channels."""

    width: int
    """The columns of its tiles of B, C and the states."""
    frugal: bool
    """Whether each product comes where it takes the fewest registers, and not where it overlaps other work."""
    fits: bool
    """Whether the card has the shared memory for this state size."""
    for_states: tn.Schedule
    """For the launch of `states.py`. Its tile is a part of a head's state."""


def largest_state(arch: tn.Arch) -> int:
    """On sm86, a chunk's B and C for a larger one would leave no room for the states."""
    return 128 if arch == tn.sm86 else MAX_STATES


def schedule(arch: tn.Arch, dtype: tn.DType, state_dim: int) -> Plan:
    width = max(state_dim, 16 * ACROSS)  # A warp's product has at least 16 columns.
    # The two states' tiles take most of the shared memory.
    channels, depth = {
        tn.sm90: (64, 2) if state_dim <= 128 else (32, 2),
        tn.sm80: (64, 2) if state_dim <= 128 else (32, 1),
        tn.sm86: (64, 1) if state_dim <= 64 else (32, 1),
    }[arch]
    return Plan(
        tile=(CHUNK, channels),
        warps=(DOWN, ACROSS),  # The sums of dB and dC fit in registers only if two warps share each row.
        depth=depth,
        register_layouts={"passing": _by_rows(channels, width)},
        width=width,
        frugal=not arch.has("wgmma") or state_dim > 128 or (state_dim == 128 and dtype is tn.f16),
        fits=state_dim <= largest_state(arch),
        for_states=_for_states(dtype, state_dim),
    )


def _by_rows(rows: int, columns: int) -> tn.Layout:
    """For a tile that is read from shared memory only to be summed along its rows.

    Eight lanes read 16 bytes from each of eight rows, which lie in different banks. Four such groups share each row.
    """
    warps_down = rows // 8
    warps_across = DOWN * ACROSS // warps_down
    span = 32 * warps_across  # the columns that one access of all the warps covers
    threads, thread_strides = (8, 4, warps_down, warps_across), (1, 8 * rows, 8, 32 * rows)
    return tn.Layout((threads, (8, columns // span)), (thread_strides, (rows, span * rows)))


def _for_states(dtype: tn.DType, state_dim: int) -> tn.Schedule:
    # Narrow tiles give a small batch more blocks. But f16 scales each row of a state, and so needs all of the row.
    columns = state_dim if dtype is tn.f16 else min(state_dim, 64)
    return tn.Schedule(tile=(64, columns), depth=3 if columns <= 64 else 2 if columns == 128 else 1)
