"""The passes that a mask is cut into."""

import numpy as np
import pytest
import torch

from turnout.ops.transformers.runs import find_passes, spans_of

PLACES = torch.arange(12)
BEHIND = PLACES[:, None] - PLACES
DOCUMENTS = torch.tensor([0, 0, 0, 1, 2, 3, 3, 3, 3, 3, 4, 4])


def passes_for(seen):
    return find_passes(spans_of(seen[:, None], *seen.shape).numpy(), seen.shape[2], seen.device)


def mask_of(passes, batch, queries, keys):
    """How many times the passes show each key to each query, by the kernel's rule, with the rows laid end to end."""
    shown = torch.zeros(batch * queries, batch * keys, dtype=torch.int64)
    for each in passes:
        assert (each.cu_k.diff() >= each.used_k).all(), "two runs share a key"
        covered = torch.zeros(batch * queries, dtype=torch.bool)
        for query, key, used_q, used_k in zip(*(vector.tolist() for vector in each[:4])):
            behind = torch.arange(used_q)[:, None] + used_k - used_q - torch.arange(used_k)
            band = ((behind >= 0) | (not each.causal)) & ((behind <= each.left) | (each.left < 0))
            shown[query : query + used_q, key : key + used_k] += band
            covered[query : query + used_q] = True
        assert torch.equal(covered, each.covered.flatten())
    return shown


def test_the_passes_of_random_spans_give_back_the_mask():
    random, most_passes = np.random.default_rng(0), 0
    for _ in range(300):
        first, end = (torch.tensor(random.choice([0, 1, 1, 0, 2, -1], (2, 6, 1)).cumsum(1)) for _ in range(2))
        seen = (first <= PLACES[:9]) & (PLACES[:9] < end + int(random.integers(1, 5)))
        passes = passes_for(seen)
        assert torch.equal(mask_of(passes, *seen.shape), torch.block_diag(*seen.long()))
        most_passes = max(most_passes, len(passes))
    assert most_passes > 3


@pytest.mark.parametrize(
    ("seen", "count"),
    [
        ((BEHIND >= 0) & (PLACES >= 3), 1),
        ((BEHIND >= 0) & (PLACES < 9), 2),
        ((BEHIND >= 0) & (BEHIND < 3) & (DOCUMENTS[:, None] == DOCUMENTS), 1),
        (DOCUMENTS[:, None] == DOCUMENTS, 1),
        ((PLACES < 9).expand(12, 12), 1),
        (BEHIND.abs() <= 2, 2),
    ],
    ids=["left padding", "right padding", "packed window", "packed encoder", "padded encoder", "window on both sides"],
)
def test_the_usual_masks_take_few_passes(seen, count):
    seen = seen.expand(3, 12, 12)
    passes = passes_for(seen)
    assert len(passes) == count
    assert torch.equal(mask_of(passes, *seen.shape), torch.block_diag(*seen.long()))


@pytest.mark.parametrize(
    "mask",
    [(BEHIND >= 0) & (PLACES != 4), torch.where(BEHIND >= 0, 0.0, -3.0), torch.arange(24) <= 2 * PLACES[:, None]],
    ids=["a gap", "weights", "a pass for each query"],
)
def test_other_masks_have_no_passes(mask):
    assert passes_for(mask[None]) is None
