"""What softmax and the norms share: their axes, and how rows of each length are laid over threads."""

from typing import NamedTuple

import turnout as tn

WARP = 32
MOST_IN_A_BLOCK = 32768  # the longest row that one block's registers hold
MOST_IN_A_THREAD = 64
LEAST_WARPS = 4  # in a block. If fewer share a row, the block takes several rows.


class RowShape(NamedTuple):
    warps: int
    """How many share a row, unless the caller says otherwise."""
    per_thread: int
    """How many elements each thread holds."""


SHAPES = {  # by the longest row that a variant takes
    8: RowShape(warps=1, per_thread=8),
    16: RowShape(warps=1, per_thread=8),
    32: RowShape(warps=1, per_thread=8),
    64: RowShape(warps=1, per_thread=8),
    128: RowShape(warps=1, per_thread=16),
    256: RowShape(warps=1, per_thread=16),
    512: RowShape(warps=1, per_thread=16),
    1024: RowShape(warps=1, per_thread=32),
    2048: RowShape(warps=2, per_thread=32),
    4096: RowShape(warps=4, per_thread=32),
    8192: RowShape(warps=8, per_thread=32),
    16384: RowShape(warps=16, per_thread=32),
    32768: RowShape(warps=32, per_thread=32),
    65536: RowShape(warps=16, per_thread=32),
    131072: RowShape(warps=16, per_thread=32),
    262144: RowShape(warps=32, per_thread=32),
}

DTYPES = (tn.f16, tn.bf16, tn.f32)
DTYPE = tn.Switch("dtype", *DTYPES)
ALIGN = tn.Strides(align=tn.Switch("align", 16, 2))
WIDTH = tn.Switch("width", *SHAPES, pick=lambda x: x.shape[1])
WARPS = tn.Switch("warps", 1, 2, 4, 8, 16, 32, pick=lambda width: SHAPES[width].warps)
PICKED = [{"width": width, "warps": shape.warps} for width, shape in SHAPES.items()]
"""The pairs of those two axes that a call can pick by itself."""


def schedule(arch: tn.Arch, width: int, warps: int) -> tn.Schedule:
    """A tile is some whole rows where that fits in registers, and otherwise a piece of one row."""
    held_by_warps = WARP * warps * SHAPES[width].per_thread
    if width > MOST_IN_A_BLOCK:
        tn.require(warps >= 16, "a row past 32,768 needs 16 warps or more")
        # The blocks of a cluster can hold the row between them. Without clusters it is read twice, in pieces.
        blocks = width // held_by_warps if arch.has("clusters") else 1
        return tn.Schedule(tile=(1, held_by_warps * blocks), warps=(1, warps), blocks=blocks)

    tn.require(width <= MOST_IN_A_THREAD * WARP * warps, "a thread would hold over 64 elements of a row")
    warp_groups = max(LEAST_WARPS // warps, 1)
    rows_per_group = max(held_by_warps // width, 1)
    return tn.Schedule(tile=(warp_groups * rows_per_group, width), warps=(warp_groups, warps))
