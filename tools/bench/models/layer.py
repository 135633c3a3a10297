"""What a Mamba layer has around its scan: the convolution and the gated norm. Memory bounds them all."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import turnout as tn
from turnout import ops
from turnout.tools.bench.contenders import Contender, copy_of_memory
from turnout.tools.bench.models import shapes
from turnout.tools.bench.models.rows import Backward
from turnout.tools.bench.problems import PAST_CACHES, Entry
from turnout.tools.bench.scale import Scale
from turnout.tools.bench.streaming import EPS, Streamed

WIDTH = 4  # of every Mamba's convolution
MODELS = (*shapes.MAMBAS, shapes.Mamba("bamba-9b", 4096, heads=128))  # Its norm has the longest group that is held.

Call = tuple[Callable[..., Any], Callable[..., Any], list[torch.Tensor]]
"""Our function, the same in plain torch, and the tensors that both take. The result is shaped like the first."""


class Forward(Streamed):
    """Beside a copy as well."""

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        target = 0.95 if self.inputs[0].nbytes > PAST_CACHES else 0
        return [copy_of_memory(self.scale, branch, target), *super().peers(kernels, branch)]


def _forward(make: Callable[[Scale], Call], scale: Scale) -> Forward:
    ours, plain, inputs = make(scale)
    return Forward(scale, ours, plain, *inputs)


def _backward(make: Callable[[Scale], Call], scale: Scale) -> Backward:
    ours, plain, inputs = make(scale)
    first = inputs[0]
    dy = scale.randn(*first.mT.shape).mT if first.stride(-2) == 1 else scale.randn(*first.shape)  # It lies as x does.
    return Backward(scale, ours, plain, inputs, dy)


def _convolved(x: Any, weight: Any, bias: Any) -> Any:
    padded = functional.pad(x, (WIDTH - 1, 0))
    return functional.silu(
        sum(weight[:, k, None] * padded[..., k : k + x.shape[2]] for k in range(WIDTH)) + bias[:, None]
    )


def _convolution(model: shapes.Mamba, lengths: shapes.Lengths, time_last: bool, scale: Scale) -> Call:
    """Mamba-2 convolves x, B and C with their channels contiguous. Mamba-1 has its time so."""
    channels, lengths = scale.choose((model.convolved, lengths), small=(16, shapes.shortened(lengths, 40)))
    is_batch = len(set(lengths)) == 1
    batch, time = (len(lengths), lengths[0]) if is_batch else (1, sum(lengths))
    x = scale.randn(batch, channels, time) if time_last else scale.randn(batch, time, channels).mT
    seq_idx = None if is_batch else scale.ints(torch.repeat_interleave(torch.tensor(lengths)))[None]

    def plain(x: Any, weight: Any, bias: Any) -> Any:
        return torch.cat([_convolved(each, weight, bias) for each in x.split(time if is_batch else lengths, 2)], 2)

    ours = partial(ops.causal_conv1d_fn, seq_idx=seq_idx, activation="silu")
    return ours, plain, [x, scale.randn(channels, WIDTH), scale.randn(channels)]


def _normalised(x: Any, z: Any, weight: Any) -> Any:
    return functional.rms_norm(x * functional.silu(z), weight.shape, weight, EPS)


def _gated_norm(model: shapes.Mamba, tokens: int, scale: Scale) -> Call:
    def ours(x: torch.Tensor, z: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return ops.rmsnorm_fn(x, weight, None, z, EPS, norm_before_gate=False)

    tokens, channels = scale.choose((tokens, model.inner), small=(4, 1024))
    return ours, _normalised, [scale.randn(tokens, channels), scale.randn(tokens, channels), scale.randn(channels)]


def _stepped(x: Any, state: Any, weight: Any, bias: Any) -> Any:
    state.copy_(torch.cat([state[..., 1:], x[..., None]], 2))
    return functional.silu((state * weight).sum(2) + bias)


def _update(model: shapes.Mamba, batch: int, scale: Scale) -> Forward:
    batch, channels = scale.choose((batch, model.convolved), small=(min(batch, 2), 16))
    x, state = scale.randn(batch, channels), scale.randn(batch, channels, WIDTH)
    state.copy_(x[..., None])  # The state is full of the new token, so that every call gives the same result.
    ours = partial(ops.causal_conv1d_update, activation="silu")
    problem = Forward(scale, ours, _stepped, x, state, scale.randn(channels, WIDTH), scale.randn(channels))
    problem.work += 1000.0 * state.nbytes  # It is written as well as read.
    return problem


def layers(scale: Scale) -> Iterator[Entry]:
    for model in MODELS:
        trained = {f"conv {name}": partial(_convolution, model, each, False) for name, each in shapes.TRAINING.items()}
        trained["conv 4x2048 time last"] = partial(_convolution, model, shapes.TRAINING["4x2048"], True)
        trained[f"gated norm {shapes.TRAINING_TOKENS}"] = partial(_gated_norm, model, shapes.TRAINING_TOKENS)
        for title, make in trained.items():
            yield Entry(f"{model.name} {title}", partial(_forward, make, scale))
            yield Entry(f"{model.name} {title} backward", partial(_backward, make, scale))
        for batch in (shapes.DECODING_BATCHES[0], 256):
            yield Entry(f"{model.name} conv update {batch}", partial(_update, model, batch, scale))
            yield Entry(
                f"{model.name} gated norm {batch}", partial(_forward, partial(_gated_norm, model, batch), scale)
            )
