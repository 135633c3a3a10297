import pytest
import torch

from turnout.gallery.experts import experts
from turnout.tools.bench.gallery.experts import mixture


def check(logits, n, k, top, **axes):
    tokens, number = logits.shape
    x, w = torch.randn(tokens, k).bfloat16(), torch.randn(number, n, k).bfloat16()
    residual = torch.randn(tokens, n)
    y, gates = residual.clone(), torch.full((number, tokens), torch.nan)
    counts, queues = (torch.full(shape, 7, dtype=torch.int32) for shape in ((number,), (number, tokens)))
    experts(x, logits, w, y, counts, queues, gates, top=top, **axes)
    torch.testing.assert_close(y, residual + mixture(x.double(), logits, w, top).float(), rtol=1e-4, atol=1e-4)
    return counts.tolist()


def test_with_a_crowded_expert_and_idle_ones(everywhere):
    logits = torch.randn(132, 8) + torch.tensor([0, 20, -20, 0, -20, -20, 0, -20])
    counts = check(logits, n=24, k=136, top=2, few=False)
    assert (counts[1], counts[2], sum(counts)) == (132, 0, 264)


@pytest.mark.parametrize("few", [False, True])
def test_a_queue_with_more_tiles_than_work_items_share_it(few, reference):
    """Four tiles among two items, or seven of the narrow ones among three."""
    logits = torch.randn(420, 8) + torch.tensor([0, 20, 0, 0, 0, 0, 0, 0])
    assert check(logits, n=8, k=8, top=2, few=few)[1] == 420


@pytest.mark.long
def test_eight_of_64_with_ties_and_several_tiles_of_columns(everywhere):
    check(torch.randint(-9, 9, (3, 64)).float(), n=264, k=8, top=8)
