"""GEMM's tiles, by the size of the problem. A smaller one is taken where a larger would leave a card idle."""

import turnout as tn

BUSY = 96  # work items that keep most of a card's multiprocessors working
FEW_ROWS = 16  # Past these, narrow tiles would read `a` from L2 more often than it can bear.


def _size(c: tn.In, parts: tn.In) -> dict[str, tn.Tile | bool]:
    """The first size whose condition holds is taken."""
    m, n = c.shape
    down = tn.minimum(tn.cdiv(m, 128), BUSY)  # Each count is capped, so that their product cannot overflow.
    wide_tiles = down * tn.minimum(tn.cdiv(n, 256), BUSY)
    square_tiles = down * tn.minimum(tn.cdiv(n, 128), BUSY)
    return {
        "split": tn.given(parts),
        "small": (m <= FEW_ROWS) | (square_tiles < BUSY // 3),
        "medium": (m <= 128) | (wide_tiles < BUSY),
        "large": True,
    }


SIZE = tn.Switch(
    "size",
    "large",
    "medium",
    "small",
    "split",
    pick=_size,
    fallback={"split": "medium", "small": "medium", "medium": "large"},
)
DEFAULT_VARIANTS: list[dict[str, object]] = [{"size": "large"}, {"size": SIZE.values, "a_major": "k"}]


def schedule(arch: tn.Arch, size: str) -> tn.Schedule:
    if size == "small":  # Memory bounds it, so it keeps as many bytes in flight as fit.
        return tn.Schedule(tile=(64, 32, 128), depth=8 if arch == tn.sm90 else 3, persistent=arch.has("tma"))
    if arch.has("wgmma"):
        columns, depth = (256, 4) if size == "large" else (128, 6)
        return tn.Schedule(tile=(128, columns, 64), warps=(8, 1), depth=depth, persistent=True, group=16)
    if arch.has("tma"):  # A third slot would leave no room to store by TMA.
        return tn.Schedule(tile=(128, 128, 64), warps=(4, 2), depth=2, persistent=True, group=16)
    if arch == tn.sm80 and size == "large":
        return tn.Schedule(tile=(128, 256, 64), warps=(2, 4), depth=3, group=16)
    return tn.Schedule(tile=(128, 128, 64), warps=(2, 2), depth=3, group=16)
