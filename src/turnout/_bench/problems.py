"""What is measured: each problem's tensors, its float64 answer, and the calls that solve it."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import turnout as tn
from turnout.ops._matmul import count_splits
from turnout.ops._tensors import capacity

PROJECTIONS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # n and k in Llama 3 8B
GEMMS = [*((size,) * 3 for size in (4096, 2048, 8192, 16384)), *((8192, *sizes) for sizes in PROJECTIONS)]
FEW_ROWS = (1, 16, 32, 64, 128)
HEAD_SIZES, LENGTHS = (64, 128, 256), (1024, 4096, 16384)
TOKENS, CHANNELS = 16384, 2048  # batch * length, and heads * head size
PAST_CACHES, COPIED_BYTES = 256 << 20, 1 << 30


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[], torch.Tensor | None]
    """Fills the problem's outputs, or returns a tensor of its own in place of the first."""

    setting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Entered around many calls, so that it is not timed."""

    rivals: tuple[str, ...] = ()
    """The branches that are held against it."""

    target: float = 0.97
    """The share of its speed that they should reach. With 0 the ratio is only shown."""

    work: float | None = None
    """For a yardstick that does other work than the problem's: how much. Its result is not checked."""


class Problem(Protocol):
    kernel: str  # the table that it belongs to
    title: str
    work: float  # operations, or thousandths of a byte, so that a rate is in TFLOP/s or GB/s
    outputs: list[torch.Tensor]

    def exact(self) -> list[torch.Tensor]: ...

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender: ...

    def peers(self, kernels: Mapping[str, tn.Kernel]) -> list[Contender]: ...


def on_branch(name: str, run: Callable[[], Any]) -> Contender:
    return Contender(name, run, lambda: mock.patch.dict(os.environ, TURNOUT_ARCH=name))


def torch_backends(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False) -> list[Contender]:
    views = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    options = {"is_causal": causal, "enable_gqa": q.shape[2] != k.shape[2]}

    def run() -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(*views, **options).transpose(1, 2)  # type: ignore[arg-type]

    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FA2": SDPBackend.FLASH_ATTENTION}
    return [Contender(name, run, partial(sdpa_kernel, backend)) for name, backend in backends.items()]


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def copy_of_memory(target: float) -> Contender:
    """The yardstick of what memory bounds: the bytes that a large copy reads and writes."""
    source, copy = randn(2, COPIED_BYTES // 2)
    return Contender("copy", partial(copy.copy_, source), rivals=("sm90",), target=target, work=2000.0 * COPIED_BYTES)


class Gemm:
    """c = a @ b.T, with k contiguous in both."""

    kernel = "gemm"

    def __init__(self, m: int, n: int, k: int) -> None:
        self.title, self.work = f"{m}x{n}x{k}", 2.0 * m * n * k
        self.a, self.b, self.c = randn(m, k), randn(n, k), randn(m, n)
        self.outputs = [self.c]

    def exact(self) -> list[torch.Tensor]:
        return [self.a.double() @ self.b.double().T]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        splits = count_splits(len(self.a), len(self.b), self.a.shape[1], capacity(self.c.device)[0])
        parts = self.c.new_empty((splits, *self.c.shape), dtype=torch.float32) if splits > 1 else None
        return on_branch(branch, partial(kernels["gemm"], self.a, self.b, self.c, parts))

    def peers(self, kernels: Mapping[str, tn.Kernel]) -> list[Contender]:
        return [Contender("cuBLAS", partial(torch.mm, self.a, self.b.T, out=self.c))]


class Skinny(Gemm):
    """Memory bounds it, so its work is one pass over the three matrices."""

    kernel = "skinny"

    def __init__(self, m: int, n: int, k: int) -> None:
        super().__init__(m, n, k)
        self.work = 1000.0 * (self.a.nbytes + self.b.nbytes + self.c.nbytes)


class Attention:
    """The forward pass, on tensors of (batch, length, heads, d)."""

    kernel = "attention"

    def __init__(self, d: int, causal: bool, length: int) -> None:
        batch, heads = TOKENS // length, CHANNELS // d
        self.d, self.causal, self.scale, self.mask = d, causal, d**-0.5, "causal" if causal else "none"
        self.title = f"d={d} {self.mask} {length}"
        self.work = (2.0 if causal else 4.0) * batch * heads * length**2 * d
        self.q, self.k, self.v, self.out = (randn(batch, length, heads, d) for _ in range(4))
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
        return on_branch(branch, partial(kernels["attention"], *arguments, right=0 if self.causal else -1))

    def peers(self, kernels: Mapping[str, tn.Kernel]) -> list[Contender]:
        return torch_backends(self.q, self.k, self.v, self.causal)


def gemms(quick: bool) -> Iterator[Problem]:
    """Lazily, so that the card does not hold them all."""
    return (Gemm(*sizes) for sizes in GEMMS[: 1 if quick else None])


def skinnies(quick: bool) -> Iterator[Problem]:
    return (Skinny(m, *sizes) for sizes in PROJECTIONS[: 1 if quick else None] for m in FEW_ROWS[:: 3 if quick else 1])


def attention_sizes(quick: bool, head_sizes: int = 3) -> Iterator[tuple[int, bool, int]]:
    lengths = LENGTHS[len(LENGTHS) // 2 :][:1] if quick else LENGTHS
    return itertools.product(HEAD_SIZES[:head_sizes], (False, True), lengths)


def attentions(quick: bool) -> Iterator[Problem]:
    return itertools.starmap(Attention, attention_sizes(quick))
