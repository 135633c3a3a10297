"""The element types of tensors, tiles and scalars."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. Each exists once, so `is` and `==` agree."""

    name: str
    kind: Literal["float", "int", "bool"]
    bytes: int

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.name in ("bf16", "e4m3"):
            import ml_dtypes  # It takes a second to load, and neither compiling nor a card needs it.

            kind: Any = ml_dtypes.bfloat16 if self.name == "bf16" else ml_dtypes.float8_e4m3fn
        else:
            kind = f"{self.kind[0]}{self.bytes}"
        found: np.dtype[Any] = np.dtype(kind)
        return found

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name  # Pickled by its name in this module, so that it still exists once.


f16 = DType("f16", "float", 2)
bf16 = DType("bf16", "float", 2)
e4m3 = DType("e4m3", "float", 1)
f32 = DType("f32", "float", 4)
i32 = DType("i32", "int", 4)
i64 = DType("i64", "int", 8)  # Addresses and strides; kernels cannot name it.
boolean = DType("boolean", "bool", 1)

HALVES = (f16, bf16)
NARROW = (*HALVES, e4m3)  # What `@` multiplies. Other arithmetic on them is done in f32.
CARRIERS = {boolean: i32} | dict.fromkeys(NARROW, f32)  # What a scalar travels to a kernel as, if not as itself.
DTYPES = {dtype.name: dtype for dtype in (*NARROW, f32, i32, i64, boolean)}
E4M3_MAX = 448.0  # It has no infinity, so conversions saturate.
I32_RANGE = range(-(2**31), 2**31)
