"""A projection of DeepSeek-V3, in FP8 with block scales."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.gallery.fp8_gemm import BLOCK, fp8_gemm
from turnout.tools.bench.contenders import Contender
from turnout.tools.bench.gallery.exhibit import Counted, Exhibit, Launch, configurations
from turnout.tools.bench.scale import Scale


def dequantised_product(
    x: torch.Tensor, x_scales: torch.Tensor, w: torch.Tensor, w_scales: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    n, k = w.shape
    x = x.float() * x_scales.T.repeat_interleave(BLOCK, 1)[:, :k]
    w = w.float() * w_scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:n, :k]
    return x.to(dtype) @ w.to(dtype).T


class Fp8Gemm(Exhibit):
    title = "FP8 GEMM with block scales"
    variants: ClassVar = {fp8_gemm: {}}
    counted = (Counted(fp8_gemm, "fp8_gemm_kernel", "products"),)
    tried = configurations(warps=(4, 8), stages=(3, 4))
    needs = "fp8"
    unit = "TFLOP/s"

    def __init__(self, scale: Scale) -> None:
        super().__init__(scale)
        m, n, k = scale.choose((4096, 7168, 16384), small=(144, 256, 384))
        x, w = (scale.randn(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
        x_scales = torch.rand(k // BLOCK, m, device=scale.device)
        w_scales = torch.rand(n // BLOCK, k // BLOCK, device=scale.device)
        self.inputs, self.y = (x, x_scales, w, w_scales), scale.randn(m, n)
        self.work, self.outputs = 2.0 * m * n * k, [self.y]

    def exact(self) -> list[torch.Tensor]:
        return [dequantised_product(*self.inputs, torch.float64)]

    def run(self, kernels: Mapping[str, tn.Kernel]) -> None:
        kernels["fp8_gemm"](*self.inputs, self.y)

    def in_triton(self, peer: Any, launch: Launch, branch: Branch) -> None:
        peer.fp8_gemm(launch, *self.inputs, self.y, *self.tile(fp8_gemm, branch))

    def in_torch(self) -> Contender:
        return self.eager(lambda: dequantised_product(*self.inputs, torch.bfloat16))
