"""A Mamba-2 layer's convolution, scan and gated norm as one torch operator.

Autograd could chain the three, but it would keep the convolution's result, and join the slices' gradients by copying
them. Here the backward pass convolves again, and every kernel writes its slice of the gradient in place.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from turnout.kernels.rows.backward import WEIGHT
from turnout.ops.conv import calls as conv
from turnout.ops.library.operators import Operator, by_name
from turnout.ops.mamba.calls import chunk_scan
from turnout.ops.mamba.gradients import chunk_scan_gradients
from turnout.ops.rows import gated

DIFFERENTIABLE = 8  # the first arguments of both operators, which have gradients


class _Channels(NamedTuple):
    """Cuts a layer's tensors, or their gradients, into views."""

    heads: int
    p: int
    groups: int

    def of_projection(self, zxbcdt: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """z, then x with B and C, then dt."""
        inner = self.heads * self.p
        return zxbcdt[..., :inner], zxbcdt[..., inner : -self.heads], zxbcdt[..., -self.heads :]

    def of_convolved(self, xBC: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """x by head, and B and C by group."""
        inner = self.heads * self.p
        mixers = torch.unflatten(xBC[..., inner:], 2, (2, self.groups, -1))
        return self.by_head(xBC[..., :inner]), mixers[:, :, 0], mixers[:, :, 1]

    def by_head(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 2, (self.heads, self.p))


def _run_forward(
    zxbcdt: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    initial: Tensor | None,
    norm_weight: Tensor | None,
    seq_idx: Tensor | None,
    p: int,
    groups: int,
    activates: bool,
    least: float,
    most: float,
    eps: float,
    norm_before_gate: bool,
    gives_final: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the final states, and what the norm took, for its backward pass. The last two may be empty."""
    channels = _Channels(len(A), p, groups)
    z, xBC, dt = channels.of_projection(zxbcdt)
    x, B, C = channels.of_convolved(_convolved(xBC, conv_weight, conv_bias, seq_idx, activates))
    gate = channels.by_head(z) if norm_weight is None else None
    floats = (x, dt, A, B, C, D, gate, dt_bias, initial)
    y, *finals = chunk_scan.run(*floats, **_settings(seq_idx, least, most), gives_final=gives_final, ends_dtype=None)
    y = y.flatten(2).detach()  # Autograd would refuse a later write to a result that is a view.
    final = finals[0] if gives_final else y.new_empty(0, dtype=torch.float32)
    if norm_weight is None:
        return y, final, y.new_empty(0)
    return gated.normalise(y, norm_weight, None, z, eps, groups, norm_before_gate), final, y


def _convolved(xBC: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, activates: bool) -> Tensor:
    out, _ = conv.convolve(xBC, weight, bias, None, seq_idx, channels_last=True, activates=activates, gives_final=False)
    return out


def _settings(seq_idx: Tensor | None, least: float, most: float) -> dict[str, Any]:
    """The scan's."""
    return {"seq_idx": seq_idx, "cu_seqlens": None, "softplus": True, "least": least, "most": most}


def _forward_results(
    zxbcdt: Tensor, conv_weight: Tensor, A: Tensor, norm_weight: Tensor | None, p: int, groups: int, gives_final: bool
) -> tuple[Tensor, Tensor, Tensor]:
    (batch, time, _), heads = zxbcdt.shape, A.shape[0]
    n = (conv_weight.shape[0] - heads * p) // (2 * groups)
    out = zxbcdt.new_empty((batch, time, heads * p))
    final = zxbcdt.new_empty((batch, heads, p, n) if gives_final else 0, dtype=torch.float32)
    return out, final, out.new_empty(0 if norm_weight is None else out.shape)


def _run_backward(
    zxbcdt: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    initial: Tensor | None,
    norm_weight: Tensor | None,
    seq_idx: Tensor | None,
    p: int,
    groups: int,
    activates: bool,
    least: float,
    most: float,
    eps: float,
    norm_before_gate: bool,
    y: Tensor,
    dout: Tensor,
    dfinal: Tensor | None,
) -> list[Tensor]:
    """The gradient of each float input that is given, in order."""
    channels = _Channels(len(A), p, groups)
    dzxbcdt = zxbcdt.new_empty(zxbcdt.shape)
    z, xBC, dt = channels.of_projection(zxbcdt)
    dz, dxBC, ddt = channels.of_projection(dzxbcdt)

    convolved = _convolved(xBC, conv_weight, conv_bias, seq_idx, activates)
    dconvolved = convolved.new_empty(convolved.shape)
    x, B, C = channels.of_convolved(convolved)
    dx, dB, dC = channels.of_convolved(dconvolved)
    into = {"dx": dx, "dB": dB, "dC": dC, "ddt": ddt}

    gate = dnorm_weight = None
    if norm_weight is None:
        dy, gate, into["dz"] = dout, channels.by_head(z), channels.by_head(dz)
    else:
        dy, dvectors = gated.find_gradients(y, norm_weight, None, z, eps, groups, norm_before_gate, dout, dz)
        dnorm_weight = dvectors[WEIGHT]

    floats = (x, dt, A, B, C, D, gate, dt_bias, initial)
    of_scan = chunk_scan_gradients(floats, _settings(seq_idx, least, most), channels.by_head(dy), dfinal, None, into)
    dweight, dbias, _ = conv.find_gradients(
        xBC, conv_weight, conv_bias, None, seq_idx, True, activates, dout=dconvolved, dfinal=None, dsignal=dxBC
    )

    gradients = [dzxbcdt, dweight, None if conv_bias is None else dbias]
    gradients += [of_scan.get(name) for name in ("ddt_bias", "dA", "dD", "dinitial")]
    return [each for each in (*gradients, dnorm_weight) if each is not None]


def _backward_results(*arguments: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in arguments[:DIFFERENTIABLE] if each is not None]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, _, y = output
    ctx.save_for_backward(*inputs[: DIFFERENTIABLE + 1], y)  # `seq_idx` is the one more.
    *ctx.options, ctx.gives_final = inputs[DIFFERENTIABLE + 1 :]
    ctx.mark_non_differentiable(y)
    ctx.set_materialize_grads(False)  # Otherwise autograd would fill a tensor of y's size with zeros.


def _gradients(ctx: Any, dout: Tensor | None, dfinal: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    *tensors, y = ctx.saved_tensors
    if dout is None:  # Only the final states were used.
        zxbcdt, _, _, _, A, *_ = tensors
        p = ctx.options[0]
        dout = zxbcdt.new_zeros((*zxbcdt.shape[:2], A.shape[0] * p))
    found = iter(_backward(*tensors, *ctx.options, y, dout, dfinal if ctx.gives_final else None))
    gradients = [None if each is None else next(found) for each in tensors[:DIFFERENTIABLE]]
    return (*gradients, *[None] * (len(ctx.needs_input_grad) - DIFFERENTIABLE))


layer = Operator("mamba_layer", _run_forward, by_name(_forward_results, _run_forward))
_backward = Operator("mamba_layer_backward", _run_backward, _backward_results)
layer.op.register_autograd(_gradients, setup_context=_keep)
