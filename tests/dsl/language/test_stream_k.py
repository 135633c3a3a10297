"""`tn.StreamK`, on Python's integers. The gemm kernel's tests run it compiled."""

import random
from collections import defaultdict

import pytest

import turnout as tn


def pieces_of(work):
    return [work.piece(item) for item in range(work.items)]


def cases():
    draw = random.Random(0)
    yield from [(0, 3, 8, 4), (3, 0, 8, 4), (3, 3, 0, 4), (2, 2, 64, 4), (1, 1, 1000, 132), (3, 3, 64, 0)]
    for _ in range(300):
        yield draw.randint(1, 20), draw.randint(1, 12), draw.randint(0, 100), draw.randint(1, 140)


def test_each_step_of_each_tile_is_summed_once_and_found_again():
    for down, across, steps, workers in cases():
        work = tn.StreamK(down, across, steps, workers, group=3)
        pieces = pieces_of(work)
        kept = {piece.slot: piece for piece in pieces if piece.is_part}
        assert sorted(piece.slot for piece in pieces if piece.is_part) == list(range(work.slots))
        assert work.slots < 2 * max(workers, 1)
        assert all(piece.start == piece.stop for piece in pieces if not piece.is_whole and not piece.is_part)

        results = [((piece.i, piece.j), [piece]) for piece in pieces if piece.is_whole]
        for tile in range(work.split_tiles):
            results.append((work.place(tile), [kept[work.slot(tile, part)] for part in range(work.parts)]))
            assert work.slot(tile, work.parts) >= work.slots
        assert sorted(place for place, _ in results) == [(i, j) for i in range(down) for j in range(across)]
        for place, parts in results:
            assert {(part.i, part.j) for part in parts} == {place}
            assert [step for part in parts for step in range(part.start, part.stop)] == list(range(steps))


def filled(tiles, steps=2000, workers=132):
    """The share of the time that persistent blocks have work."""
    shares = defaultdict(int)
    for item, piece in enumerate(pieces_of(tn.StreamK(tiles, 1, steps, workers))):
        shares[item % workers] += piece.stop - piece.start
    return tiles * steps / workers / max(shares.values())


def test_persistent_blocks_get_nearly_equal_shares_of_a_long_sum():
    """The worst count is just over half of the workers: each spare one then has room for two short parts."""
    one_wave = [filled(tiles) for tiles in range(1, 132, 3)]
    assert min(one_wave) == filled(67) > 0.75
    assert sum(one_wave) / len(one_wave) > 0.95
    assert min(filled(144), filled(132 + 67), filled(1000)) > 0.9


def test_tiles_go_in_bands():
    places = [(piece.i, piece.j) for piece in pieces_of(tn.StreamK(3, 2, 8, 1, group=2))]
    assert places == [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (2, 1)]


def test_a_group_must_be_a_positive_number():
    with pytest.raises(tn.KernelError, match=r"group of tn\.StreamK must be a positive Python integer, not 0"):
        tn.StreamK(1, 1, 1, 1, group=0)
