"""Arrays for a check, and how two of them differ. Each lies in a larger one, so that a stray write shows."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

from turnout.dsl.declarations import Choice, TensorType, chosen
from turnout.dsl.dtypes import DType, u32
from turnout.runtime.tensors import Geometry

Array = np.ndarray[Any, Any]
Comparison = Literal["in place", "sorted", "not at all"]
UNWRITTEN = 0x7F  # in every byte: a NaN in 8-bit floats, and in wider types a number that no test reaches
NAN = 0xFF
ULPS, LEAST_TOLERANCE = 8, 2e-4


def geometry_for(tensor: TensorType, choice: Choice, shape: Sequence[int], padded: bool) -> Geometry:
    """With gaps between rows, if `padded`, and between elements too where the signature allows that."""
    dtype = chosen(tensor.dtype, choice)
    contiguous, alignment = tensor.geometry(choice)
    aligned_elements = alignment // dtype.bytes

    # Dimensions in order of stride. If none must be contiguous, a padded array is also transposed.
    is_scattered = padded and contiguous is None
    order = sorted(range(len(shape)), key=lambda n: (n != contiguous, n if is_scattered else -n))

    strides = [0] * len(shape)
    step = 2 if is_scattered else 1
    for n in order:
        strides[n] = step
        step *= max(shape[n], 1)
        step += -step % aligned_elements
        if padded and n == order[0]:
            step += aligned_elements
    return Geometry(tuple(shape), tuple(strides), dtype.name, "cpu", 0, tensor.role != "In")


class Placed:
    """An array in memory of its own. `raw` has the array's bytes and its gaps. An input's gaps hold NaN."""

    def __init__(self, geometry: Geometry, values: Array | None) -> None:
        memory = np.full(geometry.span + 32, UNWRITTEN if geometry.writable else NAN, np.uint8)
        self.raw = memory[-memory.ctypes.data % 16 :][: geometry.span]
        strides = [int(stride) * geometry.dtype.bytes for stride in geometry.strides]
        self.array: Array = np.ndarray(geometry.shape, geometry.dtype.numpy, self.raw, 0, strides)
        if values is not None:
            self.array[...] = values


def random_values(random: np.random.Generator, dtype: DType, shape: Sequence[int]) -> Array:
    """Floats are eighths, so that sums of products are exact. Indices differ, so that they can be scattered to."""
    if dtype.kind == "bool":
        return random.random(tuple(shape)) < 0.5
    if dtype.kind == "int" and (dtype.bits == 8 or dtype is u32):  # These hold data more often than indices.
        limits = np.iinfo(dtype.numpy)
        return random.integers(limits.min, limits.max, shape, endpoint=True)
    if dtype.kind == "int":
        return random.permutation(math.prod(shape)).reshape(shape)
    return np.round(random.standard_normal(shape, np.float32) * 6) / 8


def tolerance(dtypes: set[DType]) -> float:
    """By what share of its own size, plus of its tensor's, an element may differ if a program rounds to these types."""
    steps = [float(ml_dtypes.finfo(dtype.numpy).eps) for dtype in dtypes if dtype.kind == "float"]  # type: ignore[no-untyped-call]
    return min(max([LEAST_TOLERANCE, *(ULPS * step / 2 for step in steps)]), 0.25)


class Leeway(NamedTuple):
    """How a tensor may differ from the reference's."""

    share: float  # for floats, as `tolerance` gives it
    units: int = 0  # for integers
    compared: Comparison = "in place"  # as far as the order of atomics allows


def difference(name: str, got: Placed, want: Placed, before: Placed, leeway: Leeway) -> str | None:
    """Describes the first element, or the first byte of a gap, in which `got` differs from `want` by too much."""
    if fault := _different_element(name, got, want, before, leeway):
        return fault
    got.array[...] = want.array  # Only the gaps can differ now.
    stray = np.flatnonzero(got.raw != want.raw)
    if stray.size:
        return f"the compiled code writes byte {stray[0]} from the start of {name}, which lies between its elements"
    return None


def _different_element(name: str, got: Placed, want: Placed, before: Placed, leeway: Leeway) -> str | None:
    if leeway.compared == "not at all":
        return None
    we_left, they_left = (_bits(each.array) == _bits(before.array) for each in (got, want))
    ours, theirs = _numbers(got.array), _numbers(want.array)
    if leeway.compared == "sorted":
        order = np.argsort(theirs, None)
        wrong = _apart(np.sort(ours, None), theirs.take(order), ~they_left.take(order), leeway)
        return f"{name} holds other values than the reference's, in whatever order" if wrong.any() else None
    wrong = _apart(ours, theirs, ~they_left, leeway)
    if wrong.any():
        at = tuple(map(int, np.argwhere(wrong)[0]))
        element, count = f"{name}[{', '.join(map(str, at))}]", f"({wrong.sum():,} of {wrong.size:,} elements differ)"
        our, their = (format(each[at], "g" if each.dtype.kind == "f" else "d") for each in (ours, theirs))
        if we_left[at]:
            return f"the compiled code never writes {element}, which the reference sets to {their} {count}"
        if they_left[at]:
            return f"the compiled code writes {our} to {element}, which the reference leaves alone {count}"
        return f"{element} is {our}, and the reference has {their} {count}"
    return None


def _numbers(array: Array) -> Array:
    """Integers stay exact, and a boolean is the byte that holds it."""
    if array.dtype.kind == "b":
        array = _bits(array)
    return array.astype(np.int64 if array.dtype.kind in "iu" else np.float64)


def _apart(ours: Array, theirs: Array, written: Array, leeway: Leeway) -> Array:
    if theirs.dtype.kind == "i":
        distance = (np.maximum(ours, theirs) - np.minimum(ours, theirs)).view(np.uint64)
        return np.asarray(distance > leeway.units)
    finite = np.isfinite(theirs) & written
    scale = np.sqrt(np.mean(np.square(theirs[finite]))) if finite.any() else 0.0
    return np.asarray(~np.isclose(ours, theirs, leeway.share, leeway.share * scale, equal_nan=True))


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")
