import pytest
import torch

import turnout as tn
from turnout.gallery.top_p import top_p
from turnout.tools.bench.gallery.top_p import drawn, exactly_summable


def sampled(probabilities, p, seed=0):
    tokens = torch.empty(len(probabilities), dtype=torch.int64)
    top_p(probabilities, tokens, p, seed)
    return tokens


def nucleus(probabilities, p):
    """By sorting."""
    ranked, order = probabilities.double().sort(descending=True)
    return torch.zeros_like(ranked).scatter(-1, order, ranked * (ranked.cumsum(-1) - ranked < p))


@pytest.mark.parametrize("vocabulary", [32000, *(pytest.param(n, marks=pytest.mark.long) for n in (50257, 128256))])
def test_a_real_vocabulary(vocabulary, everywhere):
    probabilities = exactly_summable(3 * torch.randn(3, vocabulary))
    tokens = sampled(probabilities, 0.375, seed=2**40 + 1)
    assert nucleus(probabilities, 0.375).gather(1, tokens[:, None]).all()
    assert torch.equal(tokens, drawn(probabilities, 0.375, 2**40 + 1))


@pytest.mark.long
def test_tokens_come_as_often_as_their_share_of_the_nucleus(reference):
    probabilities, rows = torch.tensor([0.04, 0.35, 0.0, 0.12, 0.25, 0.1, 0.08, 0.06]), 400
    wanted = rows * nucleus(probabilities, 0.7) / 0.72
    counts = sampled(probabilities.repeat(rows, 1), 0.7).bincount(minlength=8)
    assert ((counts - wanted).abs() <= 3 * wanted.sqrt()).all()


def test_a_tiny_p_takes_the_likeliest_token(everywhere):
    probabilities = torch.randn(2, 4400).softmax(-1)
    assert torch.equal(sampled(probabilities, 1e-9), probabilities.argmax(-1))


def test_a_row_that_sums_to_too_little_still_ends(everywhere):
    probabilities = torch.zeros(3, 4400)
    probabilities[0, 17], probabilities[1] = 1e-9, torch.nan
    assert sampled(probabilities, 1).tolist() == [17, -1, -1]


def test_a_p_of_zero_is_refused(reference):
    with pytest.raises(tn.ArgumentError, match="p must be above 0"):
        sampled(torch.ones(1, 4) / 4, 0)
