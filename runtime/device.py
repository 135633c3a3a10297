"""What the launcher needs from a device. A CUDA card and the simulator both provide it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

TENSOR_MAP_BYTES = 128
SWIZZLES = {0: "NONE", 32: "32B", 64: "64B", 128: "128B"}  # the end of each one's `CUtensorMapSwizzle`

# For Blackwell's erratum, which `cuda.Card.encoder_for` describes.
SMALL_TENSOR_BYTES = 128 * 1024
LARGE_TENSOR_BIT = 85  # of an encoded tensor map


class TensorMap(NamedTuple):
    """The arguments of `cuTensorMapEncodeTiled`, innermost dimension first. What lies outside loads as zero."""

    dtype: str  # the name of one of `turnout.dsl.dtypes.TENSOR_DTYPES`
    address: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, for every dimension but the innermost
    box: tuple[int, ...]
    swizzle: int  # the span in bytes: 0, 32, 64 or 128


Encoder = Callable[[TensorMap], bytes]
"""Gives the `TENSOR_MAP_BYTES` opaque bytes that a kernel takes as a parameter."""


class Span(NamedTuple):
    """Memory that a launch may touch. A card ignores it; the simulator reports any access outside."""

    name: str
    address: int
    size: int  # in bytes
    writable: bool
    unordered: bool = False  # Writes to it may race.


@dataclass(frozen=True)
class Code:
    """One compiled entry point and the fixed half of its launch."""

    symbol: str
    ptx: str
    cubin: bytes | None  # None when the cubin does not fit the card, which then compiles the PTX
    threads: int
    shared_bytes: int  # dynamic shared memory
    cluster: int  # blocks along x
    offsets: tuple[int, ...]  # where each parameter starts in the packed bytes
    parameter_bytes: int
    dependent: bool = False  # It may start before the launch ahead of it has ended, since it waits for that itself.


class Function(Protocol):
    """A loaded entry point."""

    def launch(self, grid: tuple[int, int, int], parameters: bytes, stream: int, memory: Sequence[Span]) -> None: ...


class Device(Protocol):
    """What runs compiled code."""

    @property
    def capability(self) -> int:
        """The compute capability, as 10 * major + minor."""

    @property
    def multiprocessors(self) -> int: ...

    def load(self, code: Code) -> Function: ...

    def encode(self, tensor_map: TensorMap) -> bytes:
        """The `TENSOR_MAP_BYTES` opaque bytes that a kernel takes as a parameter."""
