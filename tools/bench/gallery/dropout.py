"""Dropout on a layer's activations."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch.nn import functional

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.gallery.dropout import dropout
from turnout.tools.bench.contenders import Contender
from turnout.tools.bench.gallery import philox
from turnout.tools.bench.gallery.exhibit import Counted, Exhibit, Launch
from turnout.tools.bench.scale import Scale

P, SEED = 0.125, 0x123456789ABCDEF


def deciding_bytes(seed: int, count: int, device: torch.device) -> torch.Tensor:
    """Each element's byte of the stream. Of 512 elements, the first half take the low eight bytes of 32 calls."""
    drawn = philox.random_bytes(seed, count + -count % 512, device)
    return drawn.view(-1, 32, 2, 8).transpose(1, 2).flatten()[:count]


class Dropout(Exhibit):
    """Its work is one read and one write."""

    title = "dropout"
    variants: ClassVar = {dropout: {"dtype": "bf16"}}
    counted = (Counted(dropout, "dropout_kernel", "whole", moved=(2, 2)),)

    def __init__(self, scale: Scale) -> None:
        super().__init__(scale)
        self.x, self.out = scale.randn(2, scale.choose(16384 * 4096, small=4904))
        self.work, self.outputs = 2000.0 * self.x.nbytes, [self.out]

    def exact(self) -> list[torch.Tensor]:
        is_kept = deciding_bytes(SEED, len(self.x), self.x.device) >= round(256 * P)
        return [self.x.double() * is_kept / (1 - P)]

    def run(self, kernels: Mapping[str, tn.Kernel]) -> None:
        kernels["dropout"](self.x, self.out, P, SEED)

    def in_triton(self, peer: Any, launch: Launch, branch: Branch) -> None:
        peer.dropout(launch, self.x, self.out, P, SEED, *self.tile(dropout, branch))

    def in_torch(self) -> Contender:
        """It draws other numbers, so its result is not checked."""
        return Contender("torch", lambda: functional.dropout(self.x, P), work=self.work)
