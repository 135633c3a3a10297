"""The model of L2, against plain ways of counting."""

from collections import OrderedDict

import numpy as np
import pytest

from turnout.tools.profile.l2 import cells
from turnout.tools.profile.l2.cache import misses
from turnout.tools.profile.l2.cells import Memory, cut


def random_boxes(rng, shape, count):
    low = np.array([rng.integers(0, extent, count) for extent in shape])
    return low, np.minimum(low + rng.integers(1, 12, low.shape), np.array(shape)[:, None])


@pytest.mark.parametrize("seed", range(30))
def test_the_cells_of_boxes_hold_the_sectors_that_they_touch(seed):
    rng = np.random.default_rng(seed)
    whole = np.zeros((6, 20, 64), rng.choice([np.float32, np.float16, np.int8]))
    steps = [rng.choice([1, 2]), rng.choice([1, 3]), rng.choice([1, 2, 32])]
    tensor = whole[:: steps[0], :: steps[1], :: steps[2]].transpose(rng.permutation(3))
    low, high = random_boxes(rng, tensor.shape, 12)

    touched = np.zeros(tensor.shape, bool)
    for start, stop in zip(low.T, high.T):
        touched[tuple(map(slice, start, stop))] = True
    sectors = np.unique(np.argwhere(touched) @ tensor.strides // 32)

    memory = Memory(tensor)
    assert cut(*memory.in_order(low, high)).elements.sum() * memory.element_bytes == pytest.approx(32 * len(sectors))


def test_pages_that_end_anywhere_keep_their_sizes_when_edges_are_dropped(monkeypatch):
    monkeypatch.setattr(cells, "_MOST_PIECES", 0)
    pages = np.arange(1000)
    lengths = np.where(pages % 5, 256, pages // 5 + 1)
    pieces = cut(np.array([0 * pages, pages]), np.array([lengths, pages + 1]))
    assert len(pieces.boxes) <= 4000
    assert pieces.elements.sum() == lengths.sum()


def plain_cache(accessed, sizes, writes, capacity):
    held, used, read, written = OrderedDict(), 0, 0, 0
    for cell, is_write in zip(accessed.tolist(), writes.tolist()):
        if cell not in held:
            held[cell], used, read = False, used + sizes[cell], read + sizes[cell] * (not is_write)
        written += sizes[cell] * (is_write and not held[cell])
        held[cell] |= is_write
        held.move_to_end(cell)
        while used > capacity:
            used -= sizes[held.popitem(last=False)[0]]
    return read, written


@pytest.mark.parametrize("seed", range(10))
def test_windows_come_close_to_a_cache_that_takes_one_access_at_a_time(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 9, 2000) * 32.0
    accessed = (np.cumsum(rng.integers(-20, 22, 20_000)) + rng.integers(0, 300, 20_000)) % len(sizes)
    writes, capacity = rng.random(len(accessed)) < 0.3, int(sizes.sum() * rng.choice([0.05, 0.2, 0.7, 2]))
    shuffled = rng.permutation(len(accessed))

    found = misses(accessed[shuffled], sizes, shuffled, ~writes[shuffled], writes[shuffled], capacity)
    moved = [sizes[accessed[shuffled]][missed].sum() for missed in found]
    assert moved == pytest.approx(plain_cache(accessed, sizes, writes, capacity), rel=0.03)
