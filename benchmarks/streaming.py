"""The kernels that memory bounds: softmax and the norms beside a copy and torch.compile, and Mamba's chunk scan."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import problems
import torch
from problems import Contender, Problem, copy_of_memory, on_branch, randn
from torch.nn import functional

import turnout as tn
from turnout import ops

LARGE, MEDIUM, SMALL = 1 << 28, 1 << 24, 1 << 20  # elements
ROW_SIZES = [(LARGE, n) for n in (64, 256, 1024, 4096, 5120, 16384, 32768, 65536, 262144)]
ROW_SIZES += [(MEDIUM, 4096), (SMALL, 4096)]
NEEDS_A_CLUSTER, EPS = 32768, 1e-5
SCANS = [(4, 8192, 64, 64, 128)]  # batch, length, heads, head size, state size

# Ours, and the same in torch, as functions of x, weight and bias.
ROW_FUNCTIONS: dict[str, tuple[Callable[..., torch.Tensor], Callable[..., torch.Tensor]]] = {
    "softmax": (lambda x, w, b: ops.softmax(x), lambda x, w, b: x.softmax(-1)),
    "rms_norm": (lambda x, w, b: ops.rms_norm(x, w, EPS), lambda x, w, b: functional.rms_norm(x, w.shape, w, EPS)),
    "layer_norm": (partial(ops.layer_norm, eps=EPS), lambda x, w, b: functional.layer_norm(x, w.shape, w, b, EPS)),
}


class Rows:
    """Its work is one read and one write of the matrix."""

    kernel = "rows"

    def __init__(self, name: str, elements: int, n: int) -> None:
        self.title, (self.function, self.in_torch) = f"{name} {elements // n}x{n}", ROW_FUNCTIONS[name]
        self.inputs = (randn(elements // n, n), randn(n), randn(n))
        self.work = 2000.0 * self.inputs[0].nbytes
        self.outputs: list[torch.Tensor] = []

    def exact(self) -> list[torch.Tensor]:
        return [self.in_torch(*(tensor.double() for tensor in self.inputs))]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        return on_branch(branch, partial(self.function, *self.inputs))

    def peers(self, kernels: Mapping[str, tn.Kernel]) -> list[Contender]:
        x = self.inputs[0]
        share = 0 if x.nbytes <= problems.PAST_CACHES else 0.85 if x.shape[1] > NEEDS_A_CLUSTER else 0.95
        torch.compiler.reset()  # It gives up on a function after eight shapes.
        compiled = partial(torch.compile(self.in_torch, dynamic=False), *self.inputs)
        return [copy_of_memory(share), Contender("compile", compiled, rivals=("sm90",))]


class ChunkScan:
    """As a Mamba-2 layer calls it. Its work is one read of x, dt, B and C, and one write of the output."""

    kernel, tolerance = "scan", 6e-3

    def __init__(self, batch: int, length: int, heads: int, p: int, n: int) -> None:
        self.title = f"{batch}x{length}x{heads}x{p}x{n}"
        self.x, self.dt, (self.B, self.C) = (
            randn(batch, length, heads, p),
            randn(batch, length, heads),
            randn(2, batch, length, 1, n),
        )
        self.A, self.D, self.bias = -randn(heads).float().abs(), randn(heads), randn(heads) - 3
        self.work = 1000.0 * sum(tensor.nbytes for tensor in (self.x, self.x, self.dt, self.B, self.C))
        self.outputs: list[torch.Tensor] = []

    def exact(self) -> list[torch.Tensor]:
        """The recurrence, a token at a time."""
        x, B, C = self.x.double(), self.B.double(), self.C.double()
        step, y = functional.softplus(self.dt.double() + self.bias)[..., None], x * self.D[:, None]
        decay, drive = (step * self.A[:, None]).exp(), step * x
        state = x.new_zeros((len(x), *x.shape[2:], B.shape[3]))
        for t in range(x.shape[1]):
            state = state * decay[:, t, ..., None] + drive[:, t, ..., None] * B[:, t, None]
            y[:, t] += (state * C[:, t, None]).sum(-1)
        return [y]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        tensors: Any = (self.x, self.dt, self.A, self.B, self.C)
        options: Any = {"chunk_size": 256, "D": self.D, "dt_bias": self.bias, "dt_softplus": True}
        return on_branch(branch, partial(ops.mamba_chunk_scan_combined, *tensors, **options))

    def peers(self, kernels: Mapping[str, tn.Kernel]) -> list[Contender]:
        return [copy_of_memory(0.334)]


def rows() -> Iterator[Problem]:
    return (Rows(name, *size) for name, size in itertools.product(ROW_FUNCTIONS, ROW_SIZES))


def scans() -> Iterator[Problem]:
    return (ChunkScan(*sizes) for sizes in SCANS)
