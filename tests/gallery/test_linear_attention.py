import pytest
import torch

from turnout.gallery.linear_attention import linear_attention
from turnout.tools.bench.gallery.linear_attention import token_by_token


@pytest.mark.parametrize("d", [128, pytest.param(64, marks=pytest.mark.long)])
def test_it_follows_the_recurrence(everywhere, d):
    """One head remembers across chunks. The other forgets so fast that a chunk's inverse decay would overflow."""
    q, k, v = (torch.randn(1, 2, 141, width).bfloat16() for width in (d, d, 72))
    gates = -torch.rand(1, 2, 141) * torch.tensor([[0.02], [8.0]])
    out = torch.empty_like(v)
    linear_attention(q, k, v, gates, out)
    exact = token_by_token(q, k, v, gates)
    assert ((out - exact).norm(dim=(2, 3)) / exact.norm(dim=(2, 3))).max() < 5e-3
