"""The backward passes of both of Mamba's scans, beside Mamba's own kernels."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import turnout as tn
from turnout import ops
from turnout.tools.bench.contenders import Contender, copy_of_memory, of_mamba
from turnout.tools.bench.models import shapes
from turnout.tools.bench.models.mamba import Scan
from turnout.tools.bench.models.rows import Backward
from turnout.tools.bench.problems import Entry
from turnout.tools.bench.scale import Scale

EXACT_CHUNK = 64  # A token at a time, autograd would keep more states of float64 than a card holds.
MAMBA1_CHANNELS = {"mamba-130m": 1536, "mamba-2.8b": 5120}
MAMBA1_STATE_SIZE = 16


class ScanBackward(Backward):
    """`call(function, *inputs)` calls a scan, which may be ours or the one that `mamba_ssm.ops` has as `theirs`."""

    tolerance = 2e-2  # A head's gradients are each one sum, whose terms may nearly cancel.

    def __init__(
        self,
        scale: Scale,
        call: Callable[..., Any],
        ours: Callable[..., Any],
        theirs: tuple[str, str],
        plain: Callable[..., Any],
        inputs: Sequence[Tensor],
    ) -> None:
        super().__init__(scale, partial(call, ours), plain, inputs, dy=scale.randn(*inputs[0].shape))
        self.call, self.theirs = call, theirs

    def peers(self, kernels: Mapping[str, tn.Kernel], branch: str) -> list[Contender]:
        forward = of_mamba(*self.theirs, lambda function: self.call(function, *self.inputs), self.scale)
        return [self.differentiated(forward), copy_of_memory(self.scale, branch, 0)]


def _by_chunks(x: Tensor, step: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """Mamba-2's scan of sequences of one length. B and C are (batch, time, n)."""
    state, outputs = x.new_zeros((len(x), *x.shape[2:], B.shape[2])), []
    tensors = (x * step[..., None], step * A, B, C)
    for drive, own_log_decay, B_chunk, C_chunk in zip(*(torch.split(each, EXACT_CHUNK, 1) for each in tensors)):
        log_decay = own_log_decay.cumsum(1).mT
        decay = (log_decay[..., None] - log_decay[..., None, :]).tril().exp().tril()
        y = torch.einsum("bhts,bshp->bthp", decay * (C_chunk @ B_chunk.mT)[:, None], drive)
        outputs.append(y + torch.einsum("btn,bhpn->bthp", C_chunk, state) * log_decay.exp().mT[..., None])
        gain = torch.einsum("bshp,bsn->bhpn", drive * decay[:, :, -1].mT[..., None], B_chunk)
        state = state * log_decay[..., -1, None, None].exp() + gain
    return torch.cat(outputs, 1)


def _chunk_scan(model: shapes.Mamba, lengths: shapes.Lengths, scale: Scale) -> ScanBackward:
    scan = Scan(model, lengths, scale)

    def call(function: Callable[..., Any], *inputs: Tensor) -> Any:
        *required, D, bias = inputs
        return function(*required, chunk_size=256, D=D, dt_bias=bias, dt_softplus=True, seq_idx=seq_idx)

    def plain(x: Any, dt: Any, A: Tensor, B: Any, C: Any, D: Tensor, bias: Tensor) -> Tensor:
        by_token = (x, functional.softplus(dt + bias), B[:, :, 0], C[:, :, 0])
        sequences = zip(*(each.split(in_a_row, 1) for each in by_token))
        return torch.cat([_by_chunks(x, step, A, B, C) for x, step, B, C in sequences], 1) + x * D[:, None]  # type: ignore[no-any-return]

    seq_idx, in_a_row = scan.seq_idx, list(scan.lengths)
    theirs = ("Triton", "triton.ssd_combined.mamba_chunk_scan_combined")
    inputs = [scan.x, scan.dt, scan.A, scan.B, scan.C, scan.D, scan.bias]
    return ScanBackward(scale, call, ops.mamba_chunk_scan_combined, theirs, plain, inputs)


def _by_tokens(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, bias: Tensor) -> Tensor:
    """Mamba-1's scan."""
    state, outputs = u.new_zeros((len(u), *A.shape)), []
    steps = functional.softplus(delta + bias[:, None])
    for step, drive, B_token, C_token in zip(*(each.unbind(2) for each in (steps, steps * u, B, C))):
        state = state * (step[..., None] * A).exp() + drive[..., None] * B_token[:, None]
        outputs.append((state * C_token[:, None]).sum(2))
    return (torch.stack(outputs, 2) + u * D[:, None]) * functional.silu(z)


def _selective_scan(channels: int, scale: Scale) -> ScanBackward:
    batch, channels, time, n = scale.choose((4, channels, 2048, MAMBA1_STATE_SIZE), small=(1, 4, 24, 2))
    u, delta, z = scale.randn(3, batch, channels, time)
    B, C = scale.randn(2, batch, n, time)
    D, bias = scale.randn(2, channels).float()
    inputs = [u, delta, -scale.randn(channels, n).float().abs(), B, C, D, z, bias - 3]

    def call(function: Callable[..., Any], *inputs: Tensor) -> Any:
        return function(*inputs, delta_softplus=True)

    theirs = ("mamba", "selective_scan_interface.selective_scan_fn")
    return ScanBackward(scale, call, ops.selective_scan_fn, theirs, _by_tokens, inputs)


def backwards(scale: Scale) -> Iterator[Entry]:
    for model, (name, lengths) in itertools.product(shapes.MAMBAS, shapes.TRAINING.items()):
        yield Entry(f"{model.name} {name}", partial(_chunk_scan, model, lengths, scale))
    for name, channels in MAMBA1_CHANNELS.items():
        yield Entry(f"{name} 4x2048", partial(_selective_scan, channels, scale))
