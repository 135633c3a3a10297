import pytest
from every_kernel import CASES
from gpu.inputs import DEVICE

pytestmark = [pytest.mark.gpu, pytest.mark.first]


@pytest.mark.parametrize("case", CASES)
def test_one_case(case):
    case(DEVICE)
