"""The convolution's tiles, and which threads hold them."""

from dataclasses import replace

import turnout as tn

WARP, WARPS = 32, 4
THREADS = WARP * WARPS
RUN_LENGTH = 8  # tokens: 16 bytes of them, where time is contiguous
CHANNELS_IN_A_THREAD = 4  # where channels are contiguous. More would leave registers for too few warps.


def padded_width(width: int) -> int:
    """The least power of two from `width` on. Threads divide such a row of weights evenly."""
    return 1 << (width - 1).bit_length()


def _along_rows(rows: int, columns: int) -> tn.Layout:
    """For a tile of short rows that is moved an element at a time: neighbouring threads hold neighbouring elements.

    A layout maps (thread, value) to a column-major index. If the tile is small, the threads left over hold copies.
    """
    down = min(THREADS // columns, rows)
    copies = THREADS // (columns * down)
    return tn.Layout(((columns, down, copies), rows // down), ((rows, 1, 0), down))


def schedule(major: str, width: int) -> tn.Schedule:
    """A tile is (runs, the tokens in a run, channels). A warp's lanes lie along the contiguous dimension."""
    if major == "time":
        a_channel_for_each_warp = tn.Layout((THREADS, RUN_LENGTH), (RUN_LENGTH, 1))
        layouts = {"weight": _along_rows(WARPS, padded_width(width)), "signal": a_channel_for_each_warp}
        return tn.Schedule(tile=(WARP, RUN_LENGTH, WARPS), warps=(1, WARPS), register_layouts=layouts)
    strip = WARP * CHANNELS_IN_A_THREAD
    a_run_for_each_warp = tn.Layout(((WARP, WARPS), CHANNELS_IN_A_THREAD), ((WARPS * CHANNELS_IN_A_THREAD, 1), WARPS))
    layouts = {"weight": _along_rows(strip, padded_width(width)), "signal": a_run_for_each_warp}
    return tn.Schedule(tile=(WARPS, RUN_LENGTH, strip), warps=(WARPS, 1), register_layouts=layouts)


def backward_schedule(major: str, width: int, packed: bool, dtype: tn.DType) -> tn.Schedule:
    """Left to itself it would take the registers of all but two blocks, and too few loads would be under way."""
    fits_three = width <= 4 and dtype.bytes == 2 and not packed
    return replace(schedule(major, width), resident=3 if fits_three else 1)


def update_schedule(width: int, state_major: str) -> tn.Schedule:
    """A tile is a channel for each thread, by the last tokens of their states."""
    columns = max(padded_width(width), 4)
    across_channels = tn.Layout((THREADS, columns), (1, THREADS))
    of_state = _along_rows(THREADS, columns) if state_major == "time" else across_channels
    layouts = {"weight": _along_rows(THREADS, padded_width(width)), "state": of_state, "newest": of_state}
    layouts |= {"last_tokens": across_channels, "new_token": tn.Layout((THREADS, 1), (1, 0))}
    return tn.Schedule(tile=(THREADS, columns), register_layouts=layouts)
