"""What softmax and the norms share: their axes, and how rows of each length are laid over threads.

a short row      | lanes |                            a warp takes several
up to 16,384     | warp | warp | warp |               one block's registers hold it
up to 294,912    |  block  |  block  |  block  |      a cluster's do, on cards that have clusters
any longer       |   cluster   | again | again |      it is read twice, the second time from L2 if that has room
"""

from itertools import pairwise, product
from typing import Any, NamedTuple

import turnout as tn

WARP = 32
VECTOR = 8  # the elements of 16 bits in one access
LEAST_WARPS = 4  # in a block. If fewer share a row, the block takes several rows.
MOST_IN_A_THREAD = 64
MOST_IN_A_BLOCK = 32768  # the longest row that one block's registers hold
MOST_IN_HALF_A_MULTIPROCESSOR = 16384  # Past this a block is alone there, and no other loads while it computes.
MOST_IN_A_CLUSTER = 294912
ANY_LENGTH = 2**31 - 1

PORTABLE_CLUSTER, LARGEST_CLUSTER = 8, 16
CLUSTER_WARPS = 8  # in each block of a cluster, as quack has
SPREAD_WARPS = 4  # the same for few rows, which each take the largest cluster
STREAMING_WARPS = 16  # on a multiprocessor, while it streams rows that no cluster holds
FEW_BLOCKS = 64  # So many leave half of an H100 idle.


class RowShape(NamedTuple):
    warps: int
    """How many share a row that one block takes, unless the caller says otherwise."""
    per_thread: int
    """How many elements each thread then holds."""


SHAPES = {  # by the longest row that a variant takes
    8: RowShape(warps=1, per_thread=8),
    16: RowShape(warps=1, per_thread=8),
    32: RowShape(warps=1, per_thread=8),
    64: RowShape(warps=1, per_thread=8),
    128: RowShape(warps=1, per_thread=16),
    256: RowShape(warps=1, per_thread=16),
    512: RowShape(warps=1, per_thread=16),
    768: RowShape(warps=1, per_thread=24),
    1024: RowShape(warps=1, per_thread=32),
    1536: RowShape(warps=2, per_thread=24),
    2048: RowShape(warps=2, per_thread=32),
    2560: RowShape(warps=2, per_thread=40),
    3072: RowShape(warps=4, per_thread=24),
    3584: RowShape(warps=2, per_thread=56),
    4096: RowShape(warps=4, per_thread=32),
    5120: RowShape(warps=4, per_thread=40),
    6144: RowShape(warps=8, per_thread=24),
    7168: RowShape(warps=4, per_thread=56),
    8192: RowShape(warps=8, per_thread=32),
    12288: RowShape(warps=16, per_thread=24),
    16384: RowShape(warps=16, per_thread=32),
    32768: RowShape(warps=32, per_thread=32),
    57344: RowShape(warps=16, per_thread=32),
    65536: RowShape(warps=16, per_thread=32),
    131072: RowShape(warps=16, per_thread=32),
    163840: RowShape(warps=32, per_thread=16),
    262144: RowShape(warps=32, per_thread=16),
    294912: RowShape(warps=32, per_thread=16),
    ANY_LENGTH: RowShape(warps=32, per_thread=16),
}
FOR_HIDDEN_SIZES = (768, 1536, 2560, 3072, 3584, 5120, 6144, 7168, 12288)
FOR_VOCABULARIES = (57344, 163840, 294912)  # those of GPT-2, Qwen and Gemma


def round_up(size: int, multiple: int) -> int:
    return tn.cdiv(size, multiple) * multiple


def width_for(n: int) -> int:
    return min(width for width in SHAPES if width >= n)


def takes_a_cluster(arch: tn.Arch, width: int) -> bool:
    return arch.has("clusters") and width > MOST_IN_HALF_A_MULTIPROCESSOR


def cluster_for(width: int, held_by_a_block: int) -> int:
    """The fewest blocks that hold a row, or else as many as there can be."""
    blocks = tn.cdiv(width, held_by_a_block)
    return blocks if blocks <= PORTABLE_CLUSTER else LARGEST_CLUSTER


def usual_warps(arch: tn.Arch, width: int) -> int:
    """For a call with rows enough to fill the card."""
    return CLUSTER_WARPS if takes_a_cluster(arch, width) else SHAPES[width].warps


def few_rows(arch: tn.Arch, width: int) -> int:
    """Up to so many rows are each spread over more blocks than usual, since multiprocessors would be idle."""
    blocks = cluster_for(width, WARP * CLUSTER_WARPS * MOST_IN_A_THREAD)
    return FEW_BLOCKS // blocks if takes_a_cluster(arch, width) and blocks < LARGEST_CLUSTER else 0


def _warps(arch: tn.Arch, x: tn.In, width: int) -> dict[int, tn.Tile | bool] | int:
    if few := few_rows(arch, width):
        return {SPREAD_WARPS: x.shape[0] <= few, CLUSTER_WARPS: True}
    return usual_warps(arch, width)


HALVES = (tn.f16, tn.bf16)
DTYPES = (*HALVES, tn.f32)
DTYPE = tn.Switch("dtype", *DTYPES)
ALIGNMENT = tn.Switch("align", 16, 2)
ALIGN = tn.Strides(align=ALIGNMENT)
WIDTH = tn.Switch("width", *SHAPES, pick=lambda x: x.shape[1], fallback=dict(pairwise(SHAPES)))
WARP_COUNTS = (1, 2, 4, 8, 16, 32)
WARPS = tn.Switch("warps", *WARP_COUNTS, pick=_warps, fallback=dict(pairwise(WARP_COUNTS)))


def picked(arch: tn.Arch, rows: int, n: int) -> dict[str, Any]:
    """The values of those two axes that a call of this shape takes."""
    width = width_for(n)
    return {"width": width, "warps": SPREAD_WARPS if rows <= few_rows(arch, width) else usual_warps(arch, width)}


def default_shapes(between: tuple[int, ...]) -> list[dict[str, Any]]:
    """The sets of a default build. Of the widths that lie between powers of two, it has those given, in 16 bits."""
    sets = []
    for arch, width in product(tn.Arch, SHAPES):
        is_between = width in FOR_HIDDEN_SIZES + FOR_VOCABULARIES
        is_streamed = width > MOST_IN_A_BLOCK and not takes_a_cluster(arch, width)  # Then no width fits better.
        if is_between and (is_streamed or width not in between):
            continue
        shape = {"arch": str(arch), "width": width, "warps": usual_warps(arch, width)}
        sets += [shape | {"dtype": dtype} for dtype in (HALVES if is_between else DTYPES)]
    return sets


def schedule(arch: tn.Arch, width: int, warps: int, align: int) -> tn.Schedule:
    """A tile is some whole rows where that fits in registers, and otherwise a piece of one row."""
    if takes_a_cluster(arch, width):
        return _in_a_cluster(width, warps, align)

    threads = WARP * warps
    held_by_warps = threads * SHAPES[width].per_thread
    if width > MOST_IN_A_BLOCK:
        tn.require(warps >= 16, "a row past 32,768 needs 16 warps or more")
        return tn.Schedule(tile=(1, held_by_warps), warps=(1, warps))

    tn.require(width <= MOST_IN_A_THREAD * threads, "a thread would hold over 64 elements of a row")
    # The usual warps divide the width. Any others get whole vectors, or else a power of two.
    columns = min(round_up(width, VECTOR * threads), 1 << (width - 1).bit_length())
    warp_groups = max(LEAST_WARPS // warps, 1)
    rows_per_group = max(held_by_warps // columns, 1)
    return tn.Schedule(tile=(warp_groups * rows_per_group, columns), warps=(warp_groups, warps))


def _in_a_cluster(width: int, warps: int, align: int) -> tn.Schedule:
    tn.require(warps >= SPREAD_WARPS, "a row past 16,384 needs 4 warps or more")
    threads = WARP * warps
    # A block of 32 warps has half the registers for each, and a row that may start anywhere needs more to be shifted.
    usual = MOST_IN_A_THREAD if warps < 32 and align == 16 else MOST_IN_A_THREAD // 2
    blocks = LARGEST_CLUSTER if warps == SPREAD_WARPS else cluster_for(width, threads * usual)
    per_thread = round_up(tn.cdiv(width, blocks * threads), VECTOR)
    if per_thread <= MOST_IN_A_THREAD + VECTOR:
        return tn.Schedule(tile=(1, blocks * threads * per_thread), warps=(1, warps), blocks=blocks)
    return streamed_by_a_cluster(warps)


def streamed_by_a_cluster(warps: int) -> tn.Schedule:
    """For a row that is read twice. L2 can serve the second reading only if few rows are under way at a time."""
    per_thread = 32 if warps < 32 else 16  # The most warps have half the registers each.
    piece_size = LARGEST_CLUSTER * WARP * warps * per_thread
    resident = max(STREAMING_WARPS // warps, 1)
    return tn.Schedule(
        tile=(1, piece_size), warps=(1, warps), blocks=LARGEST_CLUSTER, persistent=True, resident=resident
    )
