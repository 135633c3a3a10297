import pytest
import torch
from torch.nn import functional

from turnout.gallery.embedding_gradient import embedding_gradient
from turnout.tools.profile import profiling

OTHERS = [pytest.param(dtype, marks=pytest.mark.long) for dtype in (torch.half, torch.float)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, *OTHERS])
def test_it_adds_what_autograd_finds(dtype, everywhere):
    """Ids repeat within a tile and between tiles. Small integers add up exactly in any order."""
    ids, dy = torch.randint(11, (37,)), torch.randint(-8, 9, (37, 264)).to(dtype)
    table = torch.zeros(11, 264, requires_grad=True)
    functional.embedding(ids, table, padding_idx=int(ids[5])).backward(dy.float())
    gradient = torch.ones(11, 264)
    embedding_gradient(dy, ids, gradient, padding_idx=int(ids[5]))
    assert torch.equal(gradient, 1 + table.grad)


def test_an_id_out_of_range_adds_nothing(everywhere):
    gradient = torch.zeros(3, 8)
    embedding_gradient(torch.ones(4, 8, dtype=torch.bfloat16), torch.tensor([3, -2, 2**32, 1]), gradient)
    assert gradient.sum(1).tolist() == [0, 8, 0]


def test_additions_wider_than_the_loads_fill_their_sectors():
    dy, gradient = torch.ones(16, 256, dtype=torch.bfloat16), torch.zeros(16, 256)
    with profiling("h100", lines=False) as launches:
        embedding_gradient(dy, torch.arange(16), gradient)
    assert launches[0].sector_use > 0.95
