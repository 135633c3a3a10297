"""The kernels that memory bounds: softmax and the norms beside a copy and torch.compile, and Mamba's chunk scan."""

import importlib.util
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import turnout as tn
from turnout import ops
from turnout._bench import problems
from turnout._bench.problems import Contender, Problem, copy_of_memory, on_branch, randn
from turnout.ops._rows_gradients import norm_backward, softmax_backward

LARGE, MEDIUM, SMALL = 1 << 28, 1 << 24, 1 << 20  # elements
ROW_SIZES = [(LARGE, n) for n in (64, 256, 1024, 4096, 5120, 16384, 32768, 65536, 262144)]
ROW_SIZES += [(MEDIUM, 4096), (SMALL, 4096)]
NEEDS_A_CLUSTER, EPS, WIDTH = 32768, 1e-5, 4096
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
        return on_branch(branch, self.call(ops.mamba_chunk_scan_combined))

    def peers(self, kernels: Mapping[str, tn.Kernel]) -> list[Contender]:
        in_triton = _of_mamba("triton.ssd_combined", "mamba_chunk_scan_combined")
        return [*(Contender("Triton", self.call(each)) for each in in_triton), copy_of_memory(0.334)]

    def call(self, function: Callable[..., Any]) -> Callable[[], Any]:
        options = {"chunk_size": 256, "D": self.D, "dt_bias": self.bias, "dt_softplus": True}
        return partial(function, self.x, self.dt, self.A, self.B, self.C, **options)


class Streamed:
    """A function beside the same in plain torch, compiled. Its work is one pass over its inputs and its result."""

    kernel, tolerance = "others", 6e-3

    def __init__(
        self, title: str, function: Callable[..., Any], plain: Callable[..., Any], *inputs: torch.Tensor
    ) -> None:
        self.title, self.function, self.plain, self.inputs = title, function, plain, inputs
        self.outputs: list[torch.Tensor] = []
        self.wanted = plain(*(tensor.double() for tensor in inputs))
        self.work = 1000.0 * (sum(tensor.nbytes for tensor in inputs) + 2 * self.wanted.numel())

    def exact(self) -> list[torch.Tensor]:
        return [self.wanted]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        return on_branch(branch, partial(self.function, *self.inputs))

    def peers(self, kernels: Mapping[str, tn.Kernel]) -> list[Contender]:
        torch.compiler.reset()
        return [Contender("compile", partial(torch.compile(self.plain, dynamic=False), *self.inputs))]


class Recurrent(Streamed):
    """Plain torch would take a step at a time, so the peer is Mamba's own kernel, if that is installed."""

    def peers(self, kernels: Mapping[str, tn.Kernel]) -> list[Contender]:
        theirs = _of_mamba("selective_scan_interface", "selective_scan_fn")
        return [Contender("mamba", partial(each, *self.inputs)) for each in theirs]


def _of_mamba(module: str, name: str) -> list[Callable[..., Any]]:
    if not importlib.util.find_spec("mamba_ssm"):
        return []
    return [getattr(importlib.import_module(f"mamba_ssm.ops.{module}"), name)]


def _softmax_gradient(y: Any, dy: Any) -> Any:
    return y * (dy - (y * dy).sum(-1, keepdim=True))


def _norm_gradient(x: Any, dy: Any) -> Any:
    scale = (x * x).mean(-1, keepdim=True).add(EPS).rsqrt()
    return scale * (dy - x * scale**2 * (x * dy).mean(-1, keepdim=True))


def _merged(parts: Any, levels: Any) -> Any:
    return (parts * levels.softmax(0)[..., None]).sum(0)


def _scanned(u: Any, delta: Any, A: Any, B: Any, C: Any) -> Any:
    state, y = u.new_zeros((len(u), *A.shape)), torch.zeros_like(u)
    for t in range(u.shape[2]):
        state = state * (delta[..., t, None] * A).exp() + (delta * u)[..., t, None] * B[:, None, :, t]
        y[..., t] = (state * C[:, None, :, t]).sum(-1)
    return y


def _stepped(state: Any, x: Any, dt: Any, A: Any, B: Any, C: Any) -> Any:
    state.copy_(state * (dt[..., None] * A).exp() + (dt * x)[..., None] * B[:, None])
    return (state * C[:, None]).sum(-1)


def rows(quick: bool) -> Iterator[Problem]:
    sizes = [size for size in ROW_SIZES if not quick or size == (LARGE, 4096)]
    return (Rows(name, *size) for name, size in itertools.product(ROW_FUNCTIONS, sizes))


def scans(quick: bool) -> Iterator[Problem]:
    return (ChunkScan(*sizes) for sizes in SCANS)


def others(quick: bool) -> Iterator[Problem]:
    x, dy = randn(2, LARGE // 4 // WIDTH, WIDTH)
    yield Streamed("softmax backward", softmax_backward, _softmax_gradient, x.softmax(-1), dy)
    if quick:
        return
    yield Streamed(
        "rms_norm backward",
        lambda x, dy: norm_backward(x, None, None, None, EPS, False, dy, None)[0],
        _norm_gradient,
        x,
        dy,
    )
    parts, levels = randn(8, 1, len(x) // 8, 32, 128).float(), randn(8, 1, len(x) // 8, 32).float()
    yield Streamed("combine", lambda *given: ops.flash_attn_combine(*given)[0], _merged, parts, levels)
    (u, delta), rates = randn(2, 2, len(x) // 4, WIDTH // 4), -randn(len(x) // 4, 16).float().abs() - 0.1
    mixers = randn(2, 2, 16, WIDTH // 4)
    yield Recurrent("selective scan", ops.selective_scan_fn, _scanned, u, delta.abs() / 8, rates, *mixers)
    # Each state decays to nothing in a step, so that every call gives the same result.
    batch = len(x) // 64
    signal, ones, mixers = randn(batch, WIDTH), randn(batch, WIDTH).fill_(1), randn(2, batch, 128)
    state, rates = randn(batch, WIDTH, 128), randn(WIDTH, 128).float().fill_(-100)
    yield Streamed("state update", ops.selective_state_update, _stepped, state, signal, ones, rates, *mixers)
