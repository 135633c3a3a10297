"""A decoding step's widest projection in Llama 3 8B, with 4-bit weights."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.gallery.int4_gemm import GROUP, int4_gemm
from turnout.tools.bench.contenders import Contender
from turnout.tools.bench.gallery.exhibit import Counted, Exhibit, Launch, configurations
from turnout.tools.bench.scale import Scale


def dequantised_product(x: torch.Tensor, w: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """In the dtype of x."""
    k = x.shape[1]
    to_the_top = torch.arange(28, -1, -4, dtype=torch.int32, device=w.device)
    weights = (w[:, :, None] << to_the_top >> 28).flatten(1)[:, :k]
    return x @ (weights.to(x.dtype) * scales.T.repeat_interleave(GROUP, 1)[:, :k]).T


class Int4Gemm(Exhibit):
    title = "GEMM with 4-bit weights"
    variants: ClassVar = {int4_gemm: {}}
    counted = (Counted(int4_gemm, "int4_gemm_kernel", "products"),)
    tried = configurations(warps=(4, 8), stages=(3, 4))
    unit = "TFLOP/s"

    def __init__(self, scale: Scale) -> None:
        super().__init__(scale)
        m, n, k = scale.choose((64, 28672, 4096), small=(24, 144, 384))
        w = torch.randint(-(2**31), 2**31, (n, k // 8), dtype=torch.int32, device=scale.device)
        scales = torch.rand(k // GROUP, n, dtype=torch.float16, device=scale.device) / 8
        self.inputs, self.y = (scale.randn(m, k).half(), w, scales), scale.randn(m, n).half()
        self.work, self.outputs = 2.0 * m * n * k, [self.y]

    def exact(self) -> list[torch.Tensor]:
        x, w, scales = self.inputs
        return [dequantised_product(x.double(), w, scales)]

    def run(self, kernels: Mapping[str, tn.Kernel]) -> None:
        kernels["int4_gemm"](*self.inputs, self.y)

    def in_triton(self, peer: Any, launch: Launch, branch: Branch) -> None:
        peer.int4_gemm(launch, *self.inputs, self.y, *self.tile(int4_gemm, branch), branch.has("tma"))

    def in_torch(self) -> Contender:
        return self.compiled(dequantised_product, *self.inputs)
