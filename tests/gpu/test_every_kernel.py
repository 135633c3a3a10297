import pytest
from on_card.inputs import DEVICE
from problems.every_kernel import CASES

pytestmark = pytest.mark.gpu
# The quick kit has no time to build these, so they run with the full kit's other tests.
LATER = {
    "attention_backward_biased_learned",
    "attention_backward_sloped",
    "attention_sloped",
    "batched_gemm",
    "causal_conv1d_backward",
    "causal_conv1d_update",
    "gated_norm_backward",
    "mamba_chunk_scan_backward",
    "selective_scan_backward",
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case.__name__ in LATER else pytest.mark.first) for case in CASES]
)
def test_one_case(case):
    case(DEVICE)
