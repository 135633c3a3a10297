import math

import pytest
import torch
from torch.nn import functional

from turnout.gallery.cross_entropy import cross_entropy

LONG = pytest.mark.long


def run(logits, labels, **scalars):
    losses, gradient = torch.full((len(logits),), 7.0), torch.full_like(logits, 7)
    cross_entropy(logits, labels, losses, gradient, **scalars)
    return losses, gradient


def assert_matches_torch(logits, labels, scale=1.0, ignore_index=-100):
    losses, gradient = run(logits, labels, scale=scale, ignore_index=ignore_index)
    exact = logits.double().requires_grad_()
    wanted = functional.cross_entropy(exact, labels, reduction="none", ignore_index=ignore_index)
    (scale * wanted.sum()).backward()
    torch.testing.assert_close(losses, wanted.detach().float(), rtol=1e-5, atol=1e-5)
    rounding = max(torch.finfo(logits.dtype).eps, 1e-5)
    torch.testing.assert_close(gradient.double(), exact.grad, rtol=rounding, atol=3e-7)


def test_gpt_2_s_vocabulary(everywhere):
    """The labels are at the rows' ends, and one is ignored."""
    assert_matches_torch(3 * torch.randn(3, 50257, dtype=torch.bfloat16), torch.tensor([0, -100, 50256]), scale=0.5)


@pytest.mark.parametrize("vocabulary", [1, 5, 4103])
@pytest.mark.parametrize("dtype", [torch.bfloat16, *(pytest.param(t, marks=LONG) for t in (torch.half, torch.float))])
def test_rows_that_start_at_every_alignment(vocabulary, dtype, everywhere):
    assert_matches_torch(torch.randn(9, vocabulary, dtype=dtype), torch.randint(vocabulary, (9,)), ignore_index=3)


@pytest.mark.parametrize("mask", [-math.inf, -1e30, -1e12, -3e11])
def test_a_whole_piece_of_masked_logits(mask, everywhere):
    logits = 30 * torch.randn(2, 4301, dtype=torch.bfloat16)
    logits[0, :4200] = logits[1, 100:] = mask
    assert_matches_torch(logits, torch.tensor([4250, 3]))


def test_a_label_out_of_range_gives_a_nan_loss(everywhere):
    losses, _ = run(torch.randn(4, 11, dtype=torch.bfloat16), torch.tensor([11, -1, 2**32 + 2, 2]))
    assert losses.isnan().tolist() == [True, True, True, False]
