import pytest
from on_card.inputs import DEVICE
from problems.rows import DTYPES, ON_CARDS, check_all

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("branch", "width", "odd", "kind"), ON_CARDS, indirect=["branch"])
def test_softmax_and_the_norms_over_many_waves_of_blocks(width, odd, kind, size):
    check_all(size((1 << 24) // width + 3, 2), width - odd, DTYPES[kind], DEVICE, residual=True)
