"""PTX's types as NumPy's."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

SIGNED = ("s16", "s32", "s64")
UNSIGNED = ("u16", "u32", "u64")
INTEGERS = SIGNED + UNSIGNED
BITS = ("b16", "b32", "b64")
HALVES = ("f16", "bf16", "f16x2", "bf16x2")
FP8 = ("e4m3", "e5m2")
FLOATS = ("f32", "f64") + HALVES

DTYPES: dict[str, DType] = {
    "pred": np.dtype(np.bool_),
    **{f"{kind}{8 * size}": np.dtype(f"{code}{size}") for kind, code in ("bu", "uu", "si") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    # A packed pair lies in its register as plain bits.
    **dict.fromkeys(("f16x2", "bf16x2", "s16x2", "u16x2"), np.dtype(np.uint32)),
    **dict.fromkeys(("e4m3x2", "e5m2x2"), np.dtype(np.uint16)),
    "f32x2": np.dtype(np.uint64),
}


def element(name: str) -> DType:
    """The type of one value: of either half, for a packed pair."""
    return DTYPES[name.removesuffix("x2")]


def bits_of(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def poison(size: int) -> Array:
    """Bytes that nothing has written: a NaN in every float type, and a huge integer."""
    return np.full((size + 1) // 2, 0x7FFF, np.uint16).view(np.uint8)[:size]
