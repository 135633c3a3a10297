"""The mask of attention's dropout: how it is distributed, and that no tile or layout changes it."""

from typing import Annotated

import numpy as np
import pytest

import turnout as tn
from turnout.kernels.attention.dropout import Dropout
from turnout.kernels.attention.grid import QueryTile
from turnout.tools.bench.dropout_mask import attention_dropout_mask

Kept = Annotated[tn.Out, tn.boolean, "batch", "heads", "rows", "columns"]


def mask_of(shape, p, seed=7, offset=0):
    kept = np.zeros(shape, bool)
    attention_dropout_mask(kept, p, np.array([seed, offset]))
    return kept


def in_blocks(block, transposed=False, column_warps=1):
    @tn.kernel
    def drawn(kept: Kept, drops: Dropout):
        odds = drops.odds()
        for j, i, head, batch in tn.tiles(*kept[0, 0].tiled(*block).shape[::-1], kept.shape[1], kept.shape[0]):
            firsts = i * block[0], j * block[1]
            first_query, first_key = firsts[::-1] if transposed else firsts
            options = {"transposed": transposed, "column_warps": column_warps}
            is_kept = odds.draws(batch).kept(block, head=head, first_query=first_query, first_key=first_key, **options)
            tn.store(kept[batch, head].tiled(*block)[i, j], is_kept)

    return drawn


@pytest.mark.parametrize("p", [0.3, pytest.param(0.02, marks=pytest.mark.long)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("block", "column_warps"), [((32, 64), 1), ((64, 48), 1), ((16, 32), 2)])
def test_no_block_changes_the_mask(reference, p, transposed, block, column_warps):
    kept = np.zeros((2, 2, 80, 80), bool)
    in_blocks(block, transposed, column_warps)(kept, p, np.array([7, 0]))
    assert np.array_equal(kept.swapaxes(2, 3) if transposed else kept, mask_of(kept.shape, p))


@pytest.mark.parametrize("p", [0.3, 0.02])
def test_packed_heads_have_the_same_mask(reference, p):
    @tn.kernel
    def packed(kept: Kept, pack: tn.i32, drops: Dropout):
        odds = drops.odds()
        for j, i, group, batch in tn.tiles(2, tn.cdiv(kept.shape[2], 32), 2, 2):
            tile = QueryTile(
                exists=True, batch=batch, span=None, number=i, head=group * pack, kv_head=group, rows=32, pack=pack
            )
            tn.store(kept[batch, group].tiled(32, 32)[i, j], odds.draws(batch).kept_in(tile, (32, 32), 32 * j))

    kept = np.zeros((2, 2, 40 * 3, 64), bool)
    packed(kept, 3, p, np.array([7, 0]))
    by_head = kept.reshape(2, 2, 40, 3, 64).swapaxes(2, 3).reshape(2, 6, 40, 64)
    assert np.array_equal(by_head, mask_of(by_head.shape, p))


@pytest.mark.parametrize("p", [0.001, 0.033, 0.95])
def test_the_share_that_is_dropped_is_not_rounded_to_the_bits_of_a_score(reference, p):
    """0.033 lies between 8 and 9 in 256, and either would fail."""
    kept = mask_of((1, 2, 256, 512), p)
    assert abs(1 - kept.mean() - p) <= 4 * np.sqrt(p * (1 - p) / kept.size) + min(p, 1 - p) / 128


def test_no_two_scores_are_correlated(reference):
    signs = 2.0 * mask_of((2, 2, 128, 128), 0.5) - 1
    others = [2.0 * mask_of(signs.shape, 0.5, *rng) - 1 for rng in ((8, 0), (7, 1))]
    others += [signs[::-1], signs[:, ::-1], signs.swapaxes(2, 3) * (1 - np.eye(128))]
    others += [np.roll(signs, (down, across), (2, 3)) for down in range(17) for across in range(17) if down or across]
    assert max(abs((signs * other).mean()) for other in others) < 6 / np.sqrt(signs.size)


@pytest.mark.long
def test_a_card_draws_the_same_mask(monkeypatch):
    simulated = mask_of((2, 2, 70, 130), 0.3, seed=-(2**62) - 5, offset=2**61 + 3)
    monkeypatch.setenv("TURNOUT_BACKEND", "reference")
    assert np.array_equal(simulated, mask_of(simulated.shape, 0.3, seed=-(2**62) - 5, offset=2**61 + 3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dropout_p": 0.1}, "dropout needs rng"),
        ({"dropout_p": 1.5, "rng": np.zeros(2, np.int64)}, "at most 1"),
        ({"dropout_p": float("nan"), "rng": np.zeros(2, np.int64)}, "dropout_p above 0"),
        ({"rng": np.zeros(2, np.int64)}, "rng would be ignored"),
        ({"dropout_p": 0.1, "dropout": False}, "would ignore dropout_p"),
    ],
)
def test_wrong_arguments_are_refused(reference, arguments, message):
    with pytest.raises(tn.ArgumentError, match=message):
        attention_dropout_mask(np.zeros((1, 1, 4, 4), bool), **arguments)
