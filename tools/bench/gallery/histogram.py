"""Counting a batch's tokens."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.gallery.histogram import histogram
from turnout.tools.bench.contenders import Contender
from turnout.tools.bench.gallery.exhibit import Counted, Exhibit, Launch
from turnout.tools.bench.scale import Scale


class Histogram(Exhibit):
    """Its work is one read of the tokens."""

    title = "histogram"
    variants: ClassVar = {histogram: {}}
    counted = (Counted(histogram, "histogram_kernel", "whole", moved=(8, 4)),)
    tolerance = 1e-12

    def __init__(self, scale: Scale) -> None:
        super().__init__(scale)
        length, bins = scale.choose((1 << 24, 50257), small=(2500, 301))
        self.tokens = torch.randint(bins, (length,), device=scale.device)
        self.counts = torch.empty(bins, dtype=torch.int32, device=scale.device)
        self.work, self.outputs = 1000.0 * self.tokens.nbytes, [self.counts]

    def exact(self) -> list[torch.Tensor]:
        return [self.bincount().double()]

    def run(self, kernels: Mapping[str, tn.Kernel]) -> None:
        kernels["histogram"](self.tokens, self.counts.zero_())

    def in_triton(self, peer: Any, launch: Launch, branch: Branch) -> None:
        peer.histogram(launch, self.tokens, self.counts.zero_(), *self.tile(histogram, branch))

    def in_torch(self) -> Contender:
        return self.eager(self.bincount)

    def bincount(self) -> torch.Tensor:
        return torch.bincount(self.tokens, minlength=len(self.counts))
