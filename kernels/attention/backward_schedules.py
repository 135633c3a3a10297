"""How attention's backward pass runs on each architecture."""

from dataclasses import dataclass
from typing import Any

import turnout as tn


@dataclass(frozen=True, kw_only=True)
class Plan(tn.Schedule):
    """Its own fields are for the walk over queries. Each tile is (held tokens, walked tokens)."""

    for_dq: tn.Schedule  # the walk over keys, which only a deterministic pass takes


def schedule(arch: tn.Arch, head_dim: int, mask: str, softcap: bool, deterministic: bool) -> Plan:
    wide, hopper = head_dim > 128, arch == tn.sm90
    queries = 128 if hopper else 64
    for_dq = tn.Schedule(
        tile=(queries, 32 if wide else 64),
        warps=(queries // 16, 1),
        depth={"q": 1, "dout": 1, ...: 1 if wide and not hopper else 2},
        last_first=True,
    )
    # Past 128 channels, dk and dv fit in registers only if warps share their columns.
    if wide:
        tile, warps = ((32, 32), (2, 2)) if arch == tn.sm86 else ((64, 64), (4, 2))
    elif arch == tn.sm86:
        tile, warps = (64, 64), (4, 1)
    else:
        has_room = hopper and head_dim == 64 and mask != "local" and not softcap
        tile, warps = (128, 128 if has_room else 64), (8, 1)
    deep = 1 if wide or (arch == tn.sm86 and head_dim > 96) else 2
    depth: Any = dict.fromkeys(("q", "dout", "sums"), deep) | ({"ds": deep} if hopper and not deterministic else {})
    return Plan(tile=tile, warps=warps, depth=depth, for_dq=for_dq)
