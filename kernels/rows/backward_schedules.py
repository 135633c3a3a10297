"""How the backward kernels lay rows over threads. They hold two tensors' rows, so a thread has fewer of each."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import turnout as tn
from turnout.kernels.rows import axes
from turnout.kernels.rows.axes import DTYPES, FOR_HIDDEN_SIZES, FOR_VOCABULARIES, LEAST_WARPS, VECTOR, WARP, round_up

PER_THREAD = 16  # elements of each tile
LONGEST_PIECE = 8192  # what one block takes at a time
LONGEST_HELD_NORM = 32768  # A cluster holds a norm's rows up to this, and the weight's gradient with them.
NORM_WARPS = 16  # on a multiprocessor, which leaves each thread 128 registers
BYTES_AHEAD = 64 * 1024  # what a multiprocessor has asked for and not yet used, to keep DRAM busy
MOST_SLOTS = 4
ROOM_FOR_SLOTS = {tn.sm80: 144 * 1024, tn.sm86: 80 * 1024, tn.sm90: 208 * 1024}  # on a multiprocessor

WIDTHS = [width for width in axes.SHAPES if width >= 64]
WIDTH = tn.Switch("width", *WIDTHS, pick=lambda dx: dx.shape[1], fallback=dict(pairwise(WIDTHS)))

_ON_EVERY_CARD = (64, 256, 1024, 2048, 4096, LONGEST_PIECE, 262144, axes.ANY_LENGTH)
DEFAULT_SOFTMAXES: list[dict[str, Any]] = [
    {"width": _ON_EVERY_CARD},
    {"arch": "sm90", "dtype": axes.HALVES, "width": (16384, 32768, 131072, *FOR_VOCABULARIES)},
]


def _default_norms(dtype: tn.DType) -> dict[str, Any]:
    dtypes = {"dtype": dtype, "weight_dtype": dtype, "residual_dtype": ("none", dtype)}
    return dtypes | {"align": 16, "centred": (False, True)}


DEFAULT_NORMS = [
    *(_default_norms(dtype) | {"width": _ON_EVERY_CARD} for dtype in DTYPES),
    *(_default_norms(dtype) | {"arch": "sm90", "width": (128, *FOR_HIDDEN_SIZES, 16384)} for dtype in axes.HALVES),
]


def in_a_block(width: int) -> tn.Schedule:
    """A tile is one piece of a long row, or as many short rows as give each of four warps its share."""
    piece_size = min(width, LONGEST_PIECE)
    per_warp = WARP * PER_THREAD
    if piece_size % per_warp and piece_size > per_warp:  # A warp takes half its share from each of two rows.
        return tn.Schedule(tile=(2, piece_size), warps=(1, 2 * piece_size // per_warp))
    warps_along_row = max(piece_size // per_warp, 1)
    warp_groups = max(LEAST_WARPS // warps_along_row, 1)
    rows = warp_groups * max(per_warp // piece_size, 1)
    return tn.Schedule(tile=(rows, piece_size), warps=(warp_groups, warps_along_row))


def softmax_schedule(arch: tn.Arch, width: int) -> tn.Schedule:
    if width <= LONGEST_PIECE or not arch.has("clusters"):
        return in_a_block(width)
    most_per_thread = 2 * PER_THREAD + VECTOR
    for warps in (axes.CLUSTER_WARPS, 2 * axes.CLUSTER_WARPS):
        threads = WARP * warps
        blocks = axes.cluster_for(width, threads * 2 * PER_THREAD)
        per_thread = round_up(tn.cdiv(width, blocks * threads), VECTOR)
        if per_thread <= most_per_thread:
            return tn.Schedule(tile=(1, blocks * threads * per_thread), warps=(1, warps), blocks=blocks)
    return axes.streamed_by_a_cluster(axes.CLUSTER_WARPS)


def norm_schedule(
    arch: tn.Arch, width: int, align: int, dtype: tn.DType, residual_dtype: tn.DType | str
) -> tn.Schedule:
    """A block that holds its rows walks many of them, and loads the next ones while it works."""
    # Rows that may start anywhere are shifted in registers, so half as many threads each have twice as many of those.
    warps = NORM_WARPS if align == 16 else NORM_WARPS // 2
    longest_piece = warps * WARP * PER_THREAD
    if width > longest_piece:
        if width > LONGEST_HELD_NORM or not arch.has("clusters"):
            return in_a_block(longest_piece)
        blocks = tn.cdiv(width, longest_piece)
        return replace(in_a_block(width // blocks), tile=(1, width), blocks=blocks, depth=2 if align == 16 else 1)

    plan = in_a_block(width)
    plan = replace(plan, resident=warps * WARP // plan.threads)
    element_bytes = 2 * dtype.bytes + (0 if isinstance(residual_dtype, str) else 2 * residual_dtype.bytes)
    return loading_ahead(arch, plan, element_bytes) if align == 16 else plan


def loading_ahead(arch: tn.Arch, plan: tn.Schedule, element_bytes: int) -> tn.Schedule:
    """With slots enough to keep DRAM busy, if they fit. `element_bytes` counts all the tensors that a trip loads."""
    slot_bytes = plan.resident * plan.tile[0] * plan.tile[1] * element_bytes
    wanted_slots = min(1 + tn.cdiv(BYTES_AHEAD, slot_bytes), MOST_SLOTS)
    depth = max(min(wanted_slots, ROOM_FOR_SLOTS[arch] // slot_bytes), 1)
    return replace(plan, depth=depth)
