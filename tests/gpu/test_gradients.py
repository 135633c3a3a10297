import pytest
import torch
from on_card.inputs import DEVICE
from problems.attention_backward import Backward
from problems.gradients import check_attention, check_packed, check_rows

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("d", [64, 128, 256])
def test_attention(d, causal, size):
    check_attention(*size((1100, 1300), (20, 30)), d, size((16, 4), (2, 1)), device=DEVICE, causal=causal)


@pytest.mark.parametrize("sizes", [(192, 128), (64, 256), (512, 512)], ids=str)
def test_wide_heads(sizes, size):
    problem = Backward(size((1100, 1300), (20, 30)), sizes, heads=size((8, 2), (2, 1)), causal=True, device=DEVICE)
    problem.check(problem.run())


def test_a_deterministic_pass_gives_the_same_bits_twice(size):
    options = {"device": DEVICE, "causal": True, "deterministic": True}
    first, second = (check_attention(*size((1100, 1300), (20, 30)), 128, **options) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_packed_sequences(size):
    check_packed([size((1400, 1350), (14, 13)), (0, 9), (5, 0), (20, 7)], 128, gap=3, device=DEVICE, causal=True)


def test_softmax_and_the_norms(size):
    check_rows(size(5000, 3), 4096, device=DEVICE)
