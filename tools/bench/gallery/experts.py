"""A layer of OLMoE's size: each token goes to 8 of 64 experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.gallery.experts import ROUTED, experts
from turnout.tools.bench.contenders import Contender
from turnout.tools.bench.gallery.exhibit import Counted, Exhibit, Launch, configurations
from turnout.tools.bench.scale import Scale

TOP = 8


def mixture(x: torch.Tensor, logits: torch.Tensor, w: torch.Tensor, top: int) -> torch.Tensor:
    """An expert at a time, with products in the dtype of x. Of equal logits, the first is chosen."""
    best, chosen = (each[:, :top] for each in logits.sort(dim=1, descending=True, stable=True))
    gates = best.softmax(dim=1)
    y = torch.zeros(len(x), w.shape[1], dtype=torch.promote_types(x.dtype, gates.dtype), device=x.device)
    for expert, weights in enumerate(w):
        tokens, choices = torch.where(chosen == expert)
        y.index_add_(0, tokens, x[tokens] @ weights.to(x.dtype).T * gates[tokens, choices, None])
    return y


class Experts(Exhibit):
    title = "mixture of experts"
    variants: ClassVar = {experts: {"experts": 64, "top": TOP, "few": False}}
    counted = (Counted(experts, "experts_kernel", "products", launch=2),)
    tried = configurations(warps=(8, 4), stages=(3, 4))
    unit = "TFLOP/s"
    few = False  # the value of that axis, at a rehearsal's size too

    def __init__(self, scale: Scale, sizes: tuple[int, int, int] = (8192, 2048, 2048)) -> None:
        super().__init__(scale)
        tokens, n, k = scale.choose(sizes, small=(3, 16, 128))
        number = self.variants[experts]["experts"]
        self.x, self.w = scale.randn(tokens, k), scale.randn(number, n, k)
        self.logits = torch.randn(tokens, number, device=scale.device)
        self.y = torch.empty(tokens, n, device=scale.device)
        gates = torch.empty(number, tokens, device=scale.device)
        self.working = (gates.new_empty(number, dtype=torch.int32), torch.empty_like(gates, dtype=torch.int32), gates)
        self.work, self.outputs = 2.0 * tokens * TOP * n * k, [self.y]

    @property
    def bytes_in_use(self) -> int:
        """An expert that no token goes to is not read."""
        chosen = len(set(self.logits.topk(TOP).indices.flatten().tolist()))
        return chosen * self.w[0].nbytes + self.x.nbytes + self.logits.nbytes + 2 * self.y.nbytes

    def exact(self) -> list[torch.Tensor]:
        return [mixture(self.x.double(), self.logits, self.w, TOP)]

    def run(self, kernels: Mapping[str, tn.Kernel]) -> None:
        kernels["experts"](self.x, self.logits, self.w, self.y.zero_(), *self.working, top=TOP, few=self.few)

    def in_triton(self, peer: Any, launch: Launch, branch: Branch) -> None:
        tensors = (self.x, self.logits, self.w, self.y.zero_(), *self.working)
        peer.experts(launch, *tensors, TOP, ROUTED, *self.tile(experts, branch), branch.has("tma"))

    def in_torch(self) -> Contender:
        return self.eager(lambda: mixture(self.x, self.logits, self.w, TOP))
