"""Top-p sampling from Llama 3's vocabulary."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.gallery.top_p import top_p
from turnout.tools.bench.contenders import Contender
from turnout.tools.bench.gallery import philox
from turnout.tools.bench.gallery.exhibit import Counted, Exhibit, Launch, configurations
from turnout.tools.bench.scale import Scale

P, SEED = 0.75, 0x123456789ABCDEF
GRAIN = 2.0**-24


def exactly_summable(logits: torch.Tensor) -> torch.Tensor:
    """Probabilities whose sums f32 holds exactly, so that the order of adding them decides no token."""
    return (logits.double().softmax(-1) / GRAIN).floor().float() * GRAIN


def drawn(probabilities: torch.Tensor, p: float, seed: int) -> torch.Tensor:
    """The tokens that the kernel's random numbers choose."""
    rows = torch.arange(len(probabilities), device=probabilities.device)
    tokens, floor, mass = (
        torch.full_like(rows, -1),
        probabilities.new_zeros(len(rows)),
        probabilities.new_ones(len(rows)),
    )
    counters = rows
    while (is_open := mass >= p).any():
        target = mass * philox.rand(seed, counters)
        weights = probabilities.double() * (probabilities > floor[:, None])
        is_reached = (weights > 0) & (weights.cumsum(1) - weights <= target[:, None])
        last = (is_reached * torch.arange(weights.shape[1], device=rows.device)).amax(1)
        tokens = torch.where(is_open, last, tokens)
        floor = probabilities[rows, tokens]
        mass = (probabilities.double() * (probabilities > floor[:, None])).sum(1).float()
        counters = counters + len(rows)
    return tokens


class TopP(Exhibit):
    """Its work is one read of the probabilities."""

    title = "top-p"
    variants: ClassVar = {top_p: {"align": 16}}
    counted = (Counted(top_p, "top_p_kernel", "loops"),)
    tried = configurations(stages=(1, 3))
    tolerance = 1e-12

    def __init__(self, scale: Scale) -> None:
        super().__init__(scale)
        rows, vocabulary = scale.choose((512, 128256), small=(6, 8492))
        self.probabilities = exactly_summable(3 * scale.randn(rows, vocabulary))
        self.tokens = torch.empty(rows, dtype=torch.int64, device=scale.device)
        self.work, self.outputs = 1000.0 * self.probabilities.nbytes, [self.tokens]

    def exact(self) -> list[torch.Tensor]:
        return [drawn(self.probabilities, P, SEED).double()]

    def run(self, kernels: Mapping[str, tn.Kernel]) -> None:
        kernels["top_p"](self.probabilities, self.tokens, P, SEED)

    def in_triton(self, peer: Any, launch: Launch, branch: Branch) -> None:
        peer.top_p(launch, self.probabilities, self.tokens, P, SEED, *self.tile(top_p, branch))

    def in_torch(self) -> Contender:
        """It draws other numbers, so its result is not checked."""

        def by_sorting() -> torch.Tensor:
            ranked, order = self.probabilities.sort(descending=True)
            nucleus = ranked * (ranked.cumsum(1) - ranked < P)
            return order.gather(1, torch.multinomial(nucleus, 1))[:, 0]

        return Contender("torch", by_sorting, work=self.work)
