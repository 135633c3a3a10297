"""`rmsnorm_fn`, the gated RMS norm of `mamba_ssm`, over the kernels `gated_norm` and `gated_norm_backward`."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import turnout as tn
from turnout.dsl.errors import ArgumentError
from turnout.kernels.rows import gated_backward
from turnout.kernels.rows.backward import BIAS, WEIGHT
from turnout.kernels.rows.gated import WIDTHS, gated_norm
from turnout.ops.library.operators import Operator, by_name, differentiate
from turnout.ops.library.replay import replayed
from turnout.ops.library.tensors import arch_of, as_rows, of_one_dtype
from turnout.ops.rows.checks import check_norm
from turnout.ops.rows.gradients import count_workers


@replayed
def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """The gated RMS norm of a Mamba-2 layer: `norm(x) * silu(z)` if `norm_before_gate`, or else `norm(x * silu(z))`.

    `norm(s)` is `s / sqrt(mean(s * s) + eps) * weight + bias` along the last dimension. Each run of `group_size`
    channels has a mean of its own, and by default all the channels are one group. With no `z` there is no gate.
    """
    name = "rmsnorm_fn"
    check_norm(name, {"x": x, "weight": weight}, {"bias": bias, "z": z}, eps)
    channels = x.shape[-1]
    groups = 1
    if group_size is not None:
        if not isinstance(group_size, (numbers.Integral, torch.SymInt)) or group_size < 1 or channels % group_size:
            raise ArgumentError(f"{name}: group_size must divide the {channels} channels of x, and is {group_size!r}")
        groups = channels // group_size
    out_dtype = x.dtype
    x, z = of_one_dtype(x, z)
    weight, bias = of_one_dtype(weight, bias)
    out: Tensor = _forward(x, weight, bias, z, float(eps), groups, bool(norm_before_gate))
    return out if out.dtype == out_dtype else out.to(out_dtype)


def normalise(
    x: Tensor, weight: Tensor, bias: Tensor | None, z: Tensor | None, eps: float, groups: int, norm_before_gate: bool
) -> Tensor:
    """The forward pass, for checked arguments. `x` and `z` have one dtype, and so have `weight` and `bias`."""
    out = x.new_empty(x.shape)
    if out.numel():
        gated_norm(out=_in_groups(out, groups), **_inputs(x, weight, bias, z, eps, groups, norm_before_gate))
    return out


def find_gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None,
    eps: float,
    groups: int,
    norm_before_gate: bool,
    dout: Tensor,
    dz: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Gives the gradient of x, and that of the weight above any bias's. That of z is written to `dz`."""
    dx, dvectors = x.new_empty(x.shape), _new_dvectors(weight, bias)
    if not x.numel():
        return dx, dvectors.zero_()
    inputs = _inputs(x, weight, bias, z, eps, groups, norm_before_gate)
    rows, _, n = inputs["x"].shape
    width = min(width for width in WIDTHS if width >= n)
    plan = gated_backward.schedule(arch_of(x.device), width, align=16, dtype=tn.bf16, gate=inputs["gate"])
    workers = count_workers(plan, rows, len(dvectors), x.device, groups)
    gated_backward.gated_norm_backward(
        dout=_in_groups(dout, groups),
        dx=_in_groups(dx, groups),
        dz=None if dz is None else dz.view(rows, groups, n),
        dvectors=dvectors.view(-1, n),
        parts=x.new_empty((len(dvectors) * groups, workers, n), dtype=torch.float32),
        **inputs,
    )
    return dx, dvectors


def _inputs(
    x: Tensor, weight: Tensor, bias: Tensor | None, z: Tensor | None, eps: float, groups: int, norm_before_gate: bool
) -> dict[str, Any]:
    """The arguments that both kernels take."""
    gate = "after" if norm_before_gate else "before"
    return {
        "x": _in_groups(x, groups),
        "weight": _in_groups(weight, groups)[0],
        "bias": None if bias is None else _in_groups(bias, groups)[0],
        "z": None if z is None else _in_groups(z, groups),
        "eps": eps,
        "gate": "none" if z is None else gate,
    }


def _in_groups(tensor: Tensor, groups: int) -> Tensor:
    """As (rows, groups, the channels of a group): a view if there is one."""
    return torch.unflatten(as_rows(tensor), 1, (groups, -1))


def _new_dvectors(weight: Tensor, bias: Tensor | None) -> Tensor:
    return weight.new_empty((1 if bias is None else 2, *weight.shape))


def _run_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None,
    eps: float,
    groups: int,
    norm_before_gate: bool,
    dout: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, of the vectors and of z. With no z, the last is empty."""
    dz = None if z is None else z.new_empty(z.shape)
    dx, dvectors = find_gradients(x, weight, bias, z, eps, groups, norm_before_gate, dout, dz)
    return dx, dvectors, x.new_empty(0) if dz is None else dz


def _backward_results(x: Tensor, weight: Tensor, bias: Tensor | None, z: Tensor | None) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape), _new_dvectors(weight, bias), x.new_empty(0 if z is None else z.shape)


def _gradients(needed: Sequence[bool], given: Sequence[Tensor], *inputs: Any) -> list[Tensor | None]:
    dx, dvectors, dz = _backward(*inputs, *given)
    dbias = dvectors[BIAS] if len(dvectors) > BIAS else None
    return [dx, dvectors[WEIGHT], dbias, dz]


_forward = Operator("gated_norm", normalise, by_name(lambda x: x.new_empty(x.shape), normalise))
_backward = Operator("gated_norm_backward", _run_backward, by_name(_backward_results, _run_backward))
differentiate(_forward.op, _gradients, keep=lambda inputs, output: inputs)
