"""Attention's axes beside the plain variant, and decoding beside a copy and torch's backends."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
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
PAGES = (0, 16, 256)
GROUP, HEAD_SIZE = 4, 128  # in decoding: the query heads that share a KV head, and their size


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
    """One axis on, at the plain benchmark's size. Its work is that of the blocks which its mask leaves."""

    def __init__(self, scale: Scale, target: float, d: int, how: str, **options: Any) -> None:
        self.scale, self.target, self.how, self.options = scale, target, how, options
        self.outputs: list[torch.Tensor] = []
        self.plain = plain = Attention(d, False, scale.feature_length // (4 if how == "varlen" else 1), scale)
        self.q, self.k, self.v = plain.q, plain.k, plain.v
        if options.get("pack_gqa"):
            self.k, self.v = (x[:, :, : max(x.shape[2] // 4, 1)] for x in (self.k, self.v))
        if how.startswith("fp8"):
            self.q, self.k, self.v, self.tolerance = self.q.to(FP8), self.k.to(FP8), self.v.to(FP8), 0.04
        if how == "fp8 columns":
            self.v = self.v.transpose(1, 3).contiguous().transpose(1, 3)
        batch, length, heads, _ = self.q.shape
        shares = list(itertools.accumulate(SHARES if how == "varlen" else [1] * batch, initial=0))
        self.starts = [batch * length * share // shares[-1] for share in shares]
        blocks = sum(
            int(torch.nn.functional.max_pool2d(self.seen(end - start).float()[None], BLOCK, ceil_mode=True).sum())
            for start, end in itertools.pairwise(self.starts)
        )
        self.work = 4.0 * blocks * BLOCK**2 * heads * d

    def seen(self, length: int) -> torch.Tensor:
        seen = torch.ones((length, length), dtype=torch.bool, device=self.q.device)
        if "window_size" in self.options:
            return seen.tril(self.options["window_size"][1]).triu(-self.options["window_size"][0])
        chunks: torch.Tensor = seen[0].cumsum(0).sub(1) // self.options.get("attention_chunk", length)
        return chunks[:, None] == chunks

    def exact(self) -> list[torch.Tensor]:
        tensors, cap = [x.flatten(0, 1) for x in (self.q, self.k, self.v)], self.options.get("softcap", 0)
        parts = [
            _exact(*(x[start:end] for x in tensors), self.seen(end - start), cap)  # type: ignore[call-arg, arg-type]
            for start, end in itertools.pairwise(self.starts)
        ]
        return [torch.cat(parts) if self.how == "varlen" else torch.cat(parts).view(self.q.shape)]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        q, k, v, plain, options = self.q, self.k, self.v, self.plain, dict(self.options)
        if self.how == "varlen":
            starts = self.scale.ints(self.starts)
            packed: Any = [*(x.flatten(0, 1) for x in (q, k, v)), starts, starts, None, None]
            return on_branch(branch, partial(ops.flash_attn_varlen_func, *packed))
        if self.how == "cluster":
            self.outputs = [plain.out]
            return on_branch(
                branch, partial(kernels["attention"], q, k, v, plain.out, plain.lse, plain.softmax_scale, cluster=True)
            )
        if self.how == "append":  # The tables turn by no angle, which takes as long as any other.
            cos = torch.ones((q.shape[1], q.shape[3] // 2), dtype=q.dtype, device=q.device)
            empty = self.scale.ints([0] * len(q))
            options = {"k": k, "v": v, "rotary_cos": cos, "rotary_sin": cos * 0, "cache_seqlens": empty}
            return on_branch(branch, partial(ops.flash_attn_with_kvcache, q, k * 0, v * 0, num_splits=1, **options))
        if self.how == "paged":
            cache = _in_pages(k, v, options["page"], self.scale)
            return on_branch(branch, partial(ops.flash_attn_with_kvcache, q, num_splits=1, **cache))
        return on_branch(branch, partial(ops.flash_attn_func, q, k, v, **options))

    def peers(self, kernels: Mapping[str, tn.Kernel]) -> list[Contender]:
        plain = self.plain.ours(kernels, "sm90")
        return [dataclasses.replace(plain, name="plain", rivals=("sm90",), target=self.target, work=self.plain.work)]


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

    def peers(self, kernels: Mapping[str, tn.Kernel]) -> list[Contender]:
        copy = copy_of_memory(self.scale, 0.95 if self.k.nbytes + self.v.nbytes > PAST_CACHES else 0)
        return [dataclasses.replace(peer, rivals=("sm90",)) for peer in (copy, *torch_backends(self.q, self.k, self.v))]


def features(scale: Scale, quick: bool) -> Iterator[Entry]:
    def entry(name: str, target: float = 0, d: int = 128, how: str = "", **options: Any) -> Entry:
        return Entry(f"d={d} {name}", partial(Feature, scale, target, d, how, **options))

    yield entry("softcap", 0.85, softcap=30.0)
    if quick:
        return
    yield entry("window", 0.85, window_size=(scale.feature_length // 2, 0))
    yield entry("chunks", 0.85, attention_chunk=scale.feature_length // 2)
    yield entry("varlen", 0.85, how="varlen")
    for d in (128, 256):
        yield entry("FP8", 1.5, d, how="fp8")
        yield entry("FP8, v_colmajor", 1.5, d, how="fp8 columns")
    for page in PAGES[1:]:
        yield entry(f"pages of {page}", how="paged", page=page)
    yield entry("append_kv", how="append")
    yield entry("2 splits", num_splits=2)
    yield entry("pack_gqa", pack_gqa=True)
    yield entry("cluster", how="cluster")


def decodings(scale: Scale, quick: bool) -> Iterator[Entry]:
    batches, lengths = (sizes[1:2] if quick else sizes for sizes in (scale.batches, scale.cache_lengths))
    for batch, length, page in itertools.product(batches, lengths, PAGES):
        yield Entry(
            f"{batch}x{length}" + f" pages of {page}" * bool(page), partial(Decoding, batch, length, page, scale)
        )
