"""A GEMM whose tiles make little more than one wave: 640 tokens through Llama 3 70B's down projection."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.gallery.stream_k import BM, BN, stream_k
from turnout.ops.library.tensors import capacity
from turnout.tools.bench.contenders import Contender
from turnout.tools.bench.gallery.exhibit import Counted, Exhibit, Launch, configurations
from turnout.tools.bench.scale import Scale


class StreamK(Exhibit):
    title = "stream-K GEMM"
    variants: ClassVar = {stream_k: {}}
    counted = (Counted(stream_k, "stream_k_kernel", "products"),)
    tried = configurations(warps=(4, 8), stages=(3, 4))
    unit = "TFLOP/s"

    def __init__(self, scale: Scale) -> None:
        super().__init__(scale)
        m, n, k = scale.choose((640, 8192, 28672), small=(144, 80, 320))
        self.a, self.b, self.c = scale.randn(m, k), scale.randn(n, k), scale.randn(m, n)
        workers = capacity(self.c.device)[0] if self.c.is_cuda or scale.is_hollow else 3
        self.parts = torch.empty(workers, BM, BN, device=scale.device)
        self.flags = torch.zeros(workers, dtype=torch.int32, device=scale.device)
        self.work, self.outputs = 2.0 * m * n * k, [self.c]

    def exact(self) -> list[torch.Tensor]:
        return [self.a.double() @ self.b.double().T]

    def run(self, kernels: Mapping[str, tn.Kernel]) -> None:
        kernels["stream_k"](self.a, self.b, self.c, self.parts, self.flags)

    def in_triton(self, peer: Any, launch: Launch, branch: Branch) -> None:
        (bk,) = self.tile(stream_k, branch)
        peer.stream_k(launch, self.a, self.b, self.c, self.parts, self.flags, bk, branch.has("tma"))

    def in_torch(self) -> Contender:
        return self.eager(lambda: torch.mm(self.a, self.b.T, out=self.c))
