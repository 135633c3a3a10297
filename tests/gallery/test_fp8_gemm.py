import pytest
import torch

import turnout as tn
from turnout.gallery.fp8_gemm import fp8_gemm
from turnout.tools.bench.gallery.fp8_gemm import dequantised_product


def inputs(m, n, k):
    """Small integers and powers of two, so that the sums are exact."""
    x, w = (torch.randint(-3, 4, (rows, k)).to(torch.float8_e4m3fn) for rows in (m, n))
    blocks = tn.cdiv(k, 128)
    x_scales = 2.0 ** torch.randint(-2, 3, (blocks, m))
    return x, x_scales, w, 2.0 ** torch.randint(-2, 3, (tn.cdiv(n, 128), blocks))


def test_each_block_has_its_own_scale(everywhere):
    if everywhere in ("80", "86"):
        pytest.skip("these cards have no FP8")
    given, y = inputs(131, 136, 784), torch.empty(131, 136, dtype=torch.bfloat16)
    fp8_gemm(*given, y)
    assert torch.equal(y, dequantised_product(*given, torch.float64).bfloat16())


def test_too_few_scales_are_refused(reference):
    x, x_scales, w, w_scales = inputs(4, 136, 128)
    with pytest.raises(tn.ArgumentError, match="each block needs one scale"):
        fp8_gemm(x, x_scales, w, w_scales[:1], torch.empty(4, 136, dtype=torch.bfloat16))
