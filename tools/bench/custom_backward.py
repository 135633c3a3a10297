"""The backward pass of a user's score function, span and block mask, beside FlexAttention's."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import turnout as tn
from turnout.ops.attention.working_memory import working_memory
from turnout.tools.bench.contenders import NO_CPU_PATH, Contender, compiled, on_branch
from turnout.tools.bench.custom import HOOKS, block_mask_of
from turnout.tools.bench.problems import Attention, Entry
from turnout.tools.bench.scale import Scale
from turnout.tools.bench.training import Backward

# For each case, the forward table's functions that it computes. "blocks" gives the prefix mask as a block mask.
CASES = {"alibi": "alibi", "prefix": "prefix", "blocks": "prefix"}
TABLES = ("q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices")


class _Forward(Attention):
    """Each counts as causal."""

    def __init__(self, d: int, case: str, length: int, scale: Scale) -> None:
        super().__init__(d, False, length, scale)
        self.scale, self.length, self.work = scale, length, self.work / 2
        self.scored, self.seen = HOOKS[CASES[case]]

    def changed(self, scores: torch.Tensor, head: int) -> torch.Tensor:
        key = torch.arange(self.length, device=scores.device)
        changed: torch.Tensor = self.scored(scores, 0, head, key[:, None], key)
        return changed.masked_fill(~self.seen(0, 0, key[:, None], key), -math.inf)

    @cached_property
    def block_mask(self) -> BlockMask:
        return block_mask_of(self.seen, self.length, self.q.device)

    def backends(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[Contender]:
        by_head = [x.transpose(1, 2) for x in (q, k, v)]
        flex = compiled(
            "Flex", flex_attention, lambda f: f(*by_head, self.scored, self.block_mask).transpose(1, 2), self.scale
        )
        return [replace(flex, absent=NO_CPU_PATH if q.is_cpu else "")]


class CustomBackward(Backward):
    forward: _Forward

    def __init__(self, d: int, case: str, length: int, scale: Scale) -> None:
        self.case = case
        self.start_from(_Forward(d, case, length, scale), scale)

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        forward, is_sparse = self.forward, self.case == "blocks"
        right = 0 if self.case == "alibi" else -1
        keywords = working_memory(
            forward.q, forward.k, right=right, has_span=self.case == "prefix", is_sparse=is_sparse
        )
        if is_sparse:
            keywords |= {name: getattr(forward.block_mask, name) for name in TABLES}
        kernel = kernels["attention_backward_" + ("in_prefix" if is_sparse else self.case)]
        arguments = (*self.inputs, *forward.outputs, self.dout, *self.outputs)
        return on_branch(branch, partial(kernel, *arguments, scale=forward.softmax_scale, right=right, **keywords))


def custom_backwards(scale: Scale, quick: bool) -> Iterator[Entry]:
    for d, case, length in [] if quick else itertools.product((64, 128), CASES, scale.custom_lengths):
        yield Entry(f"d={d} {case} {length}", partial(CustomBackward, d, case, length, scale))
