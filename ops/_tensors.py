"""What the torch functions share: checks that speak of their own arguments, and copies that kernels can read."""

from collections.abc import Callable
from typing import Any

import torch

from turnout.dsl.errors import ArgumentError, ArgumentTypeError, UnsupportedError

ROW = 8  # 16-bit elements in the 16 bytes that rows are aligned to


def check_halves(function: str, **tensors: torch.Tensor) -> None:
    """They must be dense tensors of one 16-bit dtype, on one device."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided or tensor.is_nested:
            raise ArgumentTypeError(f"{function}: {name} must be a dense torch tensor, not {type(tensor).__name__}")
        if tensor.dtype not in (torch.float16, torch.bfloat16):
            raise ArgumentTypeError(f"{function}: {name} has dtype {tensor.dtype}, but must be float16 or bfloat16")
    if len({tensor.dtype for tensor in tensors.values()}) > 1:
        listed = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
        raise ArgumentTypeError(f"{function}: the tensors must have one dtype, but {listed}")
    devices = {tensor.device for tensor in tensors.values()}
    if len(devices) > 1 or devices.pop().type not in ("cuda", "cpu"):
        listed = ", ".join(f"{name} is on {tensor.device}" for name, tensor in tensors.items())
        raise ArgumentError(f"{function}: the tensors must be on one device, cuda or cpu, but {listed}")


def padded(size: int) -> int:
    return size + -size % ROW


def is_readable(tensor: torch.Tensor, unit: int) -> bool:
    """Whether its rows along dimension `unit` are contiguous, and start and end on 16 bytes."""
    shape, strides = tensor.shape, tensor.stride()
    others = (stride for n, stride in enumerate(strides) if n != unit and shape[n] > 1)
    aligned = tensor.data_ptr() % 16 == 0 and shape[unit] % ROW == 0 and not any(stride % ROW for stride in others)
    return aligned and strides[unit] == 1 and not tensor.is_neg()


def copied(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """A new contiguous tensor of this shape, with zeros past the old one's edges."""
    copy = tensor.new_empty(shape) if shape == tensor.shape else tensor.new_zeros(shape)
    copy[tuple(map(slice, tensor.shape))] = tensor
    return copy


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, run: Callable[[], Any], *inputs: torch.Tensor) -> Any:
        ctx.function = name
        return run()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise UnsupportedError(f"turnout.ops.{ctx.function} has no backward pass")


def forward_only(name: str, run: Callable[[], Any], *inputs: torch.Tensor) -> Any:
    """Asking for a gradient through the result raises, rather than giving none in silence."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return _NoBackward.apply(name, run, *inputs)  # type: ignore[no-untyped-call]
    return run()
