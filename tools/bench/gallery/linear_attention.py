"""Gated linear attention's forward pass, with 16 heads of 128 channels."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.gallery.linear_attention import linear_attention
from turnout.tools.bench.contenders import Contender
from turnout.tools.bench.gallery.exhibit import Counted, Exhibit, Launch, configurations
from turnout.tools.bench.scale import Scale


def token_by_token(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    """The recurrence as it is defined, in float64."""
    q, k, v, gates = (tensor.double() for tensor in (q, k, v, gates))
    state, out = q.new_zeros(*q.shape[:2], q.shape[3], v.shape[3]), torch.empty_like(v)
    for t in range(q.shape[2]):
        state = gates[:, :, t, None, None].exp() * state + k[:, :, t, :, None] * v[:, :, t, None]
        out[:, :, t] = (q[:, :, t, None] @ state)[:, :, 0]
    return out


def in_chunks(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, gates: torch.Tensor, size: int) -> torch.Tensor:
    """All chunks at once, but for the passing of the state."""
    q, k, v, gates = (torch.unflatten(tensor, 2, (-1, size)) for tensor in (q, k, v, gates))
    decay = gates.cumsum(-1)[..., None]
    whole = decay[..., -1:, :]
    gains = k.mT @ (v * (whole - decay).exp()).to(v.dtype)
    states = torch.zeros_like(gains, dtype=torch.float32)
    for c in range(1, q.shape[2]):
        states[:, :, c] = states[:, :, c - 1] * whole[:, :, c - 1].exp() + gains[:, :, c - 1]
    scores = (q @ k.mT * (decay - decay.mT).exp()).tril()
    return (scores.to(v.dtype) @ v + q @ states.to(q.dtype) * decay.exp()).flatten(2, 3).to(v.dtype)


class LinearAttention(Exhibit):
    """Its work is one pass over its tensors."""

    title = "gated linear attention"
    variants: ClassVar = {linear_attention: {"d": 128}}
    counted = (Counted(linear_attention, "linear_attention_kernel", "products"),)
    tried = configurations(warps=(4, 8), stages=(2, 3))
    tolerance = 6e-3  # The scores and the state are rounded to bf16, as well as the output.

    def __init__(self, scale: Scale) -> None:
        super().__init__(scale)
        shape = scale.choose((8, 16, 4096, 128), small=(1, 1, 128, 128))
        q, k, v, self.out = (scale.randn(*shape) for _ in range(4))
        gates = torch.nn.functional.logsigmoid(torch.randn(shape[:3], device=scale.device)) / 16
        self.inputs = (q, k, v, gates)
        self.work, self.outputs = 1000.0 * (4 * q.nbytes + gates.nbytes), [self.out]

    def exact(self) -> list[torch.Tensor]:
        return [token_by_token(*self.inputs)]

    def run(self, kernels: Mapping[str, tn.Kernel]) -> None:
        kernels["linear_attention"](*self.inputs, self.out)

    def in_triton(self, peer: Any, launch: Launch, branch: Branch) -> None:
        peer.linear_attention(launch, *self.inputs, self.out, *self.tile(linear_attention, branch))

    def in_torch(self) -> Contender:
        return self.eager(lambda: in_chunks(*self.inputs, size=128))
