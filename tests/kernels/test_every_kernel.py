import pytest
import torch
from listening import variants_that_run
from problems.every_kernel import CASES

from turnout.tools.cli.targets import shipped_kernels


def test_each_shipped_kernel_has_a_case():
    assert {case.__name__ for case in CASES} == shipped_kernels().keys()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.long(but="^(?!.*(sloped|learned))")
def test_inputs_with_a_mean(case):
    """On sm90. The card kit's first stage, which CI rehearses, has every branch."""
    torch.manual_seed(0)
    with variants_that_run() as variants:
        case("cpu")
    assert case.__name__ in dict(variants)
