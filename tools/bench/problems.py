"""What is measured: each problem's tensors, its float64 answer, and the calls that solve it."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, Protocol

import torch

import turnout as tn
from turnout.dsl.arch import Branch
from turnout.ops.gemm import working_memory
from turnout.tools.bench.contenders import Contender, on_branch, torch_backends
from turnout.tools.bench.scale import Scale

FEW_ROWS = (1, 16, 32, 64, 128)
HEAD_SIZES = (64, 128, 256)
PAST_CACHES = 256 << 20  # bytes


class Problem(Protocol):
    """One computation at one size, with its tensors."""

    work: float  # operations, or thousandths of a byte, so that a rate is in TFLOP/s or GB/s
    outputs: list[torch.Tensor]  # none, if each contender returns a result of its own

    def exact(self) -> list[torch.Tensor]:
        """The results in float64."""

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        """Turnout's call, on one branch."""

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        """Other libraries' calls, and the yardsticks that `branch` is held against."""


class Entry(NamedTuple):
    """A line of a table. Its problem is made only when its turn comes, so that the card holds one at a time."""

    title: str
    make: Callable[[], Problem]
    branches: tuple[str, ...] = tuple(map(str, Branch))  # those that can run it


class Gemm:
    """c = a @ b.T, with k contiguous in both."""

    def __init__(self, m: int, n: int, k: int, scale: Scale) -> None:
        self.work = 2.0 * m * n * k
        self.a, self.b, self.c = scale.randn(m, k), scale.randn(n, k), scale.randn(m, n)
        self.outputs = [self.c]

    def exact(self) -> list[torch.Tensor]:
        return [self.a.double() @ self.b.double().T]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        plain = on_branch(branch, partial(kernels["gemm"], self.a, self.b, self.c))
        with plain.setting():  # The working memory depends on the branch.
            return on_branch(branch, partial(plain.run, **working_memory(self.a, self.b)))

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        return [Contender("cuBLAS", partial(torch.mm, self.a, self.b.T, out=self.c))]


class Skinny(Gemm):
    """Memory bounds it, so its work is one pass over the three matrices."""

    def __init__(self, m: int, n: int, k: int, scale: Scale) -> None:
        super().__init__(m, n, k, scale)
        self.work = 1000.0 * (self.a.nbytes + self.b.nbytes + self.c.nbytes)


class Attention:
    """The forward pass, on tensors of (batch, length, heads, d)."""

    kernel, backward_kernel = "attention", "attention_backward"

    def __init__(self, d: int, causal: bool, length: int, scale: Scale) -> None:
        batch, heads = max(scale.tokens // length, 1), scale.channels // d
        self.d, self.causal, self.softmax_scale = d, causal, d**-0.5
        self.mask = "causal" if causal else "none"
        self.work = (2.0 if causal else 4.0) * batch * heads * length**2 * d
        self.q, self.k, self.v, self.out = (scale.randn(batch, length, heads, d) for _ in range(4))
        self.lse = torch.empty((batch, heads, length), dtype=torch.float32, device=scale.device)
        self.outputs = [self.out, self.lse]
        self.keywords: dict[str, object] = {}  # any others that both passes take

    def changed(self, scores: torch.Tensor, head: int) -> torch.Tensor:
        """What a user's functions make of one head's scores."""
        return scores

    def weights(self, scores: torch.Tensor, head: int) -> torch.Tensor:
        return scores.softmax(-1)

    def backends(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[Contender]:
        return torch_backends(q, k, v, self.causal)

    def exact(self) -> list[torch.Tensor]:
        """A head at a time, since its scores alone take up to 2 GB."""
        out, lse = self.out.double(), self.lse.double()
        _, length, heads, _ = out.shape
        hidden = torch.ones((length, length), dtype=torch.bool, device=out.device).triu(1) & self.causal
        for head in range(heads):
            q, k, v = (tensor[:, :, head].double() for tensor in (self.q, self.k, self.v))
            scores = self.changed(q * self.softmax_scale @ k.mT, head).masked_fill_(hidden, -math.inf)
            out[:, :, head], lse[:, head] = self.weights(scores, head) @ v, scores.logsumexp(-1)
        return [out, lse]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        arguments = (self.q, self.k, self.v, self.out, self.lse, self.softmax_scale)
        return on_branch(
            branch, partial(kernels[self.kernel], *arguments, right=0 if self.causal else -1, **self.keywords)
        )

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        return self.backends(self.q, self.k, self.v)


def gemms(scale: Scale, quick: bool) -> Iterator[Entry]:
    squares = [(side, side, side) for side in scale.squares]
    projections = [(scale.projected_tokens, n, k) for n, k in scale.projections]
    for m, n, k in squares[:1] if quick else squares + projections:
        yield Entry(f"{m}x{n}x{k}", partial(Gemm, m, n, k, scale))


def skinnies(scale: Scale, quick: bool) -> Iterator[Entry]:
    projections, few_rows = (scale.projections[:1], FEW_ROWS[::3]) if quick else (scale.projections, FEW_ROWS)
    for (n, k), m in itertools.product(projections, few_rows):
        yield Entry(f"{m}x{n}x{k}", partial(Skinny, m, n, k, scale))


def at_attention_sizes(
    kind: Callable[[int, bool, int, Scale], Problem], head_sizes: tuple[int, ...], scale: Scale, quick: bool
) -> Iterator[Entry]:
    lengths = scale.lengths[1:2] if quick else scale.lengths
    for d, causal, length in itertools.product(head_sizes, (False, True), lengths):
        yield Entry(f"d={d} {'causal' if causal else 'none'} {length}", partial(kind, d, causal, length, scale))


attentions = partial(at_attention_sizes, Attention, HEAD_SIZES)
