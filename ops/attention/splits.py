"""Into how many parts the keys may be split. Only shapes are read, so that the choice never waits for the card.

Where tables hold the lengths, shapes give only the room. The kernel then takes as many of these parts as pay.
"""

from functools import lru_cache
from typing import NamedTuple

from turnout.kernels.attention.split import LEAST_KEYS
from turnout.kernels.attention.split_table import ITEM_COST, ROW_COST
from turnout.ops.attention.options import MAX_SPLITS, Options
from turnout.ops.attention.tensors import Tensors
from turnout.ops.library.tensors import capacity

ROWS = KEYS = 128  # of a typical tile
WIDEST_TYPICAL = 256  # Wider heads have half as many of each.
LAUNCH_COST = 1  # Of the launch that merges the parts, or that weighs the sequences, in the time of a block of keys.
WAVES = 4  # With this many, one that is part full matters little.
MOST_BYTES = 128 << 20  # of working memory. Only the parts in use are ever touched.


class SplitChoice(NamedTuple):
    most: int  # parts for a sequence
    at_once: int = 0  # the work items that the card runs at a time, if the kernel is to choose
    needs_table: bool = False  # whether it weighs the sequences against each other for that, in a launch of its own


def choose_splits(tensors: Tensors, options: Options) -> SplitChoice:
    """From the work items that the call would have unsplit, and the most keys that each could walk."""
    if not tensors.q.numel():
        return SplitChoice(1)
    if options.splits:
        return SplitChoice(options.splits)
    *_, heads, head_size = tensors.q.shape
    value_size = tensors.v.shape[-1]
    all_rows = tensors.q.numel() // head_size
    queries = _cdiv(all_rows // heads, tensors.batch)  # the mean
    rows, keys = (ROWS, KEYS) if max(head_size, value_size) <= WIDEST_TYPICAL else (ROWS // 2, KEYS // 2)
    pack = 1 if options.pack_gqa is False else heads // tensors.k.shape[-2]
    tiles = _cdiv(queries * pack, rows)
    items = tensors.batch * tiles * heads // pack
    blocks = _cdiv(_most_keys(tensors, options, queries), keys)
    multiprocessors, resident = capacity(tensors.q.device)
    at_once = max(multiprocessors - options.margin, 1) * resident

    may_differ = tensors.batch > 1 and (tensors.has_lengths or tensors.cache_leftpad is not None)
    if may_differ:
        most = most_splits(items, heads // pack, blocks, at_once, keys)
        most = min(most, max(MOST_BYTES // (4 * all_rows * value_size), 1))
        return SplitChoice(most, at_once, needs_table=True)
    # For a single tile, parts are so cheap that the best number for a full cache suits a short one too.
    most = best_splits(items, blocks, at_once, rows=min(queries * pack, rows), keys=keys)
    return SplitChoice(most, at_once, needs_table=tensors.has_lengths and tiles > 1)


def _most_keys(tensors: Tensors, options: Options, queries: int) -> int:
    """That a tile can see."""
    keys = tensors.capacity
    if tensors.cu_seqlens_k is not None and queries >= ROWS:  # In a packed prefill, many keys come with many queries.
        keys = _cdiv(keys, tensors.batch)
    if options.left >= 0:
        keys = min(keys, options.left + queries)
    if options.chunk:
        keys = min(keys, options.chunk + queries)
    return keys


def most_splits(items: int, items_of_one: int, blocks: int, at_once: int, keys: int = KEYS) -> int:
    """For lengths that may differ. Any one sequence could have nearly all the keys, and must then fill the card."""
    time_if_short = _cdiv(items, at_once) * (1 + ITEM_COST)
    if blocks <= time_if_short + 2 * LAUNCH_COST:  # Not even the longest would hold the others up.
        return 1
    return min(_cdiv(WAVES * at_once, items_of_one), _cdiv(blocks * keys, LEAST_KEYS), MAX_SPLITS)


@lru_cache(maxsize=4096)
def best_splits(items: int, blocks: int, at_once: int, rows: int = 1, keys: int = KEYS) -> int:
    """For equal lengths: the fewest that come within 3% of the shortest time. An item writes `rows` rows."""
    if items >= WAVES * at_once:
        return 1

    def time(splits: int) -> float:
        waves = _cdiv(items * splits, at_once)
        unmerged = waves * (_cdiv(blocks, splits) + ITEM_COST)
        return unmerged if splits == 1 else unmerged + waves * rows * ROW_COST + LAUNCH_COST

    most = max(min(_cdiv(blocks * keys, LEAST_KEYS), MAX_SPLITS), 1)
    times = {splits: time(splits) for splits in range(1, most + 1)}
    enough = 1.03 * min(times.values())
    return min(splits for splits, took in times.items() if took <= enough)


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)
