"""Tensors as the launcher sees them: from torch, from NumPy or through DLPack, described without importing torch."""

import ctypes
import sys
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from turnout.dsl.dtypes import DTYPES, TENSOR_DTYPES, DType
from turnout.dsl.errors import ArgumentTypeError
from turnout.runtime.dlpack import export

_DTYPES = {dtype.long_name: dtype.name for dtype in TENSOR_DTYPES}


@cache
def _dtype_name(kind: Any) -> str:
    name = str(kind).removeprefix("torch.")
    return _DTYPES.get(name, name)


class Geometry(NamedTuple):
    """All about a tensor but its address. Calls with equal geometries share a prepared launch."""

    shape: tuple[int, ...]
    strides: tuple[float, ...]  # in elements; NumPy allows fractions
    kind: Any  # the framework's own dtype
    device: Any
    misalignment: int  # the address modulo 16
    writable: bool

    @property
    def dtype_name(self) -> str:
        return _dtype_name(self.kind)

    @property
    def dtype(self) -> DType:
        return DTYPES[_dtype_name(self.kind)]

    @property
    def empty(self) -> bool:
        return 0 in self.shape

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        if self.empty:
            return 0
        last = 0
        for size, stride in zip(self.shape, self.strides):
            last += (size - 1) * int(stride)
        return (last + 1) * self.dtype.bytes


def nothing(rank: int, dtype: DType) -> Geometry:
    """What stands for a tensor that the caller left out."""
    return Geometry((0,) * rank, (0,) * rank, dtype.name, None, 0, True)


def describe(name: str, tensor: Any) -> tuple[Geometry, int, Any]:
    """A tensor's geometry, its address, and what keeps that valid."""
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
            raise ArgumentTypeError(
                f"{name} must be a plain dense tensor, not a sparse, nested or lazily negated one. Convert it, as "
                "with to_dense() or resolve_neg()"
            )
        address = _address(torch, name, tensor)
        geometry = Geometry(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % 16, True)
    elif isinstance(tensor, np.ndarray):
        if type(tensor) is not np.ndarray and isinstance(tensor, np.ma.MaskedArray):
            raise ArgumentTypeError(f"{name} is a masked array, and a kernel would ignore its mask. Pass a plain one")
        strides = tuple(stride / (tensor.itemsize or 1) for stride in tensor.strides)
        address = tensor.ctypes.data
        geometry = Geometry(tensor.shape, strides, tensor.dtype, "cpu", address % 16, tensor.flags.writeable)
    elif hasattr(tensor, "__dlpack__"):
        tensor = export(name, tensor)
        address = tensor.address
        geometry = Geometry(tensor.shape, tensor.strides, tensor.kind, tensor.device, address % 16, tensor.writable)
    else:
        kinds = "a torch tensor, a NumPy array or a DLPack tensor"
        raise ArgumentTypeError(f"{name} must be {kinds}, not {type(tensor).__name__}")
    return geometry, address, tensor


def is_wrapper(tensor: Any) -> bool:
    """Whether a torch tensor only stands for its values, as under vmap. Its address then means nothing."""
    torch = sys.modules["torch"]
    return bool(
        type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
    )


def _address(torch: Any, name: str, tensor: Any) -> int:
    """Where a torch tensor's values lie."""
    if is_wrapper(tensor):
        cause = "under a transform such as torch.vmap" if type(tensor) is torch.Tensor else f"a {type(tensor).__name__}"
        raise ArgumentTypeError(
            f"{name} has no memory of its own: it is {cause}. Pass a plain tensor, or use turnout.ops.custom_op"
        )
    try:
        address: int = tensor.data_ptr()
    except RuntimeError:
        address = 0
    if not address and tensor.numel() and not tensor.is_meta:  # A meta tensor is refused later, for its device.
        raise ArgumentTypeError(
            f"{name} has no memory of its own: it was freed or never allocated. Pass a plain tensor"
        )
    return address


def as_array(geometry: Geometry, address: int) -> np.ndarray[Any, Any]:
    """A NumPy view of a tensor in host memory."""
    dtype = geometry.dtype.numpy
    if geometry.empty:
        return np.empty(geometry.shape, dtype)
    strides = [int(stride) * dtype.itemsize for stride in geometry.strides]
    memory = memoryview((ctypes.c_char * geometry.span).from_address(address))
    return np.ndarray(geometry.shape, dtype, memory, strides=strides)
