"""How the chunk scan's backward pass runs on each card. None of this has been timed."""

from dataclasses import dataclass

import turnout as tn
from turnout.kernels.mamba.chunk_backward.arguments import CHUNK


@dataclass(frozen=True, kw_only=True)
class Plan(tn.Schedule):
    """For the launch of `products.py`. Its tile is a chunk's tokens by some of a head's channels."""

    for_states: tn.Schedule
    """For the launch of `states.py`. Its tile is a part of a head's state."""


def schedule(arch: tn.Arch, dtype: tn.DType, state_dim: int) -> Plan:
    # Narrow tiles give a small batch more blocks. But f16 scales each row of a state, and so needs all of the row.
    columns = state_dim if dtype is tn.f16 else min(state_dim, 64)
    depth = 3 if columns <= 128 else 1
    for_states = tn.Schedule(tile=(64, columns), depth=depth)

    # The two states' tiles take most of the shared memory.
    channels, depth = {
        tn.sm90: (64, 2) if state_dim <= 128 else (32, 2),
        tn.sm80: (64, 2) if state_dim <= 128 else (32, 1),
        tn.sm86: (64, 1) if state_dim <= 64 else (32, 1),
    }[arch]
    # The sums of dB and dC fit in registers only if two warps share each row.
    warps = (4, 2) if state_dim > 64 else (4, 1)
    return Plan(tile=(CHUNK, channels), warps=warps, depth=depth, for_states=for_states)
