"""The kernels that memory bounds: softmax and the norms beside a copy and torch.compile, and Mamba's chunk scan."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import turnout as tn
from turnout import ops
from turnout.ops.rows.gradients import norm_backward, softmax_backward
from turnout.tools.bench.contenders import Contender, compiled, copy_of_memory, of_mamba, on_branch
from turnout.tools.bench.problems import PAST_CACHES, Entry
from turnout.tools.bench.scale import Scale

ROW_LENGTHS = (64, 256, 1024, 4096, 5120, 16384, 32768, 65536, 262144)
EPS, WIDTH = 1e-5, 4096
SCAN_HEAD_SIZE, SCAN_STATE_SIZE = 64, 128

# Ours, and the same in torch, as functions of x, weight and bias.
ROW_FUNCTIONS: dict[str, tuple[Callable[..., torch.Tensor], Callable[..., torch.Tensor]]] = {
    "softmax": (lambda x, w, b: ops.softmax(x), lambda x, w, b: x.softmax(-1)),
    "rms_norm": (lambda x, w, b: ops.rms_norm(x, w, EPS), lambda x, w, b: functional.rms_norm(x, w.shape, w, EPS)),
    "layer_norm": (partial(ops.layer_norm, eps=EPS), lambda x, w, b: functional.layer_norm(x, w.shape, w, b, EPS)),
}


class Rows:
    """Its work is one read and one write of the matrix."""

    def __init__(self, name: str, m: int, n: int, scale: Scale) -> None:
        self.scale = scale
        self.function, self.in_torch = ROW_FUNCTIONS[name]
        self.inputs = (scale.randn(m, n), scale.randn(n), scale.randn(n))
        self.work = 2000.0 * self.inputs[0].nbytes
        self.outputs: list[torch.Tensor] = []

    def exact(self) -> list[torch.Tensor]:
        return [self.in_torch(*(tensor.double() for tensor in self.inputs))]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        return on_branch(branch, partial(self.function, *self.inputs))

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        x = self.inputs[0]
        target = 0.95 if x.nbytes > PAST_CACHES else 0  # In a small one, a launch's fixed costs weigh too much.
        in_torch = compiled("compile", self.in_torch, lambda function: function(*self.inputs), self.scale)
        return [copy_of_memory(self.scale, branch, target), dataclasses.replace(in_torch, rivals=(branch,))]


class ChunkScan:
    """As a Mamba-2 layer calls it. Its work is one read of x, dt, B and C, and one write of the output."""

    tolerance = 6e-3

    def __init__(self, scale: Scale) -> None:
        self.scale, randn = scale, scale.randn
        batch, length, heads = scale.scan
        self.x, self.dt = randn(batch, length, heads, SCAN_HEAD_SIZE), randn(batch, length, heads)
        self.B, self.C = randn(2, batch, length, 1, SCAN_STATE_SIZE)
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
        return on_branch(branch, partial(self.call, ops.mamba_chunk_scan_combined))

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        in_triton = of_mamba("Triton", "triton.ssd_combined.mamba_chunk_scan_combined", self.call, self.scale)
        return [in_triton, copy_of_memory(self.scale, branch, 0)]

    def call(self, function: Callable[..., Any]) -> Any:
        options = {"chunk_size": 256, "D": self.D, "dt_bias": self.bias, "dt_softplus": True}
        return function(self.x, self.dt, self.A, self.B, self.C, **options)


class Streamed:
    """A function beside the same in plain torch, compiled. Its work is one pass over its inputs and its result."""

    tolerance = 6e-3

    def __init__(
        self, scale: Scale, function: Callable[..., Any], plain: Callable[..., Any], *inputs: torch.Tensor
    ) -> None:
        self.scale, self.function, self.plain, self.inputs = scale, function, plain, inputs
        self.outputs: list[torch.Tensor] = []
        self.wanted = plain(*(tensor.to("meta") if scale.is_hollow else tensor.double() for tensor in inputs))
        self.work = 1000.0 * (sum(tensor.nbytes for tensor in inputs) + 2 * self.wanted.numel())

    def exact(self) -> list[torch.Tensor]:
        return [self.wanted]

    def ours(self, kernels: Mapping[str, tn.Kernel], branch: str) -> Contender:
        return on_branch(branch, partial(self.function, *self.inputs))

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        return [compiled("compile", self.plain, self.call, self.scale)]

    def call(self, function: Callable[..., Any]) -> Any:
        return function(*self.inputs)


class Recurrent(Streamed):
    """Plain torch would take a step at a time, so the peer is Mamba's own kernel, if that is installed."""

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        return [of_mamba("mamba", "selective_scan_interface.selective_scan_fn", self.call, self.scale)]


def _softmax_gradient(y: Any, dy: Any) -> Any:
    return y * (dy - (y * dy).sum(-1, keepdim=True))


def _norm_gradient(x: Any, dy: Any) -> Any:
    scale = (x * x).mean(-1, keepdim=True).add(EPS).rsqrt()
    return scale * (dy - x * scale**2 * (x * dy).mean(-1, keepdim=True))


def _merged(parts: Any, lse: Any) -> Any:
    return (parts * lse.softmax(0)[..., None]).sum(0)


def _scanned(u: Any, delta: Any, A: Any, B: Any, C: Any) -> Any:
    state, y = u.new_zeros((len(u), *A.shape)), torch.zeros_like(u)
    for t in range(u.shape[2]):
        state = state * (delta[..., t, None] * A).exp() + (delta * u)[..., t, None] * B[:, None, :, t]
        y[..., t] = (state * C[:, None, :, t]).sum(-1)
    return y


def _stepped(state: Any, x: Any, dt: Any, A: Any, B: Any, C: Any) -> Any:
    state.copy_(state * (dt[..., None] * A).exp() + (dt * x)[..., None] * B[:, None])
    return (state * C[:, None]).sum(-1)


def _softmax_backward(scale: Scale) -> Streamed:
    x, dy = scale.randn(2, scale.streamed_rows, WIDTH)
    return Streamed(scale, softmax_backward, _softmax_gradient, x.softmax(-1), dy)


def _norm_backward(scale: Scale) -> Streamed:
    def ours(x: torch.Tensor, dy: torch.Tensor) -> Any:
        return norm_backward(x, None, None, None, EPS, False, dy, None)[0]

    return Streamed(scale, ours, _norm_gradient, *scale.randn(2, scale.streamed_rows, WIDTH))


def _combine(scale: Scale) -> Streamed:
    shape = (8, 1, scale.streamed_rows // 8, 32)  # splits, batch, tokens and heads
    parts, lse = scale.randn(*shape, 128).float(), scale.randn(*shape).float()
    return Streamed(scale, lambda *given: ops.flash_attn_combine(*given)[0], _merged, parts, lse)


def _selective_scan(scale: Scale) -> Streamed:
    channels, time = scale.streamed_rows // 4, WIDTH // 4
    u, delta = scale.randn(2, 2, channels, time)
    rates, mixers = -scale.randn(channels, 16).float().abs() - 0.1, scale.randn(2, 2, 16, time)
    return Recurrent(scale, ops.selective_scan_fn, _scanned, u, delta.abs() / 8, rates, *mixers)


def _state_update(scale: Scale) -> Streamed:
    batch, channels = max(scale.streamed_rows // 64, 1), 2 * scale.channels
    state, signal, mixers = scale.randn(batch, channels, 128), scale.randn(batch, channels), scale.randn(2, batch, 128)
    # Each state decays to nothing in a step, so that every call gives the same result.
    steps, rates = torch.ones_like(signal), scale.randn(channels, 128).float().fill_(-100)
    problem = Streamed(scale, ops.selective_state_update, _stepped, state, signal, steps, rates, *mixers)
    problem.work += 1000.0 * state.nbytes  # It is written as well as read.
    return problem


def rows(scale: Scale, quick: bool) -> Iterator[Entry]:
    most, *fewer = scale.row_elements
    sizes = [(most, WIDTH)] if quick else [(most, n) for n in ROW_LENGTHS] + [(each, WIDTH) for each in fewer]
    for name, (elements, n) in itertools.product(ROW_FUNCTIONS, sizes):
        m = max(elements // n, 1)
        yield Entry(f"{name} {m}x{n}", partial(Rows, name, m, n, scale))


def scans(scale: Scale, quick: bool) -> Iterator[Entry]:
    yield Entry("x".join(map(str, (*scale.scan, SCAN_HEAD_SIZE, SCAN_STATE_SIZE))), partial(ChunkScan, scale))


def others(scale: Scale, quick: bool) -> Iterator[Entry]:
    yield Entry("softmax backward", partial(_softmax_backward, scale))
    if quick:
        return
    yield Entry("rms_norm backward", partial(_norm_backward, scale))
    yield Entry("combine", partial(_combine, scale))
    yield Entry("selective scan", partial(_selective_scan, scale))
    yield Entry("state update", partial(_state_update, scale))
