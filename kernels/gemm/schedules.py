"""GEMM's tiles and pipelines, for each value of its axis `size`. `sizes.py` chooses among them."""

import turnout as tn

EVERYWHERE = ("large", "medium", "small", "split", "stream")  # the sizes that every branch has

# With wgmma, the tiles between "small" and "large" come in steps, so that some count of them fills whole waves.
STEPPED = {
    **{f"128x{columns}": (128, columns) for columns in (240, 224, 208, 192, 176, 160, 144, 112, 96, 80)},
    **{f"64x{columns}": (64, columns) for columns in (160, 128, 112, 96, 64)},
}
PIPELINE_BYTES = 192 * 1024  # of shared memory on sm90. The rest stages the result.
MOST_SLOTS = 8


def schedule(arch: tn.Arch, size: str) -> tn.Schedule:
    tn.require(arch.has("wgmma") or size in EVERYWHERE, "this size is only for sm90")
    if size in ("small", "small_split"):  # Memory bounds it, so it keeps as many bytes in flight as fit.
        return tn.Schedule(tile=(64, 32, 128), depth=8 if arch == tn.sm90 else 3, persistent=arch.has("tma"))
    is_large = size in ("large", "stream")
    if arch.has("wgmma"):
        return _for_wgmma(*STEPPED.get(size, (128, 256 if is_large else 128)))
    if arch.has("tma"):  # A third slot would leave no room to store by TMA.
        return tn.Schedule(tile=(128, 128, 64), warps=(4, 2), depth=2, persistent=True, group=16)
    if arch == tn.sm80 and is_large:
        return tn.Schedule(tile=(128, 256, 64), warps=(2, 4), depth=3, group=16)
    return tn.Schedule(tile=(128, 128, 64), warps=(2, 2), depth=3, group=16)


def _for_wgmma(rows: int, columns: int) -> tn.Schedule:
    """A warpgroup for every 64 rows, and as many slots as fit."""
    slot_bytes = (rows + columns) * 64 * 2
    depth = min(PIPELINE_BYTES // slot_bytes, MOST_SLOTS)
    return tn.Schedule(tile=(rows, columns, 64), warps=(rows // 16, 1), depth=depth, persistent=True, group=16)
