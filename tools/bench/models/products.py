"""The models' projections beside cuBLAS, and their experts beside torch's grouped GEMM."""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import ClassVar

import torch

import turnout as tn
from turnout import ops
from turnout.gallery.experts import experts
from turnout.tools.bench.contenders import Contender, on_branch
from turnout.tools.bench.gallery.experts import Experts
from turnout.tools.bench.models import shapes
from turnout.tools.bench.problems import Entry
from turnout.tools.bench.scale import Scale


class Projection:
    """a @ b, of (m, k) and (k, n), in the orders in which a linear layer has them.

    A weight has its inputs contiguous. So `a` is transposed for the weight's gradient, and `b` in the forward pass.
    """

    def __init__(self, m: int, n: int, k: int, step: str, scale: Scale) -> None:
        m, n, k = scale.choose((m, n, k), small=(min(m, 72), 40, 136))
        self.a = scale.randn(k, m).T if step == "dw" else scale.randn(m, k)
        self.b = scale.randn(k, n) if step in ("dx", "dw") else scale.randn(n, k).T
        self.bytes_in_use = 2 * (m * k + k * n + m * n)
        self.work = 1000.0 * self.bytes_in_use if step == "decoding" else 2.0 * m * n * k
        self.outputs: list[torch.Tensor] = []

    def exact(self) -> list[torch.Tensor]:
        return [self.a.double() @ self.b.double()]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        return on_branch(branch, partial(ops.matmul, self.a, self.b))

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        return [Contender("cuBLAS", partial(torch.mm, self.a, self.b))]


class Batch(Projection):
    """As many products as `count`, each with a weight of its own."""

    def __init__(self, count: int, m: int, n: int, k: int, scale: Scale) -> None:
        count, m, n, k = scale.choose((count, m, n, k), small=(2, min(m, 72), 40, 136))
        self.a, self.b = scale.randn(count, m, k), scale.randn(count, n, k).mT
        self.bytes_in_use = 2 * count * (m * k + k * n + m * n)
        self.work = 2.0 * count * m * n * k
        self.outputs = []

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        return [Contender("cuBLAS", partial(torch.bmm, self.a, self.b))]


class ModelExperts(Experts):
    """The gallery's kernel, which also routes the tokens and sums their results."""

    variants: ClassVar = {experts: {"experts": 128, "top": 8, "few": False}}

    def __init__(self, model: shapes.Transformer, tokens: int, n: int, k: int, scale: Scale) -> None:
        assert (model.experts, model.top) == (self.variants[experts]["experts"], self.variants[experts]["top"])
        super().__init__(scale, sizes=(tokens, n, k))

    @classmethod
    def name(cls) -> str:
        return Experts.name()

    def in_torch(self) -> Contender:
        return self.eager(self.grouped)

    def grouped(self) -> torch.Tensor:
        """Sorts the tokens by expert, for one call of torch's grouped GEMM."""
        best, chosen = self.logits.topk(self.variants[experts]["top"])
        by_expert, order = chosen.flatten().sort()
        every_expert = torch.arange(len(self.w), device=order.device)
        ends = torch.searchsorted(by_expert, every_expert, right=True, out_int32=True)
        tokens, gates = order // chosen.shape[1], best.softmax(1).flatten()[order]
        products = torch.nn.functional.grouped_mm(self.x[tokens], self.w.mT, offs=ends)
        return torch.zeros_like(self.y).index_add_(0, tokens, products * gates[:, None])


class DecodingExperts(ModelExperts):
    few = True
    variants: ClassVar = {experts: ModelExperts.variants[experts] | {"few": few}}


def _entry(title: str, m: int, n: int, k: int, step: str, scale: Scale) -> Entry:
    return Entry(f"{title} {m}x{n}x{k}", partial(Projection, m, n, k, step, scale))


def gemms(scale: Scale) -> Iterator[Entry]:
    trained = shapes.TRAINING_TOKENS
    for model in shapes.MODELS:
        for name, (n, k) in model.projections().items():
            title = f"{model.name} {name}"
            for tokens in (*shapes.PREFILL_TOKENS, trained):
                yield _entry(title, tokens, n, k, "forward", scale)
            yield _entry(f"{title} dx", trained, k, n, "dx", scale)
            yield _entry(f"{title} dw", n, k, trained, "dw", scale)
        yield _entry(f"{model.name} logits", trained // 4, model.vocabulary, model.hidden, "forward", scale)


def skinnies(scale: Scale) -> Iterator[Entry]:
    for model in shapes.MODELS:
        projections = model.projections() | {"logits": (model.vocabulary, model.hidden)}
        for (name, (n, k)), batch in itertools.product(projections.items(), shapes.DECODING_BATCHES):
            yield _entry(f"{model.name} {name}", batch, n, k, "decoding", scale)


def batches(scale: Scale) -> Iterator[Entry]:
    """Experts that each get an equal share of the tokens, and each head's product of queries and keys."""
    sizes = {}
    for model in (each for each in shapes.TRANSFORMERS if each.experts):
        for name, (n, k) in model.mlp_projections().items():
            for tokens in (shapes.DECODING_BATCHES[-1], shapes.TRAINING_TOKENS):
                share = tokens * model.top // model.experts
                sizes[f"{model.name} {name} {tokens}"] = (model.experts, share, n, k)
    model, length = shapes.TRANSFORMERS[0], shapes.PREFILL_TOKENS[-1]
    sizes[f"{model.name} scores {length}"] = (model.heads, length, length, model.head_size)
    for title, size in sizes.items():
        yield Entry(f"{title} {'x'.join(map(str, size))}", partial(Batch, *size, scale))


def mixtures(scale: Scale) -> Iterator[Entry]:
    counts = (*shapes.DECODING_BATCHES, shapes.PREFILL_TOKENS[-1], shapes.TRAINING_TOKENS)
    for model in (each for each in shapes.TRANSFORMERS if each.experts):
        for (name, (n, k)), tokens in itertools.product(model.mlp_projections().items(), counts):
            kind = DecodingExperts if tokens in shapes.DECODING_BATCHES else ModelExperts
            yield Entry(f"{model.name} {name} {tokens}x{n}x{k}", partial(kind, model, tokens, n, k, scale))
