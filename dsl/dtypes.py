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
    fraction_bits: int = 0
    long_name: str
    """What NumPy (with ml_dtypes) and torch call it."""
    dlpack: int
    """Its `DLDataTypeCode`, from dlpack.h."""
    tma: str
    """The end of its `CUtensorMapDataType`. Narrow types that have none of their own move as unsigned integers."""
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
    def computed_in(self) -> "DType":
        """The type in which its arithmetic is done. Registers have 32 bits, so narrower numbers are widened first."""
        if self.kind == "bool" or self.bits >= 32:
            return self
        return f32 if self.kind == "float" else i32

    @property
    def carrier(self) -> "DType":
        """What a scalar of this type travels as, to a kernel or between lanes."""
        return i32 if self.kind == "bool" else self.computed_in

    @property
    def stored_as(self) -> "DType":
        """What memory holds for it."""
        return u8 if self.kind == "bool" else self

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
    fraction_bits=10,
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
    fraction_bits=7,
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
    fraction_bits=3,
    long_name="float8_e4m3fn",
    dlpack=10,
    tma="UINT8",
    cute="Float8E4M3FN",
    ptx="e4m3",
    aliases=("fp8", "f8", "float8", "e4m3fn"),
    saturates_at=448.0,
    needs="fp8",
)
e5m2 = DType(
    name="e5m2",
    kind="float",
    bits=8,
    fraction_bits=2,
    long_name="float8_e5m2",
    dlpack=12,
    tma="UINT8",
    cute="Float8E5M2",
    ptx="e5m2",
    saturates_at=57344.0,
    needs="fp8",
)
f32 = DType(
    name="f32",
    kind="float",
    bits=32,
    fraction_bits=23,
    long_name="float32",
    dlpack=2,
    tma="FLOAT32",
    cute="Float32",
    ptx="f32",
    aliases=("fp32", "float"),
)
i8 = DType(name="i8", kind="int", bits=8, long_name="int8", dlpack=0, tma="UINT8", cute="Int8", ptx="s8")
u8 = DType(
    name="u8",
    kind="int",
    bits=8,
    signed=False,
    long_name="uint8",
    dlpack=1,
    tma="UINT8",
    cute="Uint8",
    ptx="u8",
)
i16 = DType(name="i16", kind="int", bits=16, long_name="int16", dlpack=0, tma="UINT16", cute="Int16", ptx="s16")
i32 = DType(name="i32", kind="int", bits=32, long_name="int32", dlpack=0, tma="INT32", cute="Int32", ptx="s32")
u32 = DType(
    name="u32",
    kind="int",
    bits=32,
    signed=False,
    long_name="uint32",
    dlpack=1,
    tma="UINT32",
    cute="Uint32",
    ptx="u32",
)
i64 = DType(name="i64", kind="int", bits=64, long_name="int64", dlpack=0, tma="INT64", cute="Int64", ptx="s64")
boolean = DType(
    name="boolean",
    kind="bool",
    bits=8,
    signed=False,
    long_name="bool",
    dlpack=6,
    tma="UINT8",
    cute="Boolean",
    ptx="pred",
)

DTYPES = {name: row for name, row in dict(globals()).items() if isinstance(row, DType)}
TENSOR_DTYPES = tuple(DTYPES.values())
SCALAR_DTYPES = (f32, i32, u32, i64, boolean)
"""What a scalar argument may be."""
SIZE_DTYPES = (i32, i64)
"""What sizes are worked out in. The host refuses a call in which one of these would wrap."""
I32_RANGE = range(-(2**31), 2**31)
