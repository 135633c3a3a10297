"""Rotary embedding of Llama 3 8B's queries, with either kind of pair."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.gallery.rotary import rotary
from turnout.tools.bench.contenders import Contender
from turnout.tools.bench.gallery.exhibit import Counted, Exhibit, Launch
from turnout.tools.bench.scale import Scale

HEADS, HEAD_DIM, BASE = 32, 128, 500000.0


def rotated(x: torch.Tensor, positions: torch.Tensor, table: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """It computes in the table's dtype."""
    cos, sin = table[positions, None].chunk(2, dim=-1)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    turned = [a * cos - b * sin, a * sin + b * cos]
    return torch.stack(turned, dim=-1 if interleaved else -2).flatten(-2).to(x.dtype)


class Halves(Exhibit):
    """Its work is one read and one write of the queries."""

    title = "rotary, halves"
    interleaved = False
    variants: ClassVar = {rotary: {"dtype": "bf16", "head_dim": HEAD_DIM, "interleaved": False}}
    counted = (Counted(rotary, "rotary_kernel", "whole", HEADS * HEAD_DIM),)

    def __init__(self, scale: Scale) -> None:
        super().__init__(scale)
        tokens, heads, longest = scale.choose((16384, 32, 8192), small=(3, 37, 50))
        self.x, self.out = scale.randn(2, tokens, heads, HEAD_DIM)
        self.positions = torch.randint(longest, (tokens,), device=scale.device)
        rates = BASE ** (torch.arange(0, HEAD_DIM, 2, device=scale.device) / -HEAD_DIM)
        angles = torch.arange(longest, device=scale.device)[:, None] * rates
        self.table = torch.cat([angles.cos(), angles.sin()], dim=1)
        self.work, self.outputs = 2000.0 * self.x.nbytes, [self.out]

    def exact(self) -> list[torch.Tensor]:
        return [rotated(self.x.double(), self.positions, self.table.double(), self.interleaved)]

    def run(self, kernels: Mapping[str, tn.Kernel]) -> None:
        kernels["rotary"](self.x, self.positions, self.table, self.out, interleaved=self.interleaved)

    def in_triton(self, peer: Any, launch: Launch, branch: Branch) -> None:
        peer.rotary(launch, self.x, self.positions, self.table, self.out, self.interleaved, HEADS)

    def in_torch(self) -> Contender:
        return self.compiled(rotated, self.x, self.positions, self.table, self.interleaved)


class Interleaved(Halves):
    title = "rotary, interleaved"
    interleaved = True
    variants: ClassVar = {rotary: {"dtype": "bf16", "head_dim": HEAD_DIM, "interleaved": True}}
