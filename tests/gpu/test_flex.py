import pytest
from on_card.inputs import DEVICE
from problems.flex import check_custom

pytestmark = pytest.mark.gpu


def test_a_learned_bias_under_a_block_mask(size):
    check_custom(size(1100, 140), DEVICE)
