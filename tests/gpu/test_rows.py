import pytest
import torch
from on_card.inputs import DEVICE
from problems.rows import DTYPES, ON_CARDS, check_all, check_softmax

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("branch", "width", "odd", "kind"), ON_CARDS, indirect=["branch"])
def test_softmax_and_the_norms_over_many_waves_of_blocks(width, odd, kind, size):
    check_all(size((1 << 24) // width + 3, 2), width - odd, DTYPES[kind], DEVICE, residual=True)


@pytest.mark.parametrize("branch", ["sm80", "sm90"], indirect=True)
def test_one_long_row_over_many_blocks(branch):
    check_softmax(torch.randn(1, 128_256, dtype=torch.bfloat16, device=DEVICE) * 3)
