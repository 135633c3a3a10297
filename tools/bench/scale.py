"""How large the benchmark's problems are: for a card, or for a rehearsal of the same code on the simulator."""

import math
import mmap
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from turnout.tools.bench.timing import Method

Sizes = TypeVar("Sizes")

_MAP_NORESERVE = 0x4000  # Linux's. Python names it only from 3.13 on.
_PROJECTIONS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # n and k in Llama 3 8B


@dataclass(frozen=True)
class Scale:
    method: Method = field(default_factory=Method)
    ceiling: int = 8192  # the side of the product that shows the card's best rate
    copied_bytes: int = 1 << 30  # and the copy that does

    squares: tuple[int, ...] = (4096, 2048, 8192, 16384)
    projections: tuple[tuple[int, int], ...] = _PROJECTIONS
    projected_tokens: int = 8192

    tokens: int = 16384  # attention's batch * length
    channels: int = 2048  # its heads * head size
    lengths: tuple[int, int, int] = (1024, 4096, 16384)
    custom_lengths: tuple[int, ...] = (4096, 16384)
    feature_length: int = 8192

    batches: tuple[int, int, int] = (1, 8, 64)  # in decoding
    cache_lengths: tuple[int, int, int] = (4096, 32768, 131072)
    kv_heads: int = 8

    row_elements: tuple[int, int, int] = (1 << 28, 1 << 24, 1 << 20)
    scan: tuple[int, int, int] = (4, 8192, 64)  # batch, length and heads
    streamed_rows: int = 16384

    is_small: bool = False
    is_hollow: bool = False  # Tensors are zeros that take no memory, and nobody looks at the results.

    @property
    def device(self) -> str:
        return self.method.device

    def choose(self, real: Sizes, small: Sizes) -> Sizes:
        """For a problem that keeps its own sizes."""
        return small if self.is_small else real

    def randn(self, *shape: int) -> torch.Tensor:
        if self.is_hollow:
            return _untouched(shape)
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def ints(self, values: list[int] | torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(values).to(self.device, torch.int32)


def _untouched(shape: tuple[int, ...]) -> torch.Tensor:
    """The host gives a page of it only once that is written, so it may be larger than the host's memory."""
    pages = mmap.mmap(-1, 2 * math.prod(shape), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=torch.bfloat16).view(shape)


FULL = Scale()
HOLLOW = Scale(Method(device="cpu"), is_hollow=True)
"""A card's sizes with no card, to see which launches the calls make."""

# With its check, each contender is called four times. From the third on, a torch function is replayed, as on a card.
SMALL = Scale(
    method=Method(device="cpu", rounds=1, pause_s=0, probes=1, warm_ms=0, timed_ms=0, flush_bytes=64),
    ceiling=16,
    copied_bytes=64,
    squares=(64, 32, 128, 264),
    projections=((96, 64), (64, 128), (448, 64), (64, 2048)),
    projected_tokens=136,
    tokens=64,
    channels=256,
    lengths=(32, 64, 200),
    custom_lengths=(128, 576),
    feature_length=256,
    batches=(1, 2, 3),
    cache_lengths=(256, 512, 768),
    kv_heads=1,
    row_elements=(16384, 8192, 4096),
    scan=(1, 70, 2),
    streamed_rows=8,
    is_small=True,
)
