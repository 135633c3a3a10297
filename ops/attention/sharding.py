"""How DTensor may shard attention and its backward pass: by batch, or by heads. Importing this registers the rules."""

import math
from typing import Any

import torch
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor.experimental import register_sharding

# The dimension that holds the heads, in a dense batch. None is a table that has none, and scalars follow.
_FORWARD = (2, 1), (2, 2, 2, 1, 1, 1, None, None, None, None)
_BACKWARD = (2, 2, 2), (2, 2, 2, 2, 1, 2, 1, None, None, None, None)


def _rules(heads_at: tuple[tuple[int | None, ...], ...], arguments: tuple[Any, ...]) -> list[Any]:
    """Each is the placements of the results, then of the arguments. Packed sequences are only replicated."""
    (q, k, v), is_tensor = arguments[:3], [isinstance(each, DTensorSpec) for each in arguments]

    def rule(place: Any) -> tuple[list[Any], list[Any]]:
        taken = [place(heads_at[1][n]) if tensor else None for n, tensor in enumerate(is_tensor)]
        return [place(at) for at in heads_at[0]], taken

    rules = [rule(lambda at: Replicate())]
    if q.ndim == k.ndim == 4:
        rules.append(rule(lambda at: Shard(0)))
        asked = [n for n in range(q.mesh.ndim) if any(x.placements[n].is_shard(2) for x in (q, k, v))]
        if q.shape[2] == k.shape[2] or (asked and k.shape[2] % math.prod(map(q.mesh.size, asked)) == 0):
            rules.append(rule(lambda at: Replicate() if at is None else Shard(at)))  # Each rank has whole groups.
    return rules


register_sharding(torch.ops.turnout.flash_attn.default)(lambda *arguments: _rules(_FORWARD, arguments))
register_sharding(torch.ops.turnout.flash_attn_backward.default)(lambda *arguments: _rules(_BACKWARD, arguments))
