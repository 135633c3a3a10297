"""Builds a libcuda.so.1 whose functions are Python's, and loads it so that the real cuda.bindings finds it."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint32, c_uint64, c_void_p
from pathlib import Path

NAME = "libcuda.so.1"
NO_DEVICE = 100
SOURCE = Path(__file__).with_name("libcuda.c")
BUILT = Path(__file__).with_name(NAME)  # A card kit has it ready, since its machine may have no C compiler.


# These follow cuda.h.
class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("pad", c_int), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(LaunchAttribute)),
        ("count", c_uint),
    )


SIGNATURES = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxGetCurrent": [POINTER(c_void_p)],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxPushCurrent": [c_void_p],
    "cuCtxPopCurrent": [POINTER(c_void_p)],
    "cuMemAlloc": [POINTER(c_uint64), ctypes.c_size_t],
    "cuMemFree": [c_uint64],
    "cuMemcpyHtoD": [c_uint64, c_void_p, ctypes.c_size_t],
    "cuMemcpyDtoH": [c_void_p, c_uint64, ctypes.c_size_t],
    "cuMemsetD8Async": [c_uint64, ctypes.c_ubyte, ctypes.c_size_t, c_void_p],
    "cuStreamCreate": [POINTER(c_void_p), c_uint],
    "cuStreamSynchronize": [c_void_p],
    "cuStreamGetId": [c_void_p, POINTER(c_uint64)],
    "cuStreamIsCapturing": [c_void_p, POINTER(c_int)],
    "cuThreadExchangeStreamCaptureMode": [POINTER(c_int)],
    "cuModuleLoadData": [POINTER(c_void_p), c_void_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuTensorMapEncodeTiled": [
        *(c_void_p, c_int, c_uint32, c_void_p),
        *(POINTER(c_uint64), POINTER(c_uint64), POINTER(c_uint32), POINTER(c_uint32)),
        *(c_int, c_int, c_int, c_int),
    ],
    "cuLaunchKernelEx": [POINTER(LaunchConfig), c_void_p, POINTER(c_void_p), c_void_p],
}


class Library:
    """The bindings keep its addresses for good, so a process has one. With no `handler`, it reports no device."""

    def __init__(self):
        self.handler = None
        self.functions = {
            name.encode(): ctypes.CFUNCTYPE(c_int, *types)(functools.partial(self.forward, name))
            for name, types in SIGNATURES.items()
        }
        self.find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(lambda name: address(self.functions.get(name)))
        with tempfile.TemporaryDirectory() as folder:
            path = BUILT if BUILT.exists() else build(Path(folder))
            c_void_p.in_dll(ctypes.CDLL(path), "find").value = address(self.find)

    def forward(self, name, *arguments):
        return self.handler(name, *arguments) if self.handler else NO_DEVICE


def build(folder, source=SOURCE):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-pthread", f"-Wl,-soname,{NAME}", "-o", folder / NAME, source], check=True
    )
    return folder / NAME


def address(function):
    return ctypes.cast(function, c_void_p).value


loaded = functools.cache(Library)  # From here on the process sees no real driver.


def library():
    """For tests that share their process with those of a real card."""
    import pytest  # remote.py uses this module where there may be none.

    if not loaded.cache_info().currsize:
        with contextlib.suppress(OSError):
            ctypes.CDLL(NAME)
            pytest.skip("a real driver is installed, and a process can load only one")
    return loaded()
