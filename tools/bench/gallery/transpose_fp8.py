"""Transposing and quantising one of Llama 3 8B's weight matrices."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch.nn import functional

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.gallery.transpose_fp8 import transpose_fp8
from turnout.tools.bench.contenders import Contender
from turnout.tools.bench.gallery.exhibit import Counted, Exhibit, Launch
from turnout.tools.bench.scale import Scale

BLOCK, LARGEST, TINY = 128, 448.0, 1e-12


def quantised(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """x.T in e4m3, and its scales."""
    m, n = x.shape
    padded = functional.pad(x.T.float(), (0, -m % BLOCK, 0, -n % BLOCK))
    blocks = padded.reshape(len(padded) // BLOCK, BLOCK, -1, BLOCK)
    peaks = blocks.abs().amax(dim=(1, 3), keepdim=True).clamp(min=TINY)
    scaled = (blocks * (LARGEST / peaks)).reshape(padded.shape)[:n, :m]
    return scaled.to(torch.float8_e4m3fn).contiguous(), peaks[:, 0, :, 0] / LARGEST


class TransposeFp8(Exhibit):
    """Its work is one read and one write."""

    title = "transpose to FP8"
    needs = "fp8"
    variants: ClassVar = {transpose_fp8: {"dtype": "bf16"}}
    counted = (Counted(transpose_fp8, "transpose_fp8_kernel", "whole", BLOCK * BLOCK),)
    tolerance = 2e-2  # Many values lie midway between two of e4m3's, so the last bit of a division decides them.

    def __init__(self, scale: Scale) -> None:
        super().__init__(scale)
        m, n = scale.choose((28672, 4096), small=(144, 200))
        self.x = scale.randn(m, n)
        self.out = torch.empty((n, m), dtype=torch.float8_e4m3fn, device=scale.device)
        self.scales = torch.empty((tn.cdiv(n, BLOCK), tn.cdiv(m, BLOCK)), device=scale.device)
        self.work, self.outputs = 1000.0 * (self.x.nbytes + self.out.nbytes), [self.out, self.scales]

    def exact(self) -> list[torch.Tensor]:
        return [each.double() for each in quantised(self.x)]

    def run(self, kernels: Mapping[str, tn.Kernel]) -> None:
        kernels["transpose_fp8"](self.x, self.out, self.scales)

    def in_triton(self, peer: Any, launch: Launch, branch: Branch) -> None:
        peer.transpose_fp8(launch, self.x, self.out, self.scales)

    def in_torch(self) -> Contender:
        def both(x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
            out, found = quantised(x)
            scales.copy_(found)
            return out

        return self.compiled(both, self.x, self.scales)
