"""Attention's axes and FP8 beside the plain variant, and decoding beside a copy and torch's backends."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

import turnout as tn
from turnout import ops
from turnout.tools.bench.contenders import Contender, copy_of_memory, on_branch, torch_backends
from turnout.tools.bench.problems import PAST_CACHES, Attention, Entry
from turnout.tools.bench.scale import Scale

FP8 = torch.float8_e4m3fn
BLOCK = 128
SHARES = (3, 9, 5, 14, 7, 2, 13, 11)  # of the tokens, for sequences of unequal length
PAGES = (0, 16, 256)  # the keys in a page; 0 for a cache that is not paged
FP8_TARGETS = {"sm90": 1.5}  # times the speed of bf16. On other branches the ratio is only shown.
GROUP, HEAD_SIZE = 4, 128  # the query heads that share a KV head, and their size


def _in_pages(k: torch.Tensor, v: torch.Tensor, page: int, scale: Scale) -> dict[str, Any]:
    """The same memory, with each sequence's pages shuffled. With no mask, the order of keys changes nothing."""
    batch, length = k.shape[:2]
    if not page:
        return {"k_cache": k, "v_cache": v}
    table = torch.cat([b * (length // page) + torch.randperm(length // page) for b in range(batch)])
    k, v = (x.view(-1, page, *x.shape[2:]) for x in (k, v))
    return {"k_cache": k, "v_cache": v, "page_table": scale.ints(table).view(batch, -1)}


def _exact(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, seen: Any = None, cap: float = 0) -> torch.Tensor:
    """One sequence of (tokens, heads, d), a head at a time."""
    out, group = q.double(), q.shape[1] // k.shape[1]
    for head in range(q.shape[1]):
        scores = out[:, head] @ k[:, head // group].double().T * q.shape[2] ** -0.5
        scores = cap * (scores / cap).tanh() if cap else scores
        scores = scores if seen is None else scores.masked_fill_(~seen, -math.inf)
        out[:, head] = scores.softmax(-1) @ v[:, head // group].double()
    return out


class Feature:
    """Attention with one option on, at the plain benchmark's size. Its work is that of the blocks that its mask leaves.

    `target` is the share of the plain variant's speed that it should reach. The options are `flash_attn_func`'s.
    """

    def __init__(self, scale: Scale, d: int, target: float = 0, length: int = 0, **options: Any) -> None:
        self.scale, self.target, self.options = scale, target, options
        self.plain = Attention(d, False, length or scale.feature_length, scale)
        self.q, self.k, self.v = self.plain.q, self.plain.k, self.plain.v
        self.outputs: list[torch.Tensor] = []
        heads = self.q.shape[2]
        blocks = sum(self.blocks_seen(end - start) for start, end in itertools.pairwise(self.starts()))
        self.work = 4.0 * blocks * BLOCK**2 * heads * d

    def starts(self) -> list[int]:
        """Where each sequence starts among the whole batch's tokens, and where the last one ends."""
        batch, length = self.q.shape[:2]
        return [number * length for number in range(batch + 1)]

    def seen(self, length: int) -> torch.Tensor:
        """The mask of one sequence, as (queries, keys)."""
        if "window_size" in self.options:
            left, right = self.options["window_size"]
            return torch.ones((length, length), dtype=torch.bool, device=self.q.device).tril(right).triu(-left)
        chunks: torch.Tensor = torch.arange(length, device=self.q.device) // self.options.get("attention_chunk", length)
        return chunks[:, None] == chunks

    def blocks_seen(self, length: int) -> int:
        return int(torch.nn.functional.max_pool2d(self.seen(length).float()[None], BLOCK, ceil_mode=True).sum())

    def exact(self) -> list[torch.Tensor]:
        q, k, v = (x.flatten(0, 1) for x in (self.q, self.k, self.v))
        cap = self.options.get("softcap", 0)
        sequences = [
            _exact(q[start:end], k[start:end], v[start:end], self.seen(end - start), cap)
            for start, end in itertools.pairwise(self.starts())
        ]
        return [torch.cat(sequences).view(self.q.shape)]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        return on_branch(branch, partial(ops.flash_attn_func, self.q, self.k, self.v, **self.options))

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        plain = self.plain.ours(kernels, branch)
        return [dataclasses.replace(plain, name="plain", rivals=(branch,), target=self.target, work=self.plain.work)]


class Varlen(Feature):
    """The same tokens, as sequences of unequal length."""

    def __init__(self, scale: Scale, d: int, target: float) -> None:
        super().__init__(scale, d, target, length=scale.feature_length // 4)

    def starts(self) -> list[int]:
        tokens = self.q.shape[0] * self.q.shape[1]
        return [tokens * share // sum(SHARES) for share in itertools.accumulate(SHARES, initial=0)]

    def exact(self) -> list[torch.Tensor]:
        return [out.flatten(0, 1) for out in super().exact()]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        q, k, v = (x.flatten(0, 1) for x in (self.q, self.k, self.v))
        starts = self.scale.ints(self.starts())
        return on_branch(branch, partial(ops.flash_attn_varlen_func, q, k, v, starts, starts, None, None))


class Paged(Feature):
    def __init__(self, scale: Scale, d: int, page: int) -> None:
        super().__init__(scale, d)
        self.page = page

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        cache = _in_pages(self.k, self.v, self.page, self.scale)
        return on_branch(branch, partial(ops.flash_attn_with_kvcache, self.q, num_splits=1, **cache))


class Appended(Feature):
    """All the keys go into an empty cache. The rotary tables turn by no angle, which takes as long as any other."""

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        batch, length, _, d = self.q.shape
        cos = self.q.new_ones((length, d // 2))
        call = partial(
            ops.flash_attn_with_kvcache,
            self.q,
            torch.zeros_like(self.k),
            torch.zeros_like(self.v),
            k=self.k,
            v=self.v,
            rotary_cos=cos,
            rotary_sin=torch.zeros_like(cos),
            cache_seqlens=self.scale.ints(torch.zeros(batch)),
            num_splits=1,
        )
        return on_branch(branch, call)


class PackedHeads(Feature):
    def __init__(self, scale: Scale, d: int) -> None:
        super().__init__(scale, d, pack_gqa=True)
        kv_heads = max(self.k.shape[2] // GROUP, 1)
        self.k, self.v = self.k[:, :, :kv_heads], self.v[:, :, :kv_heads]


class Clustered(Feature):
    """No torch function picks this axis, so the kernel itself is called."""

    def __init__(self, scale: Scale, d: int) -> None:
        super().__init__(scale, d)
        self.outputs = [self.plain.out]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        arguments = (self.q, self.k, self.v, self.plain.out, self.plain.lse, self.plain.softmax_scale)
        return on_branch(branch, partial(kernels["attention"], *arguments, cluster=True))


class Fp8(Feature):
    """The plain problem in e4m3, beside the same branch in bf16."""

    tolerance = 0.04

    def __init__(self, scale: Scale, d: int, v_colmajor: bool) -> None:
        super().__init__(scale, d)
        self.q, self.k, self.v = self.q.to(FP8), self.k.to(FP8), self.v.to(FP8)
        if v_colmajor:
            self.v = self.v.transpose(1, 3).contiguous().transpose(1, 3)

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        (plain,) = super().peers(kernels, branch)
        return [dataclasses.replace(plain, name="bf16", target=FP8_TARGETS.get(branch, 0))]


class Decoding:
    """One query for each sequence, over a full cache, with `num_splits=0`."""

    def __init__(self, batch: int, length: int, page: int, scale: Scale) -> None:
        self.scale, self.page = scale, page
        self.q = scale.randn(batch, 1, GROUP * scale.kv_heads, HEAD_SIZE)
        self.k, self.v = scale.randn(2, batch, length, scale.kv_heads, HEAD_SIZE)
        self.work = 1000.0 * (self.k.nbytes + self.v.nbytes)
        self.outputs: list[torch.Tensor] = []

    def exact(self) -> list[torch.Tensor]:
        return [torch.stack(list(map(_exact, self.q, self.k, self.v)))]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        cache = _in_pages(self.k, self.v, self.page, self.scale)
        cache["cache_seqlens"] = self.scale.ints([self.k.shape[1]] * len(self.q))
        return on_branch(branch, partial(ops.flash_attn_with_kvcache, self.q, **cache))

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        past_caches = self.k.nbytes + self.v.nbytes > PAST_CACHES
        copy = copy_of_memory(self.scale, branch, 0.95 if past_caches else 0)
        return [copy, *(dataclasses.replace(peer, rivals=(branch,)) for peer in torch_backends(self.q, self.k, self.v))]


def features(scale: Scale, quick: bool) -> Iterator[Entry]:
    def entry(name: str, kind: Callable[..., Feature], **options: Any) -> Entry:
        return Entry(f"d={HEAD_SIZE} {name}", partial(kind, scale, HEAD_SIZE, **options))

    yield entry("softcap", Feature, target=0.85, softcap=30.0)
    if quick:
        return
    yield entry("window", Feature, target=0.85, window_size=(scale.feature_length // 2, 0))
    yield entry("chunks", Feature, target=0.85, attention_chunk=scale.feature_length // 2)
    yield entry("varlen", Varlen, target=0.85)
    for page in PAGES[1:]:
        yield entry(f"pages of {page}", Paged, page=page)
    yield entry("append_kv", Appended)
    yield entry("2 splits", Feature, num_splits=2)
    yield entry("pack_gqa", PackedHeads)
    yield entry("cluster", Clustered)


def fp8_attentions(scale: Scale, quick: bool) -> Iterator[Entry]:
    for d in (128,) if quick else (128, 256):
        yield Entry(f"d={d} FP8", partial(Fp8, scale, d, v_colmajor=False))
        if not quick:
            yield Entry(f"d={d} FP8, v_colmajor", partial(Fp8, scale, d, v_colmajor=True))


def decodings(scale: Scale, quick: bool) -> Iterator[Entry]:
    batches, lengths = (sizes[1:2] if quick else sizes for sizes in (scale.batches, scale.cache_lengths))
    for batch, length, page in itertools.product(batches, lengths, PAGES):
        title = f"{batch}x{length} pages of {page}" if page else f"{batch}x{length}"
        yield Entry(title, partial(Decoding, batch, length, page, scale))
