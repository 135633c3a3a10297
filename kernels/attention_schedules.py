"""How attention runs on each architecture. docs/performance.md says where the numbers come from."""

from dataclasses import dataclass

import turnout as tn


@dataclass(frozen=True, kw_only=True)
class Plan(tn.Schedule):
    slack: float = 8.0
    """Powers of two by which the running maximum may lag. Most blocks then need no rescale."""


def schedule(arch: tn.Arch, head_dim: int, mask: str) -> Plan:
    causal = mask == "causal"
    return _hopper(head_dim, causal) if arch == tn.sm90 else _ampere(arch, head_dim)


def _hopper(head_dim: int, causal: bool) -> Plan:
    rows, keys = {64: (192, 128), 96: (128, 128), 128: (128, 128), 192: (128, 96), 256: (128, 64)}[head_dim]
    lagging = head_dim > 64
    late_rescale = head_dim == 256 and causal  # It then runs under the next block's scores.
    return Plan(
        tile=(rows, keys),
        warps=(rows // 16, 1),
        depth={"q": 1, ...: 2},
        order=("scores", tn.lag("rescale"), tn.lag("output"), "peak", "weights", "narrow")
        if late_rescale
        else ("scores", tn.lag("output"), "peak", "weights", "narrow", "rescale"),
        turns=("scores", "output"),
        slack=8.0 * lagging,
        skip_if_one=("rescale",) * lagging,
        persistent=True,
        balance=True,
        last_first=True,  # Under a causal mask, late query blocks see the most keys.
    )


def _ampere(arch: tn.Arch, head_dim: int) -> Plan:
    # Two blocks of 4 warps share an sm80 multiprocessor; from head size 96 on, only one block fits on sm86.
    if arch == tn.sm80:
        shapes = {64: (128, 128, 4), 96: (128, 64, 4), 128: (128, 64, 4), 192: (128, 64, 8), 256: (128, 64, 8)}
    else:
        shapes = {64: (128, 128, 4), 96: (128, 128, 8), 128: (128, 128, 8), 192: (128, 64, 8), 256: (128, 32, 8)}
    rows, keys, warps = shapes[head_dim]
    return Plan(
        tile=(rows, keys),
        warps=(warps, 1),
        in_registers=("q",) * (warps == 8 and head_dim <= 128),
        order=("scores", "peak", "rescale", "weights", "narrow", "output"),
        skip_if_one=("rescale",),
        last_first=True,
    )
