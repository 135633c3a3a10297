"""Into how many parts to split the keys. Only shapes are read, so that the choice never waits for the card."""

from functools import lru_cache

from turnout.ops.attention.options import MAX_SPLITS, Options
from turnout.ops.attention.tensors import Tensors
from turnout.ops.library.tensors import capacity

ROWS = KEYS = 128  # of a typical tile
ITEM_COST = 1  # Starting and ending a work item, in the time of a block of keys.
COMBINE_COST = 1  # The same for the launch that merges the parts.


def choose_splits(tensors: Tensors, options: Options) -> int:
    """From the work items that the call would have unsplit, and the keys that each would walk, at the mean lengths."""
    *_, heads, head_size = tensors.q.shape
    queries = _cdiv(tensors.q.numel() // (heads * head_size), tensors.batch)
    keys = tensors.capacity if tensors.cu_seqlens_k is None else _cdiv(tensors.capacity, tensors.batch)
    if options.left >= 0:
        keys = min(keys, options.left + queries)
    if options.chunk:
        keys = min(keys, options.chunk + queries)
    pack = 1 if options.pack_gqa is False else heads // tensors.k.shape[-2]
    items = tensors.batch * heads // pack * _cdiv(queries * pack, ROWS)
    multiprocessors, resident = capacity(tensors.q.device)
    at_once = max(multiprocessors - options.margin, 1) * resident
    return best_splits(items, _cdiv(keys, KEYS), at_once)


@lru_cache(maxsize=4096)
def best_splits(items: int, blocks: int, at_once: int) -> int:
    """The fewest that come within 3% of the shortest time, where `at_once` items run in each wave."""
    if items >= 4 * at_once:
        return 1

    def time(splits: int) -> int:
        waves = _cdiv(items * splits, at_once)
        merging = COMBINE_COST if splits > 1 else 0
        return waves * (_cdiv(blocks, splits) + ITEM_COST) + merging

    most = max(min(blocks, MAX_SPLITS), 1)
    times = {splits: time(splits) for splits in range(1, most + 1)}
    enough = 1.03 * min(times.values())
    return min(splits for splits, took in times.items() if took <= enough)


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)
