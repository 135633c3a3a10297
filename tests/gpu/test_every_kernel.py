import pytest
from on_card.inputs import DEVICE
from problems.every_kernel import CASES

pytestmark = [pytest.mark.gpu, pytest.mark.first]


@pytest.mark.parametrize("case", CASES)
def test_one_case(case):
    case(DEVICE)
