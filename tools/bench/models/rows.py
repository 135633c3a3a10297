"""The models' norms, forward and backward, and the softmax over their vocabularies."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.nn import functional

import turnout as tn
from turnout import ops
from turnout.tools.bench.contenders import Contender, compiled, copy_of_memory, on_branch
from turnout.tools.bench.models import shapes
from turnout.tools.bench.problems import PAST_CACHES, Entry
from turnout.tools.bench.scale import Scale
from turnout.tools.bench.streaming import EPS, Rows

NORMED_TOKENS = 4 * shapes.TRAINING_TOKENS  # so that the wider models' rows are past the caches
SCORED_TOKENS = 2048


class Backward:
    """A function's gradients, by autograd. Its work is one pass over dy, the inputs and their gradients."""

    tolerance = 6e-3

    def __init__(
        self,
        scale: Scale,
        function: Callable[..., Any],
        plain: Callable[..., Any],
        inputs: Sequence[torch.Tensor],
        dy: torch.Tensor,
    ) -> None:
        self.scale, self.function, self.plain, self.dy = scale, function, plain, dy
        self.inputs = tuple(each.detach().requires_grad_() for each in inputs)
        self.work = 1000.0 * (dy.nbytes + 2 * sum(each.nbytes for each in inputs))
        self.outputs: list[torch.Tensor] = []

    def exact(self) -> list[torch.Tensor]:
        inputs = [each.detach().double().requires_grad_() for each in self.inputs]
        return list(torch.autograd.grad(self.plain(*inputs), inputs, self.dy.double()))

    def differentiated(self, contender: Contender) -> Contender:
        forward: Callable[[], Any] = cache(contender.run)  # It runs once, in the check.

        def run() -> tuple[torch.Tensor, ...]:
            return torch.autograd.grad(forward(), self.inputs, self.dy, retain_graph=True)

        return dataclasses.replace(contender, run=run, prepare=forward)

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        return self.differentiated(on_branch(branch, partial(self.function, *self.inputs)))

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        forward = compiled("compile", self.plain, lambda function: function(*self.inputs), self.scale)
        # A compiled backward pass that reuses the forward pass's buffers could run only once.
        keeping_buffers = partial(torch._functorch.config.patch, donated_buffer=False)
        in_torch = dataclasses.replace(self.differentiated(forward), setting=keeping_buffers, rivals=(branch,))
        return [copy_of_memory(self.scale, branch, 0.95 if self.dy.nbytes > PAST_CACHES else 0), in_torch]


def _in_torch(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, weight.shape, weight, EPS)


def _norm_backward(m: int, n: int, scale: Scale) -> Backward:
    inputs = [scale.randn(m, n), scale.randn(n)]
    return Backward(scale, partial(ops.rms_norm, eps=EPS), _in_torch, inputs, dy=scale.randn(m, n))


def rows(scale: Scale) -> Iterator[Entry]:
    widths: dict[int, str] = {}  # each with the first model that has it
    vocabularies: dict[int, str] = {}
    for model in shapes.MODELS:
        widths.setdefault(model.hidden, model.name)
        vocabularies.setdefault(model.vocabulary, model.name)
        if isinstance(model, shapes.Mamba):  # It has a norm after the scan too.
            widths.setdefault(model.inner, model.name)

    def entry(model: str, name: str, kind: Callable[..., Any], m: int, n: int) -> Entry:
        return Entry(f"{model} {name} {m}x{n}", partial(kind, *scale.choose((m, n), small=(min(m, 8), 4096)), scale))

    for n, name in widths.items():
        for m in (shapes.DECODING_BATCHES[-1], shapes.PREFILL_TOKENS[-1], NORMED_TOKENS):
            yield entry(name, "rms_norm", partial(Rows, "rms_norm"), m, n)
        yield entry(name, "rms_norm backward", _norm_backward, NORMED_TOKENS, n)
    for n, name in vocabularies.items():
        for m in (*shapes.DECODING_BATCHES[::2], SCORED_TOKENS):
            yield entry(name, "softmax", partial(Rows, "softmax"), m, n)
