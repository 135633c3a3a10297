"""How attention runs on each architecture. docs/performance.md says where the numbers come from."""

from dataclasses import dataclass
from typing import Any

import turnout as tn


@dataclass(frozen=True, kw_only=True)
class Plan(tn.Schedule):
    slack: float = 8.0
    """Powers of two by which the running maximum may lag. Most blocks then need no rescale."""
    l2_share: int = 0
    """Bytes of keys and values that may stay in L2. That many heads' query blocks are taken together, longest first."""


def schedule(arch: tn.Arch, head_dim: int, mask: str) -> Plan:
    return _hopper(head_dim, mask == "causal") if arch == tn.sm90 else _ampere(arch, head_dim)


def _hopper(head_dim: int, causal: bool) -> Plan:
    rows, keys = {64: (192, 128), 96: (128, 128), 128: (128, 128), 192: (128, 96), 256: (128, 64)}[head_dim]
    order: tuple[Any, ...]
    if head_dim == 256 and causal:  # The rescale runs under the next block's scores.
        order = ("scores", tn.lag("rescale"), tn.lag("output"), "peak", "weights", "narrow")
    else:
        order = ("scores", tn.lag("output"), "peak", "weights", "narrow", "rescale")
    return Plan(
        tile=(rows, keys),
        warps=(rows // 16, 1),
        depth={"q": 1, ...: 2},
        order=order,
        turns=("scores", "output"),
        slack=8.0 if head_dim > 64 else 0.0,
        skip_if_one=("rescale",) if head_dim > 64 else (),
        persistent=True,
        balance=True,
        last_first=True,  # Under a causal mask, late query blocks see the most keys.
        l2_share=32 << 20 if causal else 0,
    )


def _ampere(arch: tn.Arch, head_dim: int) -> Plan:
    # Two blocks of 4 warps share an sm80 multiprocessor. From head size 96 on, only one block fits on sm86.
    if arch == tn.sm80:
        shapes = {64: (128, 128, 4), 96: (128, 64, 4), 128: (128, 64, 4), 192: (128, 64, 8), 256: (128, 64, 8)}
    else:
        shapes = {64: (128, 128, 4), 96: (128, 128, 8), 128: (128, 128, 8), 192: (128, 64, 8), 256: (128, 32, 8)}
    rows, keys, warps = shapes[head_dim]
    # After the rescale's branch the exponentials interleave with the output's matmul, unless that would spill.
    crowded = (head_dim, warps) == (128, 4)
    middle = ("weights", "narrow", "rescale") if crowded else ("rescale", "weights", "narrow")
    return Plan(
        tile=(rows, keys),
        warps=(warps, 1),
        in_registers=("q",) if warps == 8 and head_dim <= 128 else (),
        order=("scores", "peak", *middle, "output"),
        skip_if_one=("rescale",),
        last_first=True,
    )
