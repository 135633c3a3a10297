"""The element types of tensors, tiles and scalars. Each is one row, with every name that other software has for it.

The tracer, the passes, the runtime and the simulator know a narrow float only by its row. docs/architecture.md says how
to add one.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True, eq=False, kw_only=True)
class DType:
    """An element type. Each exists once, so `is` and `==` agree."""

    name: str
    kind: Literal["float", "int", "bool"]
    bits: int
    signed: bool = True
    long_name: str
    """What NumPy (with ml_dtypes) and torch call it."""
    dlpack: int
    """Its `DLDataTypeCode`, from dlpack.h."""
    tma: str | None
    """The end of its `CUtensorMapDataType`, which has bytes for every 8-bit type. None if no tensor may hold it."""
    cute: str
    """Its class in the CuTe DSL."""
    ptx: str
    aliases: tuple[str, ...] = ()
    """More names that people type on the command line."""
    saturates_at: float | None = None
    """If conversions to it never give infinity, the largest number that they do give."""
    needs: str | None = None
    """The feature that a card needs for it, from `turnout.dsl.arch.FEATURES`."""

    def __post_init__(self) -> None:
        if self.is_fp8 and not (self.saturates_at and self.needs):
            raise ValueError(
                f"{self.name} needs saturates_at and needs: only some cards convert to it, and all saturate"
            )

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def is_narrow(self) -> bool:
        """Whether it is a float that tensor cores multiply. Other arithmetic on one is done in f32."""
        return self.kind == "float" and self.bits < 32

    @property
    def is_fp8(self) -> bool:
        return self.kind == "float" and self.bits == 8

    @property
    def carrier(self) -> "DType":
        """What a scalar of this type travels as, to a kernel or between lanes."""
        if self.kind == "bool":
            return i32
        return f32 if self.is_narrow else self

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if hasattr(np, self.long_name):
            return np.dtype(self.long_name)
        import ml_dtypes  # It takes a second to load, and neither compiling nor a card needs it.

        found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.long_name))
        return found

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name  # Pickled by its name in this module, so that it still exists once.


f16 = DType(
    name="f16",
    kind="float",
    bits=16,
    long_name="float16",
    dlpack=2,
    tma="FLOAT16",
    cute="Float16",
    ptx="f16",
    aliases=("fp16", "half"),
)
bf16 = DType(
    name="bf16",
    kind="float",
    bits=16,
    long_name="bfloat16",
    dlpack=4,
    tma="BFLOAT16",
    cute="BFloat16",
    ptx="bf16",
)
e4m3 = DType(
    name="e4m3",
    kind="float",
    bits=8,
    long_name="float8_e4m3fn",
    dlpack=10,
    tma="UINT8",
    cute="Float8E4M3FN",
    ptx="e4m3",
    aliases=("fp8", "f8", "float8", "e4m3fn"),
    saturates_at=448.0,
    needs="fp8",
)
f32 = DType(
    name="f32",
    kind="float",
    bits=32,
    long_name="float32",
    dlpack=2,
    tma="FLOAT32",
    cute="Float32",
    ptx="f32",
    aliases=("fp32", "float"),
)
i32 = DType(name="i32", kind="int", bits=32, long_name="int32", dlpack=0, tma="INT32", cute="Int32", ptx="s32")
# For addresses and strides. Kernels cannot name it.
i64 = DType(name="i64", kind="int", bits=64, long_name="int64", dlpack=0, tma=None, cute="Int64", ptx="s64")
boolean = DType(
    name="boolean",
    kind="bool",
    bits=8,
    signed=False,
    long_name="bool",
    dlpack=6,
    tma=None,
    cute="Boolean",
    ptx="pred",
)

DTYPES = {name: row for name, row in dict(globals()).items() if isinstance(row, DType)}
TENSOR_DTYPES = tuple(dtype for dtype in DTYPES.values() if dtype.tma)
I32_RANGE = range(-(2**31), 2**31)
