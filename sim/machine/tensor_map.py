"""Tensor maps: the driver's checks, the simulator's own 128-byte format, and the part of a tensor under a box."""

import math
import struct
from functools import lru_cache

import numpy as np

from turnout.dsl.dtypes import TENSOR_DTYPES
from turnout.dsl.errors import DeviceError
from turnout.runtime.device import TENSOR_MAP_BYTES, TensorMap
from turnout.sim.faults import Fault
from turnout.sim.machine.memory import Memory, swizzled
from turnout.sim.numerics.dtypes import DTYPES, Array

# A tensor's dtype -> PTX's name for what TMA sees, which for a narrow type with no name there is an unsigned integer.
ELEMENTS = {dtype.name: f"u{dtype.bits}" if dtype.tma.startswith("UINT") else dtype.ptx for dtype in TENSOR_DTYPES}
MAX_RANK = 5
_MAGIC = b"simulTMA"
_FORMAT = struct.Struct(f"<8s8sBBQ{MAX_RANK}Q{MAX_RANK}Q{MAX_RANK}H")


def itemsize(tensor_map: TensorMap) -> int:
    return DTYPES[ELEMENTS[tensor_map.dtype]].itemsize


def encode(tensor_map: TensorMap) -> bytes:
    if problem := _problem(tensor_map):
        raise DeviceError(f"The driver would refuse {tensor_map}: {problem}.")
    dtype, address, extents, strides, box, swizzle = tensor_map
    padded = [*_padded(extents), *_padded(strides), *_padded(box)]
    return _FORMAT.pack(_MAGIC, dtype.encode(), len(extents), swizzle, address, *padded).ljust(TENSOR_MAP_BYTES, b"\0")


def _padded(values: tuple[int, ...]) -> tuple[int, ...]:
    return values + (0,) * (MAX_RANK - len(values))


def _problem(tensor_map: TensorMap) -> str | None:
    dtype, address, extents, strides, box, swizzle = tensor_map
    if dtype not in ELEMENTS:
        return f"the dtype must be one of {', '.join(ELEMENTS)}"
    if not 1 <= len(extents) <= MAX_RANK:
        return f"the rank must be 1 to {MAX_RANK}"
    if len(box) != len(extents) or len(strides) != len(extents) - 1:
        return "each dimension needs a box extent, and each but the innermost a stride"
    row = box[0] * itemsize(tensor_map)
    rules = {
        "the address must be a multiple of 16": address % 16 == 0 and 0 <= address < 2**64,
        "extents must be 1 to 2^32": all(1 <= n <= 2**32 for n in extents),
        "strides must be multiples of 16 bytes, under 2^40": all(n % 16 == 0 and 0 <= n < 2**40 for n in strides),
        "box extents must be 1 to 256": all(1 <= n <= 256 for n in box),
        "the swizzle must be 0, 32, 64 or 128 bytes": swizzle in (0, 32, 64, 128),
        "the box's innermost extent must be a multiple of 16 bytes": row % 16 == 0,
        "the box's innermost extent must be at most the swizzle span": not swizzle or row <= swizzle,
    }
    return next((rule for rule, holds in rules.items() if not holds), None)


@lru_cache(256)
def decode(packed: bytes) -> TensorMap:
    magic, dtype, rank, swizzle, address, *numbers = _FORMAT.unpack_from(packed)
    if magic != _MAGIC:
        raise Fault("the tensor map's bytes did not come from `Simulator.encode`")
    extents, strides, box = (tuple(numbers[i : i + rank]) for i in range(0, len(numbers), MAX_RANK))
    return TensorMap(dtype.rstrip(b"\0").decode(), address, extents, strides[:-1], box, swizzle)


class Box:
    """One box of a tensor, as bytes, outermost dimension first. `inside` picks the part that `tensor` holds."""

    def __init__(self, tensor_map: TensorMap, corner: list[int], memory: Memory, write: bool) -> None:
        size = itemsize(tensor_map)
        if len(corner) != len(tensor_map.box):
            raise Fault(f"the tensor map has rank {len(tensor_map.box)}, and the copy has {len(corner)} coordinates")
        if corner[0] * size % 16:
            raise Fault(f"the box at {tuple(corner)} is misaligned: its first element must lie on 16 bytes")
        if write and min(corner) < 0:
            raise Fault(f"the box at {tuple(corner)} has a negative coordinate, which only a load may have")
        if tensor_map.box[0] * size < tensor_map.swizzle:
            raise Fault("the simulator does not model a box that is narrower than its swizzle span")
        if not write:  # A load is reported to fault if the base is not mapped, even where the box is.
            memory.check(np.array([tensor_map.address]), 1, False)
        row = tensor_map.extents[0] * size
        if write:
            row = -(-row // 16) * 16  # a load clips at the element, but a store writes whole 16 bytes
        first, extents = (*corner[:0:-1], corner[0] * size), (*tensor_map.extents[:0:-1], row)
        strides = (*tensor_map.strides[::-1], 1)
        self.shape = (*tensor_map.box[:0:-1], tensor_map.box[0] * size)
        self.size = math.prod(self.shape)
        starts = [max(at, 0) for at in first]
        counts = [max(min(at + n, extent) - max(at, 0), 0) for at, n, extent in zip(first, self.shape, extents)]
        self.inside = tuple(slice(start - at, start - at + n) for start, at, n in zip(starts, first, counts))
        self.tensor: Array = np.empty(counts, np.uint8)
        self.rows: tuple[Array, int] = np.empty(0, np.int64), 0
        if all(counts):
            address = (tensor_map.address + sum(start * stride for start, stride in zip(starts, strides))) % 2**64
            rows = np.array([address], np.uint64).view(np.int64)
            for count, stride in zip(counts[:-1], strides):
                if count > 1:
                    rows = np.add.outer(rows, np.arange(count) * stride)
            memory.check(rows, counts[-1], write)
            self.rows = rows, counts[-1]
            self.tensor = np.ndarray(counts, np.uint8, memory.data, address - memory.origin, strides)

    def read(self) -> Array:
        values = np.zeros(self.shape, np.uint8)
        values[self.inside] = self.tensor
        return values.reshape(-1)


@lru_cache(256)
def chunk_order(size: int, swizzle: int) -> Array:
    """Where each 16 bytes of a box lie in shared memory, counted in 16 bytes from an aligned start."""
    return swizzled(np.arange(0, size, 16), swizzle) >> 4
