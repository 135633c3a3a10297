"""ALiBi and a learned bias, in both passes, beside torch's memory-efficient attention, which takes either as a mask."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from turnout.tools.bench.contenders import NO_CPU_PATH, Contender
from turnout.tools.bench.problems import Attention, Entry
from turnout.tools.bench.scale import Scale
from turnout.tools.bench.training import Backward


class Biased(Attention):
    """Each head has a bias for every score, which the batch shares, as in T5."""

    kernel, backward_kernel = "attention_biased", "attention_backward_biased_learned"

    def __init__(self, d: int, causal: bool, length: int, scale: Scale) -> None:
        super().__init__(d, causal, length, scale)
        batch, _, heads, _ = self.q.shape
        self.bias = scale.randn(1, heads, length, length)
        self.keywords = {"bias": self.bias.expand(batch, -1, -1, -1), "first_query": 0}

    def changed(self, scores: torch.Tensor, head: int) -> torch.Tensor:
        return scores + self.bias[0, head]

    def backends(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[Contender]:
        mask = self.bias.detach().requires_grad_(q.requires_grad)
        return [_with_a_mask(q, k, v, lambda: mask)]


class BiasedBackward(Backward):
    """Both sides work out the bias's gradient, but only those of q, k and v are checked."""

    forward_kind = Biased

    def __init__(self, d: int, causal: bool, length: int, scale: Scale) -> None:
        super().__init__(d, causal, length, scale)
        assert isinstance(self.forward, Biased)
        bias = self.forward.bias
        self.forward.keywords |= {"bias": bias, "dbias": torch.zeros_like(bias, dtype=torch.float32)}


class Sloped(Attention):
    """ALiBi with the slopes of its paper, under a causal mask."""

    kernel, backward_kernel = "attention_sloped", "attention_backward_sloped"

    def __init__(self, d: int, causal: bool, length: int, scale: Scale) -> None:
        super().__init__(d, causal, length, scale)
        batch, _, heads, _ = self.q.shape
        self.slopes = 2 ** (-8 / heads * torch.arange(1, heads + 1, device=scale.device))
        self.positions = torch.arange(length, device=scale.device)
        self.keywords = {"slopes": self.slopes.expand(batch, heads)}

    def changed(self, scores: torch.Tensor, head: int) -> torch.Tensor:
        return scores - self.slopes[head] * (self.positions[:, None] - self.positions).abs()

    @cached_property
    def as_a_mask(self) -> torch.Tensor:
        distances = self.positions[:, None] - self.positions
        return (-self.slopes[None, :, None, None] * distances).masked_fill(distances < 0, -math.inf).to(self.q.dtype)

    def backends(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[Contender]:
        """A mask of 16 bits rounds the distances, so torch's results cannot be checked."""
        return [replace(_with_a_mask(q, k, v, lambda: self.as_a_mask), work=self.work)]


class SlopedBackward(Backward):
    forward_kind = Sloped


def _with_a_mask(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Callable[[], torch.Tensor]) -> Contender:
    query, key, value = (tensor.transpose(1, 2) for tensor in (q, k, v))

    def run() -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask()).transpose(1, 2)

    setting = partial(sdpa_kernel, SDPBackend.EFFICIENT_ATTENTION)
    return Contender("torch", run, setting, absent=NO_CPU_PATH if q.is_cpu else "")


def biases(scale: Scale, quick: bool) -> Iterator[Entry]:
    short, usual, _ = scale.lengths
    yield Entry(f"d=128 alibi {usual} forward", partial(Sloped, 128, True, usual, scale))
    yield Entry(f"d=128 alibi {usual} backward", partial(SlopedBackward, 128, True, usual, scale))
    yield Entry(f"d=64 learned {short} forward", partial(Biased, 64, False, short, scale))
    yield Entry(f"d=64 learned {short} backward", partial(BiasedBackward, 64, False, short, scale))
