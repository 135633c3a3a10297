"""The gradient of GPT-2 XL's embedding table."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.gallery.embedding_gradient import embedding_gradient
from turnout.tools.bench.contenders import Contender
from turnout.tools.bench.gallery.exhibit import Counted, Exhibit, Launch
from turnout.tools.bench.scale import Scale

PADDING = 0


class EmbeddingGradient(Exhibit):
    """Its work is one read of the tokens' rows, and one write of the table."""

    title = "embedding gradient"
    variants: ClassVar = {embedding_gradient: {"dtype": "bf16"}}
    counted = (Counted(embedding_gradient, "embedding_gradient_kernel", "whole", moved=(2, 4)),)

    def __init__(self, scale: Scale) -> None:
        super().__init__(scale)
        tokens, vocabulary, width = scale.choose((65536, 50257, 1600), small=(37, 11, 264))
        self.dy = scale.randn(tokens, width)
        self.ids = torch.randint(vocabulary, (tokens,), device=scale.device)
        self.gradient = torch.empty((vocabulary, width), device=scale.device)
        self.work, self.outputs = 1000.0 * (self.dy.nbytes + self.gradient.nbytes), [self.gradient]

    @property
    def bytes_in_use(self) -> int:
        """The kernel's, which reads and writes the rows that it adds to."""
        return self.dy.nbytes + self.ids.nbytes + 2 * len(set(self.ids.tolist())) * self.gradient[0].nbytes

    def exact(self) -> list[torch.Tensor]:
        return [self.backward(self.dy.double())]

    def run(self, kernels: Mapping[str, tn.Kernel]) -> None:
        kernels["embedding_gradient"](self.dy, self.ids, self.gradient.zero_(), PADDING)

    def in_triton(self, peer: Any, launch: Launch, branch: Branch) -> None:
        peer.embedding_gradient(
            launch, self.dy, self.ids, self.gradient.zero_(), PADDING, self.tile(embedding_gradient, branch)
        )

    def in_torch(self) -> Contender:
        """Its own operator sums in the dtype that it is given."""
        return self.eager(lambda: self.backward(self.dy.float()))

    def backward(self, dy: torch.Tensor) -> torch.Tensor:
        gradient: torch.Tensor = torch.ops.aten.embedding_dense_backward(
            dy, self.ids, len(self.gradient), PADDING, False
        )
        return gradient
