import torch

from turnout.gallery.histogram import histogram


def test_it_adds_to_the_counts_and_leaves_out_tokens_with_no_bin(everywhere):
    tokens = torch.randint(-5, 310, (2500,))
    tokens[7] = 2**32 + 3  # Its low half has a bin.
    counts = torch.ones(301, dtype=torch.int32)
    histogram(tokens, counts)
    assert torch.equal(counts, 1 + torch.bincount(tokens[(tokens >= 0) & (tokens < 301)], minlength=301))
