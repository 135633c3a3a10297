"""What the torch functions share: checks that speak of their own arguments, and copies that kernels can read."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from turnout.dsl.arch import Arch, default_branch
from turnout.dsl.errors import ArgumentError, ArgumentTypeError
from turnout.runtime import settings
from turnout.runtime.dispatch import SIMULATED_CAPABILITY

ROW_BYTES = 16  # what rows are aligned to
H100_MULTIPROCESSORS = 132  # CPU tensors take the path that they would take there.
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


def check_tensor(function: str, name: str, tensor: torch.Tensor, dtypes: Sequence[torch.dtype]) -> None:
    """The argument `name` of `function` must be a dense tensor of one of these dtypes."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided or tensor.is_nested:
        raise ArgumentTypeError(f"{function}: {name} must be a dense torch tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        allowed = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise ArgumentTypeError(f"{function}: {name} has dtype {tensor.dtype}, but must be {allowed}")


def check_alike(function: str, dtypes: Sequence[torch.dtype], **tensors: torch.Tensor) -> None:
    """They must be dense tensors of one of these dtypes, on one device."""
    for name, tensor in tensors.items():
        check_tensor(function, name, tensor, dtypes)
    if len({tensor.dtype for tensor in tensors.values()}) > 1:
        listed = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
        raise ArgumentTypeError(f"{function}: the tensors must have one dtype, but {listed}")
    check_devices(function, **tensors)


def check_floats(
    function: str, required: Mapping[str, torch.Tensor], optional: Mapping[str, torch.Tensor | None]
) -> dict[str, torch.Tensor]:
    """Each may have a float dtype of its own, on one device. Returns those that are given."""
    given = {**required, **{name: tensor for name, tensor in optional.items() if tensor is not None}}
    for name, tensor in given.items():
        check_tensor(function, name, tensor, FLOATS)
    check_devices(function, **given)
    return given


def of_one_dtype(*tensors: torch.Tensor | None) -> list[Any]:
    """The tensors, or if their dtypes differ, the same in float32."""
    mixed = len({tensor.dtype for tensor in tensors if tensor is not None}) > 1
    return [tensor.float() if mixed and tensor is not None else tensor for tensor in tensors]


def check_devices(function: str, **tensors: torch.Tensor) -> None:
    devices = {tensor.device for tensor in tensors.values()}
    if len(devices) > 1 or devices.pop().type not in ("cuda", "cpu"):
        listed = ", ".join(f"{name} is on {tensor.device}" for name, tensor in tensors.items())
        raise ArgumentError(f"{function}: the tensors must be on one device, cuda or cpu, but {listed}")


def padded(size: int, dtype: torch.dtype) -> int:
    """The least length from `size` on at which a row ends aligned."""
    return size + -size % (ROW_BYTES // dtype.itemsize)


def is_readable(tensor: torch.Tensor, unit: int) -> bool:
    """Whether its rows along dimension `unit` are contiguous, and start and end on 16 bytes."""
    shape, strides = tensor.shape, tensor.stride()
    row = ROW_BYTES // tensor.itemsize  # in elements
    if strides[unit] != 1 or shape[unit] % row or tensor.data_ptr() % ROW_BYTES or tensor.is_neg():
        return False
    if unit == -1 and tensor.is_contiguous() and 0 not in shape:  # the usual case, which must be quick
        return True
    unit %= len(shape)
    return not [n for n, stride in enumerate(strides) if stride % row and n != unit and shape[n] > 1]


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy whose last dimension is contiguous and padded."""
    if is_readable(tensor, -1):
        return tensor
    *outer, length = tensor.shape
    return copied(tensor, (*outer, padded(length, tensor.dtype)))


def copied(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """A new contiguous tensor of this shape, with zeros past the old one's edges."""
    copy = tensor.new_empty(shape) if shape == tensor.shape else tensor.new_zeros(shape)
    copy[tuple(map(slice, tensor.shape))] = tensor
    return copy


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """A matrix with contiguous rows: a view if there is one."""
    matrix = x.reshape(-1, x.shape[-1]).resolve_neg()
    return matrix if matrix.stride(1) == 1 else matrix.clone(memory_format=torch.contiguous_format)


def in_rows(x: torch.Tensor, rank: int = 4) -> torch.Tensor:
    """Sequences that lie end to end are one row of a batch."""
    return x if x.dim() == rank else x.unsqueeze(0)


def cropped(x: torch.Tensor, length: int) -> torch.Tensor:
    """Without the padding of its last dimension."""
    return x if x.shape[-1] == length else x[..., :length].contiguous()


def capacity(device: torch.device) -> tuple[int, int]:
    """The multiprocessors, and how many of attention's decoding blocks each holds."""
    multiprocessors, capability = _card_of(device)
    return multiprocessors, 1 if capability // 10 == 9 else 2


def arch_of(device: torch.device) -> Arch:
    """What a kernel's schedule sees, in a call on this device."""
    _, capability = _card_of(device)
    return default_branch(settings.forced_capability() or capability).arch


def _card_of(device: torch.device) -> tuple[int, int]:
    """The multiprocessors and the compute capability of the card, or of the one that CPU tensors stand for."""
    if device.type == "cuda":
        return _cuda_card(device)
    if settings.profiler:
        profiled = settings.profiler.context.device
        return profiled.multiprocessors, profiled.capability
    return H100_MULTIPROCESSORS, SIMULATED_CAPABILITY


@cache
def _cuda_card(device: torch.device) -> tuple[int, int]:
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count, 10 * card.major + card.minor
