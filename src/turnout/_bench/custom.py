"""A user's own score function and mask, beside the same in FlexAttention."""

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import turnout as tn
from turnout._bench import hooked, problems
from turnout._bench.problems import Attention, Contender, Problem, on_branch


class Custom(Attention):
    """Each counts as causal."""

    kernel = "custom"

    def __init__(self, d: int, hook: str, length: int) -> None:
        super().__init__(d, True, length)
        self.title, self.hook, self.outputs = f"d={d} {hook} {length}", hook, [self.out]

    def scored(self, score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
        return score + (key - query) * (hooked.SLOPE * (head + 1)) if self.hook == "alibi" else score

    def seen(self, batch: Any, head: Any, query: Any, key: Any) -> Any:
        return (key <= query) | (key < hooked.PREFIX) if self.hook == "prefix" else key <= query

    def exact(self) -> list[torch.Tensor]:
        out, key = self.out.double(), torch.arange(self.out.shape[1], device="cuda")
        hidden = ~self.seen(0, 0, key[:, None], key)
        for head in range(out.shape[2]):
            q, k, v = (tensor[:, :, head].double() for tensor in (self.q, self.k, self.v))
            scores = self.scored(q * self.scale @ k.mT, 0, head, key[:, None], key)
            out[:, :, head] = scores.masked_fill_(hidden, -math.inf).softmax(-1) @ v
        return [out]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        arguments = (self.q, self.k, self.v, self.out, self.lse, self.scale)
        right = 0 if self.hook == "alibi" else -1
        return on_branch(branch, partial(kernels[f"attention_{self.hook}"], *arguments, right=right))

    def peers(self, kernels: Mapping[str, tn.Kernel]) -> list[Contender]:
        torch.compiler.reset()
        compiled, length = torch.compile(flex_attention, dynamic=False), self.q.shape[1]
        blocks = cache(lambda: create_block_mask(self.seen, None, None, length, length, device="cuda"))
        q, k, v = (tensor.transpose(1, 2) for tensor in (self.q, self.k, self.v))
        return [Contender("Flex", lambda: compiled(q, k, v, self.scored, blocks()).transpose(1, 2))]


def customs(quick: bool) -> Iterator[Problem]:
    sizes = itertools.product(problems.HEAD_SIZES[:2], ("alibi", "prefix"), problems.LENGTHS[-2:])
    return itertools.starmap(Custom, list(sizes)[-4:][:1] if quick else sizes)
