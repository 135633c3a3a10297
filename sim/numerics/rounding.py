"""IEEE rounding in PTX's four modes, on top of NumPy's round-to-nearest."""

from collections.abc import Callable
from functools import cache

import ml_dtypes
import numpy as np

from turnout.sim.numerics.dtypes import DTYPES, Array, DType

TO_INTEGER: dict[str, Callable[[Array], Array]] = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}
MODES = tuple(TO_INTEGER)


@cache
def limits(dtype: DType) -> tuple[int, int, float]:
    """The bits after the point, the least normal exponent, and the largest finite value."""
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return int(info.nmant), int(info.minexp), float(info.max)


def round_to(x: Array, dtype: DType, mode: str = "rn") -> Array:
    """Floats, rounded once to `dtype`."""
    # ml_dtypes takes f64 to its types by way of f32, which rounds twice.
    if dtype == DTYPES["f64"] or (mode == "rn" and (x.itemsize <= 4 or dtype in (DTYPES["f16"], DTYPES["f32"]))):
        return x.astype(dtype)
    digits, least, largest = limits(dtype)
    x = x.astype(np.float64)
    ulp = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, least) - digits)
    rounded = TO_INTEGER[mode](x / ulp) * ulp
    low, high = -largest if mode in ("rz", "rp") else -np.inf, largest if mode in ("rz", "rm") else np.inf
    return np.where(np.isinf(x), x, np.clip(rounded, low, high)).astype(dtype)


def sticky_sum(a: Array, b: Array) -> Array:
    """The sum of f64s, good for one more rounding to f32 or less: it is on no tie or step that the true sum is off."""
    total: Array = a + b
    bits = total.view(np.int64)
    if np.count_nonzero(bits & 0xFFFFFFF) == bits.size:
        return total
    part = total - a
    error = (a - (total - part)) + (b - part)
    inexact = (error != 0) & np.isfinite(total) & (bits & 1 == 0)
    return np.where(inexact, np.nextafter(total, np.copysign(np.inf, error)), total)


def flush(x: Array) -> Array:
    """Subnormals become zeros of the same sign."""
    result: Array = x * (np.abs(x) >= x.dtype.type(2.0 ** limits(x.dtype)[1]))
    return result


def saturate(x: Array) -> Array:
    """Clamps to [0, 1], with NaN as 0."""
    zero, one = x.dtype.type(0), x.dtype.type(1)
    result: Array = np.where(x > zero, np.minimum(x, one), zero)
    return result


def relu(x: Array) -> Array:
    zero = x.dtype.type(0)
    return np.where(x <= zero, zero, x)
