"""Attention at the head sizes of DeepSeek-V3 and Gemma 4: both passes, and decoding from a latent cache (MLA)."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import turnout as tn
from turnout import ops
from turnout.tools.bench.contenders import NO_CPU_PATH, Contender, copy_of_memory, on_branch, torch_backends
from turnout.tools.bench.models import shapes
from turnout.tools.bench.models.attention import Backward, Forward, shuffled_pages
from turnout.tools.bench.models.shapes import Lengths
from turnout.tools.bench.problems import PAST_CACHES, Entry
from turnout.tools.bench.scale import Scale

LATENT, ROTARY = 512, 64  # the channels that DeepSeek-V3 caches for each token
PAGE = 64  # keys
FEW_HEADS = 16  # With more, the tensor cores bound decoding, and a copy is no yardstick.

BATCHES = {name: shapes.TRAINING[name] for name in ("1x8192", "4x2048")}  # Neither peer takes mixed lengths.
DECODING = shapes.DECODING | {"128x4096": (4096,) * 128}


def _libraries(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[Contender]:
    """cuDNN up to head size 256. Past that torch has only its memory-efficient kernel, which takes no grouped heads."""
    if q.shape[-1] <= 256:
        return [peer for peer in torch_backends(q, k, v, causal=True) if peer.name == "cuDNN"]

    def run() -> torch.Tensor:
        ungrouped = [x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v)]
        by_head = [x.transpose(1, 2) for x in (q, *ungrouped)]
        out = torch.nn.functional.scaled_dot_product_attention(by_head[0], by_head[1], by_head[2], is_causal=True)
        return out.transpose(1, 2)

    setting = partial(sdpa_kernel, SDPBackend.EFFICIENT_ATTENTION)
    return [Contender("torch", run, setting, absent=NO_CPU_PATH if q.is_cpu else "")]


class WideForward(Forward):
    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        return _libraries(*self.inputs)


class WideBackward(Backward):
    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        return [self.differentiated(peer) for peer in _libraries(*self.inputs)]


class LatentDecoding:
    """One query for each sequence, whose heads all read one paged cache. Its work is one pass over the keys in use."""

    def __init__(self, heads: int, lengths: Lengths, scale: Scale) -> None:
        self.has_target = heads <= FEW_HEADS
        room = shapes.CACHE_ROOM
        if scale.is_small:
            heads, lengths, room = min(heads, FEW_HEADS), shapes.shortened(lengths, 300), 1024
        self.scale, self.lengths, self.used = scale, lengths, scale.ints(list(lengths))
        table, pages = shuffled_pages(lengths, room, PAGE)
        self.table = scale.ints(table)
        self.cache = scale.randn(pages, PAGE, 1, LATENT + ROTARY)
        self.queries = scale.randn(len(lengths), 1, heads, LATENT + ROTARY)
        out_bytes = self.queries[..., :LATENT].nbytes
        self.work = 1000.0 * (sum(lengths) * self.cache[0, 0].nbytes + self.queries.nbytes + out_bytes)
        self.outputs: list[torch.Tensor] = []

    def exact(self) -> list[torch.Tensor]:
        outs = []
        for query, pages, length in zip(self.queries, self.table, self.lengths):
            keys = self.cache[pages[: math.ceil(length / PAGE)]].flatten(0, 2)[:length].double()
            scores = query.double() @ keys.T * (LATENT + ROTARY) ** -0.5
            outs.append(scores.softmax(-1) @ keys[:, :LATENT])
        return [torch.stack(outs)]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        qv, q = self.queries[..., :LATENT], self.queries[..., LATENT:]
        v, k = self.cache[..., :LATENT], self.cache[..., LATENT:]
        call = partial(ops.flash_attn_with_kvcache, q, k, v, qv=qv, cache_seqlens=self.used, page_table=self.table)
        return on_branch(branch, call)

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        return [copy_of_memory(self.scale, branch, 0.9 if self.has_target and self.cache.nbytes > PAST_CACHES else 0)]


def _entries(kind: Callable[..., Forward], scale: Scale) -> Iterator[Entry]:
    for model, (name, lengths) in itertools.product((*shapes.DEEPSEEKS, shapes.GEMMA_4), BATCHES.items()):
        yield Entry(f"{model.name} {name}", partial(kind, model, lengths, 0, scale))


forwards = partial(_entries, WideForward)
backwards = partial(_entries, WideBackward)


def decodings(scale: Scale) -> Iterator[Entry]:
    for model, (name, lengths) in itertools.product(shapes.DEEPSEEKS, DECODING.items()):
        yield Entry(f"{model.name} {name}", partial(LatentDecoding, model.heads, lengths, scale))
