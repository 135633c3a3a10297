"""A user's own score function, span and block mask, beside the same in FlexAttention."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import turnout as tn
from turnout.kernels.attention.sparsity import BLOCK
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
HOOKS |= {"blocks": HOOKS["prefix"], "alibi-blocks": HOOKS["alibi"]}  # the same, with a block mask on our side too
KERNELS = {"alibi": "alibi", "prefix": "prefix", "blocks": "in_prefix", "alibi-blocks": "alibi_earlier"}
TABLES = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")


def block_mask_of(seen: Callable[..., Any], length: int, device: torch.device) -> BlockMask:
    """Later queries see more keys, so two corners of a block tell whether it is hidden, partial or whole."""
    first = torch.arange(0, length, BLOCK, device=device)
    last = first + BLOCK - 1
    is_whole = seen(0, 0, first[:, None], last)
    is_partial = seen(0, 0, last[:, None], first) & ~is_whole
    lists = []
    for is_listed in (is_partial[None, None], is_whole[None, None]):
        lists += [is_listed.sum(-1).int(), (~is_listed).int().argsort(stable=True).int()]
    counts, indices, whole_counts, whole_indices = lists
    return BlockMask.from_kv_blocks(
        counts, indices, whole_counts, whole_indices, mask_mod=seen, seq_lengths=(length, length)
    )


class Custom(Attention):
    """Each counts as causal."""

    def __init__(self, d: int, hook: str, length: int, scale: Scale = FULL) -> None:
        super().__init__(d, True, length, scale)
        self.scale, self.hook, self.outputs = scale, hook, [self.out]
        self.scored, self.seen = HOOKS[hook]

    @cached_property
    def block_mask(self) -> BlockMask:
        return block_mask_of(self.seen, self.q.shape[1], self.q.device)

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
        tables = {name: getattr(self.block_mask, name) for name in TABLES if self.hook.endswith("blocks")}
        kernel = kernels[f"attention_{KERNELS[self.hook]}"]
        return on_branch(branch, partial(kernel, *arguments, right=right, **tables))

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        blocks = self.block_mask
        q, k, v = (tensor.transpose(1, 2) for tensor in (self.q, self.k, self.v))
        flex = compiled("Flex", flex_attention, lambda f: f(q, k, v, self.scored, blocks).transpose(1, 2), self.scale)
        if self.scale.device == "cpu" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
            flex = dataclasses.replace(flex, absent="its CPU path needs AVX2")
        return [flex]


def customs(scale: Scale, quick: bool) -> Iterator[Entry]:
    sizes = itertools.product((64, 128), HOOKS, scale.custom_lengths)
    for d, hook, length in [(128, "alibi", scale.custom_lengths[0])] if quick else sizes:
        yield Entry(f"d={d} {hook} {length}", partial(Custom, d, hook, length, scale))
