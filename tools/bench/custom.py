"""A user's own score function and mask, beside the same in FlexAttention."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import turnout as tn
from turnout.tools.bench import hooked
from turnout.tools.bench.contenders import Contender, compiled, on_branch
from turnout.tools.bench.problems import Attention, Entry
from turnout.tools.bench.scale import FULL, Scale


# FlexAttention tells a score function from a mask by counting its parameters, so none of these may be a method.
def _plain_score(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
    return score


def _alibi_score(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
    return score + (key - query) * (hooked.SLOPE * (head + 1))


def _causal_mask(batch: Any, head: Any, query: Any, key: Any) -> Any:
    return key <= query


def _prefix_mask(batch: Any, head: Any, query: Any, key: Any) -> Any:
    return (key <= query) | (key < hooked.PREFIX)


HOOKS = {"alibi": (_alibi_score, _causal_mask), "prefix": (_plain_score, _prefix_mask)}


class Custom(Attention):
    """Each counts as causal."""

    def __init__(self, d: int, hook: str, length: int, scale: Scale = FULL) -> None:
        super().__init__(d, True, length, scale)
        self.scale, self.hook, self.outputs = scale, hook, [self.out]
        self.scored, self.seen = HOOKS[hook]

    def exact(self) -> list[torch.Tensor]:
        out, key = self.out.double(), torch.arange(self.out.shape[1], device=self.out.device)
        hidden = ~self.seen(0, 0, key[:, None], key)
        for head in range(out.shape[2]):
            q, k, v = (tensor[:, :, head].double() for tensor in (self.q, self.k, self.v))
            scores = self.scored(q * self.softmax_scale @ k.mT, 0, head, key[:, None], key)
            out[:, :, head] = scores.masked_fill_(hidden, -math.inf).softmax(-1) @ v
        return [out]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        arguments = (self.q, self.k, self.v, self.out, self.lse, self.softmax_scale)
        right = 0 if self.hook == "alibi" else -1
        return on_branch(branch, partial(kernels[f"attention_{self.hook}"], *arguments, right=right))

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        length = self.q.shape[1]
        blocks = cache(lambda: create_block_mask(self.seen, None, None, length, length, device=self.scale.device))
        q, k, v = (tensor.transpose(1, 2) for tensor in (self.q, self.k, self.v))
        flex = compiled("Flex", flex_attention, lambda f: f(q, k, v, self.scored, blocks()).transpose(1, 2), self.scale)
        if self.scale.device == "cpu" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
            flex = dataclasses.replace(flex, absent="its CPU path needs AVX2")
        return [flex]


def customs(scale: Scale, quick: bool) -> Iterator[Entry]:
    sizes = itertools.product((64, 128), HOOKS, scale.custom_lengths)
    for d, hook, length in [(128, "alibi", scale.custom_lengths[0])] if quick else sizes:
        yield Entry(f"d={d} {hook} {length}", partial(Custom, d, hook, length, scale))
