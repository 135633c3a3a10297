"""The element types of tensors, tiles and scalars."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. Each exists once, so `is` and `==` agree."""

    name: str
    kind: Literal["float", "int", "bool"]
    numpy: np.dtype[Any]

    @property
    def bytes(self) -> int:
        return self.numpy.itemsize

    def __repr__(self) -> str:
        return self.name


f16 = DType("f16", "float", np.dtype(np.float16))
bf16 = DType("bf16", "float", np.dtype(ml_dtypes.bfloat16))
f32 = DType("f32", "float", np.dtype(np.float32))
i32 = DType("i32", "int", np.dtype(np.int32))
i64 = DType("i64", "int", np.dtype(np.int64))  # Addresses and strides; kernels cannot name it.
boolean = DType("boolean", "bool", np.dtype(np.bool_))

HALVES = (f16, bf16)
DTYPES = {dtype.name: dtype for dtype in (f16, bf16, f32, i32, i64, boolean)}
I32_RANGE = range(-(2**31), 2**31)
