"""Attention with dropout, in both passes, beside torch's FlashAttention-2 and cuDNN."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import torch

from turnout.tools.bench.contenders import NO_CPU_PATH, Contender, torch_backends
from turnout.tools.bench.dropout_mask import attention_dropout_mask
from turnout.tools.bench.problems import Attention, Entry, at_attention_sizes
from turnout.tools.bench.scale import Scale
from turnout.tools.bench.training import Backward

DROPOUT_P = 0.1  # BERT's and GPT-2's


class Dropping(Attention):
    """The forward pass. A peer draws a mask of its own, so its results cannot be checked."""

    def __init__(self, d: int, causal: bool, length: int, scale: Scale) -> None:
        super().__init__(d, causal, length, scale)
        self.keywords = {"dropout_p": DROPOUT_P, "rng": torch.tensor([2027, 0], device=scale.device)}

    @cached_property
    def kept(self) -> torch.Tensor:
        batch, length, heads, _ = self.q.shape
        kept = torch.empty((batch, heads, length, length), dtype=torch.bool, device=self.q.device)
        attention_dropout_mask(kept, **self.keywords)
        return kept

    def weights(self, scores: torch.Tensor, head: int) -> torch.Tensor:
        return scores.softmax(-1) * self.kept[:, head] / (1 - DROPOUT_P)

    def backends(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[Contender]:
        peers = torch_backends(q, k, v, self.causal, DROPOUT_P)
        return [replace(peer, work=self.work, absent=NO_CPU_PATH if q.is_cpu else "") for peer in peers]


class DroppingBackward(Backward):
    forward_kind = Dropping


def dropouts(scale: Scale, quick: bool) -> Iterator[Entry]:
    for name, kind in (("forward", Dropping), ("backward", DroppingBackward)):
        for entry in at_attention_sizes(kind, (64, 128), scale, quick):
            yield entry._replace(title=f"{entry.title} {name}")
