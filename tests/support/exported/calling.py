"""Calls exported C through ctypes, with the arguments that the kernel takes in Python."""

import ctypes
import shutil
import tempfile
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from turnout.dsl.switches import spell
from turnout.runtime.tensors import describe
from turnout.tools.export.api import SETTINGS, STAMP, apis_of

CPU, CUDA = 1, 2
CODES = ("OK", "ArgumentError", "ArgumentTypeError", "OverlapError", "VariantError", "DeviceError")

_libc = ctypes.CDLL(None)
_libc.malloc.restype, _libc.free.argtypes = c_void_p, [c_void_p]
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_CAPSULE_NAME = b"dltensor"


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
    )


class _Integers:
    """From malloc, so that the address sanitizer sees a read past their end."""

    def __init__(self, values):
        self.address, self.free = _libc.malloc(8 * len(values)), _libc.free
        (c_int64 * len(values)).from_address(self.address)[:] = values

    def __del__(self):
        self.free(self.address)


@dataclass(frozen=True)
class Tensor:
    """A DLTensor that both C and Python take. There need be no memory at its address."""

    data: int
    shape: tuple
    strides: tuple | None
    dtype: tuple  # its code, bits and lanes
    device: tuple = (CUDA, 0)
    byte_offset: int = 0

    @classmethod
    def of(cls, tensor):
        """A torch tensor. In a rehearsal one on the CPU stands for one on the first card."""
        geometry, address, _ = describe("", tensor)
        dtype = (geometry.dtype.dlpack, geometry.dtype.bits, 1)
        return cls(address, tuple(geometry.shape), geometry.strides, dtype, (CUDA, tensor.device.index or 0))

    def structure(self):
        shape, strides = _Integers(self.shape), self.strides is not None and _Integers(self.strides)
        pointers = (shape.address, strides.address if strides else None)
        made = DLTensor(self.data, self.device, len(self.shape), *self.dtype, *pointers, self.byte_offset)
        made.kept = (shape, strides)
        return made

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **keywords):
        vars(self)["exported"] = self.structure()
        return _capsule(ctypes.addressof(self.exported), _CAPSULE_NAME, None)


class _Status(ctypes.Structure):
    _fields_ = (("code", ctypes.c_int), ("message", c_char_p), ("variant", c_char_p))


class Status(NamedTuple):
    code: str  # the name of Python's exception, or "OK"
    message: str
    variant: str


def _read(status):
    return Status(CODES[status.code], status.message.decode(), status.variant.decode())


def _ctype(declared):
    name = declared.strip().removesuffix("_t").replace("size", "size_t")
    return POINTER(DLTensor) if "DLTensor" in name else c_void_p if "*" in name else getattr(ctypes, f"c_{name}")


class Kernel:
    """Its keywords are the kernel's arguments and axes by their names in Python. `settings` has the other options."""

    def __init__(self, library, api):
        self.api = api
        fields = [(each.name, _ctype(each.type)) for each in api.optional]
        fields += [(axis.name, c_int64) for axis in api.axes.values()]
        fields += [*((setting.name, _ctype(setting.type)) for setting in SETTINGS), (STAMP, ctypes.c_uint32)]
        self.Options = type("Options", (ctypes.Structure,), {"_fields_": fields})

        def function(suffix, result, *parameters):
            return ctypes.CFUNCTYPE(result, *parameters)((api.function + suffix, library))

        required = [_ctype(each.type) for each in api.required]
        self.function = function("", _Status, *required, POINTER(self.Options), c_void_p)
        self.defaults = function("_defaults", self.Options)
        self.workspace_size = function("_workspace_size", ctypes.c_size_t)
        self._load = function("_load", _Status, ctypes.c_int)

    def load(self, device):
        return _read(self._load(device))

    def __call__(self, *args, settings=None, **keywords):
        api, options, settings = self.api, self.defaults(), dict(settings or {})
        stream = settings.pop("stream", None)
        values = {name: _passed(value) for name, value in (dict(zip(api.arguments, args)) | keywords).items()}
        for name, value in values.items():
            if name in api.axes:
                setattr(options, api.axes[name].name, api.axes[name].numbers.get(spell(value), value))
            elif api.arguments[name].default is not None:
                setattr(options, api.arguments[name].name, value)
        for name, value in settings.items():
            setattr(options, name, value)
        return _read(self.function(*(values.get(each.parameter.name) for each in api.required), options, stream))


def _passed(value):
    if hasattr(value, "data_ptr"):
        value = Tensor.of(value)
    return ctypes.pointer(value.structure()) if isinstance(value, Tensor) else value


def kernels_in(library, interfaces):
    """By name. They are loaded from a copy, since C remembers its cards and each test has others."""
    with tempfile.TemporaryDirectory() as folder:
        loaded = ctypes.CDLL(shutil.copy(library, Path(folder)))
    return {api.interface.name: Kernel(loaded, api) for api in apis_of(list(interfaces))}
