"""What is measured: each problem's tensors, its float64 answer, and the calls that solve it."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import turnout as tn

GEMMS = [(2048,) * 3, (4096,) * 3, (8192,) * 3, (8192, 14336, 4096), (8192, 4096, 14336)]  # m, n, k
HEAD_SIZES, LENGTHS = (64, 128, 256), (1024, 4096, 16384)
TOKENS, CHANNELS = 16384, 2048  # batch * length, and heads * head size


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[], torch.Tensor | None]
    """Fills the problem's outputs, or returns a tensor of its own in place of the first."""

    setting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Entered around many calls, so that it is not timed."""

    rivals: tuple[str, ...] = ()
    """For a reference schedule, the branches that should match it."""


def _branch(name: str, run: Callable[[], None]) -> Contender:
    return Contender(name, run, lambda: mock.patch.dict(os.environ, TURNOUT_ARCH=name))


def _randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


class Gemm:
    """c = a @ b.T, with k contiguous in both."""

    kernel = "gemm"

    def __init__(self, m: int, n: int, k: int) -> None:
        self.title, self.flops = f"{m}x{n}x{k}", 2 * m * n * k
        self.a, self.b, self.c = _randn(m, k), _randn(n, k), _randn(m, n)
        self.outputs = [self.c]

    def exact(self) -> list[torch.Tensor]:
        return [self.a.double() @ self.b.double().T]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        return _branch(branch, partial(kernels[self.kernel], self.a, self.b, self.c))

    def libraries(self) -> list[Contender]:
        return [Contender("cuBLAS", partial(torch.mm, self.a, self.b.T, out=self.c))]


class Attention:
    """The forward pass, on tensors of (batch, length, heads, d)."""

    kernel = "attention"

    def __init__(self, d: int, causal: bool, length: int) -> None:
        batch, heads = TOKENS // length, CHANNELS // d
        self.d, self.causal, self.scale, self.mask = d, causal, d**-0.5, "causal" if causal else "none"
        self.title = f"d={d} {self.mask} {length}"
        self.flops = (2 if causal else 4) * batch * heads * length**2 * d
        self.q, self.k, self.v, self.out = (_randn(batch, length, heads, d) for _ in range(4))
        self.lse = torch.empty((batch, heads, length), dtype=torch.float32, device="cuda")
        self.outputs = [self.out, self.lse]

    def exact(self) -> list[torch.Tensor]:
        """A head at a time, since its scores alone take up to 2 GB."""
        out, lse = self.out.double(), self.lse.double()
        _, length, heads, _ = out.shape
        hidden = torch.ones((length, length), dtype=torch.bool, device="cuda").triu(1) & self.causal
        for head in range(heads):
            q, k, v = (tensor[:, :, head].double() for tensor in (self.q, self.k, self.v))
            scores = (q * self.scale @ k.mT).masked_fill_(hidden, -math.inf)
            out[:, :, head], lse[:, head] = scores.softmax(-1) @ v, scores.logsumexp(-1)
        return [out, lse]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        arguments = (self.q, self.k, self.v, self.out, self.lse, self.scale)
        return _branch(branch, partial(kernels[self.kernel], *arguments, mask=self.mask))

    def libraries(self) -> list[Contender]:
        q, k, v = (tensor.transpose(1, 2) for tensor in (self.q, self.k, self.v))

        def run() -> torch.Tensor:
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2)

        backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FA2": SDPBackend.FLASH_ATTENTION}
        return [Contender(name, run, partial(sdpa_kernel, backend)) for name, backend in backends.items()]


Problem = Gemm | Attention


def problems(kernel: str) -> Iterator[Problem]:
    """Lazily, so that the card does not hold them all."""
    if kernel == Gemm.kernel:
        return (Gemm(*sizes) for sizes in GEMMS)
    return (Attention(d, causal, length) for d in HEAD_SIZES for causal in (False, True) for length in LENGTHS)
