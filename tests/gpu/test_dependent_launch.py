"""Programmatic dependent launch changes no result, though each kernel's blocks start under the kernel before."""

import math

import pytest
import torch
from on_card.inputs import attention_inputs, randn

from turnout import ops
from turnout.dsl.arch import Branch
from turnout.kernels.gemm import gemm

pytestmark = [pytest.mark.gpu, pytest.mark.quick]
DELAY = 100_000_000  # cycles: long enough for the host to queue all that follows


@pytest.fixture
def layers(branch, size):
    """Each launch reads what the last one wrote. Each product overwrites what the last one read."""
    if not Branch[branch].has("dependent_launch"):
        pytest.skip(f"the {branch} branch has no dependent launch")
    q, k, v = attention_inputs(*size((2, 1100, 1100, 16, 4), (1, 20, 30, 3, 1)), 128)
    weight, projected = 3 * randn(128, 128) / math.sqrt(128), torch.empty_like(q)

    def run():
        hidden = q
        for _ in range(size(16, 1)):
            gemm(hidden.view(-1, 128), weight, projected.view(-1, 128), size="large")
            hidden = ops.flash_attn_func(projected, k, v, causal=True)  # Its launches share a tile counter.
        return hidden

    return run


def test_a_chain_of_launches_gives_the_same_bits_in_a_stream_and_in_a_graph(layers, size, monkeypatch):
    monkeypatch.setenv("TURNOUT_DEPENDENT_LAUNCH", "0")
    expected = layers()
    monkeypatch.setenv("TURNOUT_DEPENDENT_LAUNCH", "1")
    for _ in range(size(5, 1)):
        torch.cuda._sleep(DELAY)  # Launches overlap only if the next is in the queue already.
        assert torch.equal(layers(), expected)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layers()
    result.fill_(math.nan)
    graph.replay()
    assert torch.equal(result, expected)
