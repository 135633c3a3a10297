"""Reads a tensor that another library exports through DLPack. The structures are those of dlpack.h, version 1.1."""

import ctypes
import math
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from typing import Any, NamedTuple

from turnout.dsl.dtypes import DTYPES
from turnout.dsl.errors import ArgumentError, ArgumentTypeError

_DEVICES = {1: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}  # the host, a card, pinned memory and managed memory
_DTYPES = {(dtype.dlpack, dtype.bits): dtype.long_name for dtype in DTYPES.values()}
_OTHER_KINDS = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}"}  # so that a refusal can name them
_READ_ONLY, _COPIED = 1, 2
_IMMUTABLE = {"jax", "jaxlib", "pyarrow", "tensorflow"}  # libraries whose arrays never change, and export no flag
_DEFAULT_STREAM = 1  # DLPack's name for stream 0

_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (("version", c_uint32 * 2), ("owner", c_void_p * 2), ("flags", c_uint64), ("tensor", _Tensor))


class Exported(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    kind: str
    device: str
    address: int
    writable: bool
    capsule: Any  # The memory is sure to last only as long as this does.


def export(name: str, tensor: Any) -> Exported:
    """On a card, its library is asked to order its own work on the tensor before the stream that we launch on."""
    device_type, index = tensor.__dlpack_device__()
    if device_type not in _DEVICES:
        raise ArgumentError(f"{name} is on DLPack's device type {int(device_type)}, and Turnout runs on cuda and cpu")
    device, asked = _DEVICES[device_type], {}
    if device == "cuda":
        from turnout.runtime.cuda import card

        device, asked = f"cuda:{index}", {"stream": card(index).stream() or _DEFAULT_STREAM}
    try:
        try:
            capsule = tensor.__dlpack__(max_version=(1, 1), **asked)
        except TypeError:  # The protocol's way to tell that a library predates versions.
            capsule = tensor.__dlpack__(**asked)
    except BufferError as reason:
        raise ArgumentTypeError(f"{name} cannot be exported through DLPack: {reason}") from None
    label = _name(capsule)
    address = _pointer(capsule, label)
    if label == b"dltensor_versioned":
        held = _Versioned.from_address(address)
        found, flags = held.tensor, held.flags
    else:
        found, flags = _Tensor.from_address(address), _READ_ONLY if _says_read_only(tensor) else 0
    shape = tuple(found.shape[: found.rank])
    strides = found.strides[: found.rank] if found.strides else [math.prod(shape[n + 1 :]) for n in range(found.rank)]
    other = _OTHER_KINDS.get(found.code, f"DLPack's code {found.code}").format(found.bits)
    kind = _DTYPES.get((found.code, found.bits), other)
    if found.lanes > 1:
        kind += f"x{found.lanes}"
    # What is written to a copy would be lost.
    writable = not (flags & (_READ_ONLY | _COPIED) or _is_immutable(tensor))
    return Exported(shape, tuple(strides), kind, device, found.data + found.offset, writable, capsule)


def _is_immutable(tensor: Any) -> bool:
    """Whether its type, or one that it derives from, belongs to a library of immutable arrays."""
    return any(each.__module__.partition(".")[0] in _IMMUTABLE for each in type(tensor).__mro__)


def _says_read_only(tensor: Any) -> bool:
    """Before version 1.0 DLPack had no flags, so this asks the other protocols that an array may have."""
    if _is_immutable(tensor):
        return True
    for protocol in ("__cuda_array_interface__", "__array_interface__"):
        data = getattr(tensor, protocol, {}).get("data")
        if isinstance(data, tuple):
            return bool(data[1])
    try:
        return memoryview(tensor).readonly
    except (TypeError, ValueError, BufferError):
        return False
