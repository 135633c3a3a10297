"""The loss of a language model with GPT-2's vocabulary, and its gradient."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch.nn import functional

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.gallery.cross_entropy import cross_entropy
from turnout.tools.bench.contenders import Contender
from turnout.tools.bench.gallery.exhibit import Counted, Exhibit, Launch, configurations
from turnout.tools.bench.scale import Scale

IGNORED = -100


def loss_and_gradient(logits: torch.Tensor, labels: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    logs = logits.log_softmax(-1)
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    gradient = (logs.exp() - is_label.to(logs.dtype)) * scale * (labels != IGNORED)[:, None]
    return functional.nll_loss(logs, labels, reduction="none", ignore_index=IGNORED), gradient


class CrossEntropy(Exhibit):
    """Its work is one read of the logits, and one write of the gradient."""

    title = "cross-entropy"
    variants: ClassVar = {cross_entropy: {"dtype": "bf16"}}
    counted = (Counted(cross_entropy, "cross_entropy_kernel", "loops", moved=(4, 2)),)
    tried = configurations(stages=(1, 3))

    def __init__(self, scale: Scale) -> None:
        super().__init__(scale)
        rows, vocabulary = scale.choose((4096, 50257), small=(4, 8493))
        self.logits, self.gradient = 3 * scale.randn(rows, vocabulary), scale.randn(rows, vocabulary)
        self.labels = torch.randint(vocabulary, (rows,), device=scale.device)
        self.labels[2::16] = IGNORED
        self.losses = torch.empty(rows, device=scale.device)
        self.weight = 1 / rows
        self.work, self.outputs = 2000.0 * self.logits.nbytes, [self.gradient, self.losses]

    def exact(self) -> list[torch.Tensor]:
        losses, gradient = loss_and_gradient(self.logits.double(), self.labels, self.weight)
        return [gradient, losses]

    def run(self, kernels: Mapping[str, tn.Kernel]) -> None:
        kernels["cross_entropy"](self.logits, self.labels, self.losses, self.gradient, self.weight)

    def in_triton(self, peer: Any, launch: Launch, branch: Branch) -> None:
        peer.cross_entropy(
            launch,
            self.logits,
            self.labels,
            self.losses,
            self.gradient,
            self.weight,
            IGNORED,
            *self.tile(cross_entropy, branch),
        )

    def in_torch(self) -> Contender:
        def both(logits: torch.Tensor, labels: torch.Tensor, losses: torch.Tensor) -> torch.Tensor:
            loss, gradient = loss_and_gradient(logits.float(), labels, self.weight)
            losses.copy_(loss)
            return gradient.to(logits.dtype)

        return self.compiled(both, self.logits, self.labels, self.losses)
