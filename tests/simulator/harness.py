"""Launches PTX on NumPy arrays."""

import re

import numpy as np
from ml_dtypes import bfloat16

from turnout.runtime.device import Code, Span, TensorMap
from turnout.sim import Simulator

DTYPE_NAMES = {np.dtype(np.float16): "f16", np.dtype(bfloat16): "bf16", np.dtype("f4"): "f32", np.dtype("i4"): "i32"}


def aligned(values, dtype=None):
    """A copy that starts on 256 bytes, with a gap after it that is in no buffer."""
    values = np.asarray(values, dtype)
    raw = np.zeros(values.nbytes + 512, np.uint8)
    start = -raw.ctypes.data % 256
    copy = raw[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def normal(seed, *shape, dtype=bfloat16):
    return aligned(np.random.default_rng(seed).standard_normal(shape), dtype)


def nans(*shape, dtype=bfloat16):
    return aligned(np.full(shape, np.nan), dtype)


class Boxes:
    """An array that is passed as a tensor map. `box` is innermost first."""

    def __init__(self, array, box, swizzle=0):
        self.array = array
        self.map = TensorMap(
            DTYPE_NAMES[array.dtype], array.ctypes.data, array.shape[::-1], array.strides[-2::-1], tuple(box), swizzle
        )


def span(name, array):
    low, high = np.lib.array_utils.byte_bounds(array)
    return Span(name, low, high - low, array.flags.writeable)


def launch(ptx, args, *, grid=(1, 1, 1), threads=32, shared=0, cluster=1, device=None, spans=None):
    """An array is passed as its address, an int as an i32, a float as an f32, and a NumPy scalar as it is."""
    device = device or Simulator()
    packed, offsets, found = b"", [], []
    for number, arg in enumerate(args):
        if isinstance(arg, Boxes):
            data, align = device.encode(arg.map), 64
            found.append(span(f"arg{number}", arg.array))
        elif isinstance(arg, np.ndarray):
            data, align = np.uint64(arg.ctypes.data).tobytes(), 8
            found.append(span(f"arg{number}", arg))
        else:
            data = {int: np.int32, float: np.float32}.get(type(arg), type(arg))(arg).tobytes()
            align = len(data)
        packed += bytes(-len(packed) % align)
        offsets.append(len(packed))
        packed += data
    symbol = re.search(r"\.entry (\w+)", ptx)[1]
    code = Code(symbol, ptx, None, threads, shared, cluster, tuple(offsets), len(packed))
    device.load(code).launch(grid, packed, 0, found if spans is None else spans)
