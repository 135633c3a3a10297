"""The backward pass of Mamba-1's scan, as a torch operator."""

import torch
from torch import Tensor

import turnout as tn
from turnout.kernels.mamba.selective_backward import CHUNK, ROWS, selective_scan_backward
from turnout.ops.library.tensors import padded
from turnout.ops.mamba import calls
from turnout.ops.mamba.autograd import backward_operator


def _run_scan_backward(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    softplus: bool,
    gives_final: bool,
    dout: Tensor,
    dfinal: Tensor | None,
) -> list[Tensor]:
    floats = {"u": u, "delta": delta, "A": A, "B": B, "C": C, "D": D, "z": z, "delta_bias": delta_bias}
    originals = {name: tensor for name, tensor in floats.items() if tensor is not None}
    if not u.numel():
        return [tensor.new_zeros(tensor.shape) for tensor in originals.values()]
    batch, channels, time = u.shape
    inputs = calls.scan_inputs(u, delta, A, B, C, D, z, delta_bias)

    found, outputs = {}, {}
    for name, tensor in originals.items():
        is_weight = tensor.dim() <= 2  # It has no batch, so the kernel gives a part of its gradient for each row.
        if is_weight:
            found[name] = u.new_empty((batch, *tensor.shape), dtype=torch.float32)
        elif name in ("B", "C"):
            found[name] = _mixer_sums(inputs[name], channels, time)
        else:
            found[name] = inputs[name].new_empty(u.shape)
        outputs[f"d{name}_constant" if is_weight and name in ("B", "C") else f"d{name}"] = found[name]

    cuts = tn.cdiv(time, CHUNK) - 1
    selective_scan_backward(
        **inputs,
        **outputs,
        softplus=softplus,
        dout=calls.with_time_contiguous(dout.to(inputs["u"].dtype)),
        dfinal=dfinal,
        starts=u.new_empty((batch, cuts, *A.shape), dtype=torch.float32) if cuts else None,
    )
    return [_finished(found[name], tensor) for name, tensor in originals.items()]


def _mixer_sums(mixer: Tensor, channels: int, time: int) -> Tensor:
    """The zeros to which the kernel adds the gradient of a B or C that changes with time."""
    batch, groups, n, _ = mixer.shape
    if torch.are_deterministic_algorithms_enabled():  # Then no two blocks may add to one sum.
        groups = channels // ROWS if channels // groups % ROWS == 0 else channels
    return mixer.new_zeros((batch, groups, n, padded(time, torch.float32)), dtype=torch.float32)


def _finished(found: Tensor, like: Tensor) -> Tensor:
    """The gradient of `like`, from what the kernel found for it."""
    if like.dim() <= 2:
        found = found.sum(0)
    elif found.dim() == 4:
        groups = like.shape[1] if like.dim() == 4 else 1
        if found.shape[1] > groups:
            found = torch.unflatten(found, 1, (groups, -1)).sum(2)
        found = found[..., : like.shape[-1]].reshape(like.shape)
    return found.to(like.dtype).contiguous()


scan_backward = backward_operator(calls.scan, "selective_scan_backward", _run_scan_backward, floats=8)
