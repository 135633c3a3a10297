"""Into how many parts to split the keys. Only shapes are read, so that the choice never waits for the card."""

from functools import lru_cache

from turnout.ops.attention.options import MAX_SPLITS, Options
from turnout.ops.attention.tensors import Tensors
from turnout.ops.library.tensors import capacity

ROWS = KEYS = 128  # of a typical tile
ITEM_COST = 1  # Starting and ending a work item, in the time of a block of keys.
COMBINE_COST = 1  # The same for the launch that merges the parts.


def choose_splits(t: Tensors, options: Options) -> int:
    heads, kv_heads = t.q.shape[-2], t.k.shape[-2]
    queries = _cdiv(t.q.numel() // (heads * t.q.shape[-1]), t.batch)
    keys = t.room if t.cu_seqlens_k is None else _cdiv(t.room, t.batch)
    for reach in (options.left if options.left >= 0 else keys, options.chunk or keys):
        keys = min(keys, reach + queries)
    pack = 1 if options.pack_gqa is False else heads // kv_heads
    items = t.batch * heads // pack * _cdiv(queries * pack, ROWS)
    multiprocessors, resident = capacity(t.q.device)
    return best_splits(items, _cdiv(keys, KEYS), max(multiprocessors - options.sm_margin, 1) * resident)


@lru_cache(maxsize=4096)
def best_splits(items: int, blocks: int, at_once: int) -> int:
    """The fewest that come within 3% of the shortest time, where `at_once` items run in each wave."""
    if items >= 4 * at_once:
        return 1
    times = [
        _cdiv(items * splits, at_once) * (_cdiv(blocks, splits) + ITEM_COST) + COMBINE_COST * (splits > 1)
        for splits in range(1, max(min(blocks, MAX_SPLITS), 1) + 1)
    ]
    enough = 1.03 * min(times)
    return next(splits for splits, time in enumerate(times, 1) if time <= enough)


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)
