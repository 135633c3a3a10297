import torch

from turnout.gallery.int8_gemm import int8_gemm


def test_the_sums_are_exact(everywhere):
    x, w = (torch.randint(-128, 128, (rows, 656), dtype=torch.int8) for rows in (131, 264))
    x[0], w[0] = -128, -128
    x_scales, w_scales = (2.0 ** torch.randint(-9, -5, (rows,)) for rows in (131, 264))
    y = torch.empty(131, 264, dtype=torch.bfloat16)
    int8_gemm(x, x_scales, w, w_scales, y)
    assert torch.equal(y, (x.double() @ w.double().T * x_scales[:, None] * w_scales).bfloat16())
