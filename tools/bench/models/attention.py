"""The models' attention: causal, with grouped heads, and perhaps in a window. The peers are torch's fused backends."""

import dataclasses
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch

import turnout as tn
from turnout import ops
from turnout.tools.bench.contenders import NO_CPU_PATH, Contender, copy_of_memory, on_branch, torch_backends
from turnout.tools.bench.models import shapes
from turnout.tools.bench.models.shapes import Lengths, Transformer
from turnout.tools.bench.problems import PAST_CACHES, Entry
from turnout.tools.bench.scale import Scale

PAGE = 256  # keys


def _exact(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, window: int) -> torch.Tensor:
    """One head of one sequence, in float64. The last query is level with the last key."""
    behind = torch.arange(len(k) - len(q), len(k), device=q.device)[:, None] - torch.arange(len(k), device=q.device)
    hidden = (behind < 0) | (behind >= (window or len(k)))
    scores = q.double() @ k.double().T * q.shape[1] ** -0.5
    return torch.softmax(scores.masked_fill(hidden, -math.inf), -1) @ v.double()


def _starts(lengths: Lengths) -> list[int]:
    return list(itertools.accumulate(lengths, initial=0))


def _window_size(window: int) -> tuple[int, int]:
    return window - 1 if window else -1, 0


def _packed_peer(
    inputs: tuple[torch.Tensor, ...], queries: Lengths, keys: Lengths, window: int, scale: Scale
) -> Contender:
    """torch's FlashAttention-2 for sequences that lie end to end. Its other backends take no windows or lengths."""
    from torch.nn.attention.varlen import varlen_attn  # It loads torch's compiler, which takes seconds.

    q, k, v = (x.flatten(0, -3) for x in inputs)
    options: dict[str, Any] = {"window_size": _window_size(window)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # Earlier releases of torch need not be told.
        options["enable_gqa"] = True
    arguments = (q, k, v, scale.ints(_starts(queries)), scale.ints(_starts(keys)), max(queries), max(keys))

    def run() -> torch.Tensor:
        out: Any = varlen_attn(*arguments, **options)
        return out.view(inputs[0].shape)  # type: ignore[no-any-return]

    return Contender("FA2", run, absent=NO_CPU_PATH if scale.device == "cpu" else "")


def shuffled_pages(lengths: Lengths, room: int, page_size: int) -> tuple[torch.Tensor, int]:
    """A table that deals pages out at random to sequences of these lengths, and how many pages that takes."""
    counts = [math.ceil(length / page_size) for length in lengths]
    table = torch.zeros(len(lengths), room // page_size)
    for row, pages in zip(table, torch.split(torch.randperm(sum(counts)), counts)):
        row[: len(pages)] = pages
    return table, sum(counts)


def _rehearsed(model: Transformer) -> Transformer:
    return model._replace(heads=2, kv_heads=1)


class Forward:
    """Sequences of one length are a batch, and others lie end to end. Its work is that of the scores that are seen."""

    def __init__(self, model: Transformer, lengths: Lengths, window: int, scale: Scale) -> None:
        if scale.is_small:
            model, lengths, window = _rehearsed(model), shapes.shortened(lengths, 72), window // 32
        self.scale, self.lengths, self.window = scale, lengths, window
        self.is_batch = len(set(lengths)) == 1
        tokens = (len(lengths), lengths[0]) if self.is_batch else (sum(lengths),)
        d, dv = model.head_size, model.value_size or model.head_size
        head_shapes = (model.heads, d), (model.kv_heads, d), (model.kv_heads, dv)
        self.inputs = tuple(scale.randn(*tokens, *head_shape) for head_shape in head_shapes)
        self.out_shape = (*tokens, model.heads, dv)
        self.starts = scale.ints(_starts(lengths))
        seen = sum(min(query + 1, window or length) for length in lengths for query in range(length))
        self.work = 2.0 * seen * model.heads * (d + dv)
        self.bytes_in_use = sum(x.nbytes for x in self.inputs) + self.inputs[0].nbytes * dv // d
        self.outputs: list[torch.Tensor] = []

    def heads(self) -> Iterator[tuple[tuple[slice, int], tuple[slice, int]]]:
        """Where each head of each sequence lies among all the tokens: in q, and in k and v."""
        heads, kv_heads = (x.shape[-2] for x in self.inputs[:2])
        for (start, end), head in itertools.product(itertools.pairwise(_starts(self.lengths)), range(heads)):
            yield (slice(start, end), head), (slice(start, end), head * kv_heads // heads)

    def exact(self) -> list[torch.Tensor]:
        q, k, v = (x.flatten(0, -3) for x in self.inputs)
        out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=torch.float64)
        for own, shared in self.heads():
            out[own] = _exact(q[own], k[shared], v[shared], self.window)
        return [out.view(self.out_shape)]

    def call(self, **options: Any) -> Any:
        options |= {"causal": True, "window_size": _window_size(self.window)}
        q, k, v = self.inputs
        if self.is_batch:
            return ops.flash_attn_func(q, k, v, **options)
        longest = max(self.lengths)
        return ops.flash_attn_varlen_func(q, k, v, self.starts, self.starts, longest, longest, **options)

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        return on_branch(branch, self.call)

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        if self.is_batch and not self.window:
            q, k, v = self.inputs
            return torch_backends(q, k, v, causal=True)
        return [_packed_peer(self.inputs, self.lengths, self.lengths, self.window, self.scale)]


class Backward(Forward):
    """By autograd. Its work is five matrix products, however many a contender takes."""

    tolerance = 6e-3

    def __init__(self, model: Transformer, lengths: Lengths, window: int, scale: Scale) -> None:
        super().__init__(model, lengths, window, scale)
        self.dout = scale.randn(*self.out_shape)
        self.inputs = tuple(x.requires_grad_() for x in self.inputs)
        d, dv = self.inputs[0].shape[-1], self.out_shape[-1]
        self.work *= (3 * d + 2 * dv) / (d + dv)
        self.bytes_in_use *= 2  # Each of the four tensors has its gradient.

    def exact(self) -> list[torch.Tensor]:
        *inputs, dout = (x.detach().flatten(0, -3) for x in (*self.inputs, self.dout))
        totals = [torch.zeros_like(x, dtype=torch.float64) for x in inputs]
        for own, shared in self.heads():
            places = (own, shared, shared)
            q, k, v = (x[place].double().requires_grad_() for x, place in zip(inputs, places))
            gradients = torch.autograd.grad(_exact(q, k, v, self.window), (q, k, v), dout[own].double())
            for total, place, gradient in zip(totals, places, gradients):
                total[place] += gradient
        return [total.view(x.shape) for total, x in zip(totals, self.inputs)]

    def differentiated(self, contender: Contender) -> Contender:
        forward = cache(contender.run)  # It runs once, in the check.

        def run(**options: Any) -> tuple[torch.Tensor, ...]:
            out: Any = forward(**options)
            return torch.autograd.grad(out, self.inputs, self.dout, retain_graph=True)

        return dataclasses.replace(contender, run=run, prepare=forward)

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        return self.differentiated(super().ours(kernels, branch))

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        return [self.differentiated(peer) for peer in super().peers(kernels, branch)]


class Decoding:
    """One query for each sequence, over a cache with far more room than is in use. Its work is the keys that are seen.

    A paged cache has only the pages in use, shuffled, and its room is that of the table.
    """

    def __init__(self, model: Transformer, lengths: Lengths, window: int, is_paged: bool, scale: Scale) -> None:
        room = shapes.CACHE_ROOM
        if scale.is_small:
            model, lengths, window, room = _rehearsed(model), shapes.shortened(lengths, 600), window // 8, 1024
        self.scale, self.lengths, self.window = scale, lengths, window
        self.seen = tuple(min(length, window or length) for length in lengths)
        self.q = scale.randn(len(lengths), 1, model.heads, model.head_size)
        self.options = {"cache_seqlens": scale.ints(list(lengths))}
        rows = (len(lengths), room)
        if is_paged:
            table, pages = shuffled_pages(lengths, room, PAGE)
            self.options["page_table"], rows = scale.ints(table), (pages, PAGE)
        self.k, self.v = scale.randn(2, *rows, model.kv_heads, model.head_size)
        self.work = 2000.0 * (sum(self.seen) * self.k[0, 0].nbytes + self.q.nbytes)
        self.outputs: list[torch.Tensor] = []

    def visible(self, cache: torch.Tensor) -> list[torch.Tensor]:
        """What each sequence's query sees of k or of v."""
        table, found = self.options.get("page_table"), []
        for number, (length, seen) in enumerate(zip(self.lengths, self.seen)):
            whole = cache[number] if table is None else cache[table[number, : math.ceil(length / PAGE)]].flatten(0, 1)
            found.append(whole[length - seen : length])
        return found

    def exact(self) -> list[torch.Tensor]:
        out, group = self.q.double(), self.q.shape[2] // self.k.shape[2]
        for sequence, k, v in zip(out, self.visible(self.k), self.visible(self.v)):
            for head in range(out.shape[2]):
                sequence[:, head] = _exact(sequence[:, head], k[:, head // group], v[:, head // group], window=0)
        return [out]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        options: dict[str, Any] = {"causal": True, "window_size": _window_size(self.window), **self.options}
        return on_branch(branch, partial(ops.flash_attn_with_kvcache, self.q, self.k, self.v, **options))

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        """torch's are given just the keys that are seen, with no pages."""
        k, v = torch.cat(self.visible(self.k)), torch.cat(self.visible(self.v))
        if len(set(self.seen)) == 1:
            batch_shape = (len(self.q), -1, *k.shape[1:])
            libraries = torch_backends(self.q, k.view(batch_shape), v.view(batch_shape))
        else:
            libraries = [_packed_peer((self.q, k, v), (1,) * len(self.q), self.seen, 0, self.scale)]
        copy = copy_of_memory(self.scale, branch, 0.95 if k.nbytes + v.nbytes > PAST_CACHES else 0)
        return [copy, *(dataclasses.replace(peer, rivals=(branch,)) for peer in libraries)]


def _layers(batches: Mapping[str, Lengths]) -> Iterator[tuple[str, Transformer, Lengths, int]]:
    """Each batch in each model's global layers, and in its local ones: a title, the model, the lengths and a window."""
    for model, (name, lengths) in itertools.product(shapes.TRANSFORMERS, batches.items()):
        yield f"{model.name} {name}", model, lengths, 0
        if model.window:
            yield f"{model.name} {name} window", model, lengths, model.window


def _entries(kind: Callable[..., Forward], batches: Mapping[str, Lengths], scale: Scale) -> Iterator[Entry]:
    for title, *arguments in _layers(batches):
        yield Entry(title, partial(kind, *arguments, scale))


forwards = partial(_entries, Forward, shapes.PREFILL | shapes.TRAINING)
backwards = partial(_entries, Backward, shapes.TRAINING)


def decodings(scale: Scale) -> Iterator[Entry]:
    for title, model, lengths, window in _layers(shapes.DECODING):
        yield Entry(title, partial(Decoding, model, lengths, window, True, scale))
        if len(lengths) == 1:  # Many whole caches would not fit on a card.
            yield Entry(f"{title} unpaged", partial(Decoding, model, lengths, window, False, scale))
