"""Mamba-2's scan in training and prefill, and its step in decoding, beside Mamba's own Triton kernels."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

import turnout as tn
from turnout import ops
from turnout.tools.bench.contenders import Contender, copy_of_memory, of_mamba, on_branch
from turnout.tools.bench.models import shapes
from turnout.tools.bench.problems import PAST_CACHES, Entry
from turnout.tools.bench.scale import Scale
from turnout.tools.bench.streaming import ChunkScan


class Scan(ChunkScan):
    """Sequences of one length are a batch. Others lie end to end, and `seq_idx` tells them apart."""

    def __init__(self, model: shapes.Mamba, lengths: shapes.Lengths, scale: Scale) -> None:
        heads, lengths = scale.choose((model.heads, lengths), small=(2, shapes.shortened(lengths, 70)))
        is_batch = len(set(lengths)) == 1
        sizes = (len(lengths), lengths[0], heads) if is_batch else (1, sum(lengths), heads)
        super().__init__(dataclasses.replace(scale, scan=sizes))
        self.lengths = lengths[:1] if is_batch else lengths  # of the sequences in a row
        self.seq_idx = None if is_batch else scale.ints(torch.repeat_interleave(torch.tensor(lengths)))[None]

    def exact(self) -> list[torch.Tensor]:
        results, alone = [], copy.copy(self)
        for sequence in zip(*(torch.split(each, list(self.lengths), 1) for each in (self.x, self.dt, self.B, self.C))):
            alone.x, alone.dt, alone.B, alone.C = sequence
            results += ChunkScan.exact(alone)
        return [torch.cat(results, 1)]

    def call(self, function: Callable[..., Any]) -> Any:
        return super().call(partial(function, seq_idx=self.seq_idx))


class Step:
    """A layer gives each head one dt, one A and one D. Its work is one read and one write of the state."""

    def __init__(self, model: shapes.Mamba, batch: int, scale: Scale) -> None:
        batch, heads = scale.choose((batch, model.heads), small=(min(batch, 2), 2))
        self.scale, channels = scale, (heads, model.head_size)
        self.state, self.x = scale.randn(batch, *channels, model.state_size), scale.randn(batch, *channels)
        self.B, self.C = scale.randn(2, batch, 1, model.state_size)
        self.D = scale.randn(heads, 1).expand(channels)
        # Each state decays to nothing in a step, so that every call gives the same result.
        self.dt = scale.randn(batch, heads, 1).fill_(1).expand(batch, *channels)
        self.A = torch.full((heads, 1, 1), -100.0, device=scale.device).expand(*channels, model.state_size)
        self.work = 2000.0 * (self.state.nbytes + self.x.nbytes + self.B.nbytes)
        self.outputs: list[torch.Tensor] = []

    def exact(self) -> list[torch.Tensor]:
        return [self.x.double() * ((self.B.double() * self.C).sum(-1, keepdim=True) + self.D)]

    def call(self, function: Callable[..., Any]) -> Any:
        return function(self.state, self.x, self.dt, self.A, self.B, self.C, self.D)

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        return on_branch(branch, partial(self.call, ops.selective_state_update))

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        in_triton = of_mamba("Triton", "triton.selective_state_update.selective_state_update", self.call, self.scale)
        return [in_triton, copy_of_memory(self.scale, branch, 0.95 if self.state.nbytes > PAST_CACHES else 0)]


def scans(scale: Scale) -> Iterator[Entry]:
    for model, (name, lengths) in itertools.product(shapes.MAMBAS, (shapes.PREFILL | shapes.TRAINING).items()):
        yield Entry(f"{model.name} {name}", partial(Scan, model, lengths, scale))


def steps(scale: Scale) -> Iterator[Entry]:
    for model, batch in itertools.product(shapes.MAMBAS, (*shapes.DECODING_BATCHES, 256)):
        yield Entry(f"{model.name} batch {batch}", partial(Step, model, batch, scale))
