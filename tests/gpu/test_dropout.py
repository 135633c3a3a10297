import pytest
import torch
from on_card.inputs import DEVICE
from problems.fa2 import check_fa2, plain_weights
from problems.gradients import randn

from turnout.ops import fa2

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("d", "dropout_p"), [(64, 0.1), (128, 0.01)])
def test_both_passes(d, dropout_p, size):
    check_fa2(*size((1100, 1300), (20, 30)), d, heads=(2, 2), device=DEVICE, causal=True, dropout_p=dropout_p)


def test_each_replay_of_a_graph_draws_a_new_mask():
    q, k = randn(*[(1, 64, 1, 64)] * 2, dtype=torch.bfloat16, device=DEVICE)
    identity = torch.eye(64, dtype=torch.bfloat16, device=DEVICE).view(q.shape)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fa2.flash_attn_func(q, k, identity, 0.5, causal=True)

    masks, weights = [], plain_weights(q.double(), k.double(), causal=True)[0, 0]
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        masks.append(out[0, :, 0] > 0)
        torch.testing.assert_close(out[0, :, 0].double(), 2 * weights * masks[-1], rtol=2**-6, atol=0)
    assert not torch.equal(masks[0], masks[1]) and torch.equal(masks[0], masks[2])
