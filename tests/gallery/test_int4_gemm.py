import torch

from turnout.gallery.int4_gemm import int4_gemm


def test_each_weight_has_its_place_its_sign_and_its_scale(everywhere):
    m, n, k = 67, 136, 672
    x, weights = torch.randint(-3, 4, (m, k)).half(), torch.randint(-8, 8, (n, k))
    words = ((weights & 15).view(n, -1, 8) << torch.arange(0, 32, 4)).sum(dim=2).to(torch.int32)
    scales = (2.0 ** torch.randint(-4, 0, (6, n))).half()
    y = torch.empty(m, n, dtype=torch.float16)
    int4_gemm(x, words, scales, y)
    assert torch.equal(y, (x.double() @ (weights * scales.double()[torch.arange(k) // 128].T).T).half())
