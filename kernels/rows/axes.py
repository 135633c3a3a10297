"""What softmax and the norms share: their axes, and how rows of each length are laid over threads."""

from typing import Any

import turnout as tn

# The longest row that a variant takes -> the warps that share a row, and the elements that each thread holds.
SHAPES = {8: (1, 8), 16: (1, 8), 32: (1, 8), 64: (1, 8), 128: (1, 16), 256: (1, 16), 512: (1, 16), 1024: (1, 32)}
SHAPES |= {2048: (2, 32), 4096: (4, 32), 8192: (8, 32), 16384: (16, 32), 32768: (32, 32)}
SHAPES |= {65536: (16, 32), 131072: (16, 32), 262144: (32, 32)}
MOST_IN_A_BLOCK = 32768

DTYPES = (tn.f16, tn.bf16, tn.f32)
DTYPE = tn.Switch("dtype", *DTYPES)
ALIGN = tn.Strides(align=tn.Switch("align", 16, 2))
WIDTH = tn.Switch("width", *SHAPES, pick=lambda x: x.shape[1])
WARPS = tn.Switch("warps", 1, 2, 4, 8, 16, 32, pick=lambda width: SHAPES[width][0])
PICKED: list[dict[str, Any]] = [{"width": width, "warps": warps} for width, (warps, _) in SHAPES.items()]


def schedule(arch: tn.Arch, width: int, warps: int) -> tn.Schedule:
    """A row that passes a block's registers takes a cluster on sm90. Elsewhere it is read twice, in pieces."""
    each = SHAPES[width][1]
    tn.require(width <= MOST_IN_A_BLOCK or warps >= 16, "a row past 32,768 needs 16 warps or more")
    tn.require(width > MOST_IN_A_BLOCK or width <= 64 * 32 * warps, "a thread would hold over 64 elements of a row")
    if width > MOST_IN_A_BLOCK:
        blocks = width // (32 * warps * each) if arch == tn.sm90 else 1
        return tn.Schedule(tile=(1, 32 * warps * each * blocks), warps=(1, warps), blocks=blocks)
    down = max(4 // warps, 1)
    return tn.Schedule(tile=(max(32 * warps * each // width, 1) * down, width), warps=(down, warps))
