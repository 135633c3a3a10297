"""The witnesses' data, and how their kernels point at it."""

import numpy as np
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "f32": torch.float32,
    "i8": torch.int8,
    "i32": torch.int32,
}


def integers(seed, shape, dtype):
    """So small that sums of their products are exact, even in the short accumulator of FP8."""
    return torch.from_numpy(np.random.default_rng(seed).integers(-3, 4, shape)).to(DTYPES[dtype])


def distinct(seed, shape, dtype):
    """For copies. Few are equal and none is zero, so a misplaced element shows, and so does a missing one."""
    return torch.from_numpy(np.random.default_rng(seed).uniform(1, 400, shape)).to(DTYPES[dtype])


def zeros(shape, dtype):
    return torch.zeros(shape, dtype=DTYPES[dtype])


def exact(tensor):
    """A copy, in NumPy and float64."""
    return tensor.double().numpy().copy()


def assert_equal(tensor, expected):
    np.testing.assert_array_equal(exact(tensor), expected, strict=True)


@gluon.jit
def matrix(base, rows: gl.constexpr, columns: gl.constexpr, layout: gl.constexpr):
    """Pointers to a row-major matrix, spread over threads by `layout`."""
    row = gl.arange(0, rows, gl.SliceLayout(1, layout))
    column = gl.arange(0, columns, gl.SliceLayout(0, layout))
    return base + row[:, None] * columns + column[None, :]
