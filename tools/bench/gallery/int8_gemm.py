"""A projection of Llama 3 8B, with weights and activations of 8 bits."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.gallery.int8_gemm import int8_gemm
from turnout.tools.bench.contenders import Contender
from turnout.tools.bench.gallery.exhibit import Counted, Exhibit, Launch, configurations
from turnout.tools.bench.scale import Scale


def _in_torch(x: torch.Tensor, x_scales: torch.Tensor, w: torch.Tensor, w_scales: torch.Tensor) -> torch.Tensor:
    return (torch._int_mm(x, w.T) * x_scales[:, None] * w_scales).bfloat16()


class Int8Gemm(Exhibit):
    title = "int8 GEMM"
    variants: ClassVar = {int8_gemm: {}}
    counted = (Counted(int8_gemm, "int8_gemm_kernel", "products"),)
    tried = configurations(warps=(4, 8), stages=(3, 4))
    unit = "TFLOP/s"

    def __init__(self, scale: Scale) -> None:
        super().__init__(scale)
        m, n, k = scale.choose((8192, 6144, 4096), small=(144, 80, 384))
        x, w = (torch.randint(-128, 128, (rows, k), dtype=torch.int8, device=scale.device) for rows in (m, n))
        x_scales, w_scales = (torch.rand(rows, device=scale.device) / 128 for rows in (m, n))
        self.inputs, self.y = (x, x_scales, w, w_scales), scale.randn(m, n)
        self.work, self.outputs = 2.0 * m * n * k, [self.y]

    def exact(self) -> list[torch.Tensor]:
        x, x_scales, w, w_scales = (tensor.double() for tensor in self.inputs)
        return [x @ w.T * x_scales[:, None] * w_scales]

    def run(self, kernels: Mapping[str, tn.Kernel]) -> None:
        kernels["int8_gemm"](*self.inputs, self.y)

    def in_triton(self, peer: Any, launch: Launch, branch: Branch) -> None:
        peer.int8_gemm(launch, *self.inputs, self.y, *self.tile(int8_gemm, branch), branch.has("tma"))

    def in_torch(self) -> Contender:
        return self.compiled(_in_torch, *self.inputs)
