"""The state spaces. Every access is checked here, as an array of 64-bit addresses and one size.

A shared address is `rank << 24 | offset`, as on a card, so a block's own addresses are valid across its cluster.
A generic address carries its space in the top byte, and is a host address if that is zero.
"""

import bisect
import ctypes
from collections.abc import Iterable, Sequence

import numpy as np

from turnout.runtime.device import Span
from turnout.sim.faults import Fault
from turnout.sim.numerics.dtypes import Array, poison

SHARED_START = 1024  # the system keeps the first kilobyte
RANK_SHIFT = 24
LANE_SHIFT = 32
WINDOW_SHIFT = 56
WINDOWS = {"global": 0, "const": 0, "shared": 1, "shared::cluster": 1, "local": 2, "param": 3}
UNITS = {size: np.dtype(f"V{size}") for size in (1, 2, 4, 8, 16)}
_POISON = {size: poison(size).view(unit) for size, unit in UNITS.items()}


class Memory:
    """A run of bytes that starts at the address `origin`."""

    def __init__(self, name: str, data: Array, origin: int = 0, writable: bool = True) -> None:
        self.name, self.data, self.origin, self.writable = name, data, origin, writable
        self.units = {size: data[: len(data) // size * size].view(unit) for size, unit in UNITS.items()}

    def check(self, address: Array, size: int, write: bool) -> Array:
        """The offsets into `data` of accesses of `size` bytes, all of which are allowed."""
        offset = address - self.origin
        if write and not self.writable:
            raise Fault(f"{self.name} memory is read-only")
        if int(np.maximum.reduce(offset.view(np.uint64), None)) + size > len(self.data):
            stray = offset[(offset < 0) | (offset > len(self.data) - size)][0]
            raise Fault(
                f"{_access(size, write)} at byte {stray} of {self.name} memory is out of bounds: "
                f"there are {len(self.data)} bytes"
            )
        return offset

    def locate(self, address: Array, size: int, write: bool) -> Array:
        """Where aligned accesses fall in `units[size]`."""
        require_aligned(address, size, self.name)
        return self.check(address, size, write) >> (size.bit_length() - 1)

    def load(self, address: Array, size: int) -> Array:
        return self.units[size].take(self.locate(address, size, False))

    def store(self, address: Array, values: Array) -> None:
        """Of two stores to one address, the later wins."""
        # Not `put`, which copies the whole array if its arguments lie between the array's first and last bytes.
        self.units[values.itemsize][self.locate(address, values.itemsize, True).ravel()] = values.ravel()

    def spoil(self, index: Array | slice, size: int) -> None:
        """Poisons what an asynchronous copy is about to write, since it may land at any moment."""
        self.units[size][index] = _POISON[size]


class LocalMemory(Memory):
    """The stacks of one warp. An address has its lane above bit `LANE_SHIFT`."""

    def __init__(self, size: int, lanes: int) -> None:
        self._pitch = -(-size // 16) * 16
        self._frame = Memory("local", poison(size))
        super().__init__("local", poison(self._pitch * lanes))

    def check(self, address: Array, size: int, write: bool) -> Array:
        offset = self._frame.check(address & (1 << LANE_SHIFT) - 1, size, write)
        result: Array = offset + (address >> LANE_SHIFT) * self._pitch
        return result


class GlobalMemory(Memory):
    """The caller's buffers, in place. `data` reaches across the gaps between them, which `check` keeps out of."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = [span for span in spans if span.size > 0]
        self._allowed = [_union(span for span in self._spans if span.writable or not write) for write in (False, True)]
        origin = min((span.address for span in self._spans), default=0) // 16 * 16
        size = -(-max((span.address + span.size - origin for span in self._spans), default=0) // 16) * 16
        view = ctypes.pythonapi["PyMemoryView_FromMemory"]
        view.restype, view.argtypes = ctypes.py_object, (ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)
        data = np.frombuffer(view(origin, size, _PYBUF_WRITE), np.uint8) if size else poison(0)
        super().__init__("global", data, origin)

    def check(self, address: Array, size: int, write: bool) -> Array:
        starts, ends = self._allowed[write]
        low, high = int(np.minimum.reduce(address, None)), int(np.maximum.reduce(address, None))
        if high + size > ends[bisect.bisect_right(starts, low)]:
            stray = address[address > np.array(ends)[np.searchsorted(starts, address, "right")] - size]
            if stray.size:
                raise Fault(self._explain(int(stray[0]), size, write))
        return address - self.origin

    def place(self, address: int) -> str:
        """Names an address that is in bounds."""
        span = next(span for span in self._spans if 0 <= address - span.address < span.size)
        return f"byte {address - span.address} of `{span.name}`"

    def _explain(self, address: int, size: int, write: bool) -> str:
        what = f"{_access(size, write)} at global address {address % 2**64:#x}"
        if not self._spans:
            return f"{what} is out of bounds: the launch has no buffers"
        span = min(self._spans, key=lambda s: max(s.address - address, address + size - s.address - s.size))
        offset = address - span.address
        if 0 <= offset <= span.size - size:
            return f"{what} is to byte {offset} of `{span.name}`, which is read-only"
        return f"{what} is out of bounds: it is at byte {offset} of `{span.name}`, which has {span.size} bytes"


_PYBUF_WRITE = 0x200


def _union(spans: Iterable[Span]) -> tuple[list[int], list[int]]:
    """Disjoint intervals in order. `ends` has one more item, in front, which no address is below."""
    starts: list[int] = []
    ends = [-(2**62)]
    for start, end in sorted((span.address, span.address + span.size) for span in spans):
        if start <= ends[-1]:
            ends[-1] = max(ends[-1], end)
        else:
            starts.append(start)
            ends.append(end)
    return starts, ends


def _access(size: int, write: bool) -> str:
    return f"a {'write' if write else 'read'} of {size} bytes"


def require_aligned(address: Array, alignment: int, space: str) -> None:
    if int(np.bitwise_or.reduce(address, None)) % alignment:
        stray = int(address[address % alignment != 0][0])
        raise Fault(f"the {space} address {stray:#x} is misaligned: it must be a multiple of {alignment}")


def swizzled(offset: Array, span: int) -> Array:
    """Byte offsets under the swizzle of TMA and wgmma: 128-byte rows permute their 16-byte chunks within `span`."""
    return offset ^ (offset >> 3 & span - 16) if span else offset
