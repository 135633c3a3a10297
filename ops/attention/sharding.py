"""How DTensor may shard attention and its backward pass: by batch, or by heads. Importing this registers the rules."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor.experimental import register_sharding

# The dimension that holds the heads, in a batch that is not packed. The tables of lengths have none.
HEADS_AT = {
    **dict.fromkeys(("q", "k", "v", "qv", "out", "dout", "dq", "dk", "dv"), 2),
    **dict.fromkeys(("lse", "dlse", "slopes", "q_descale", "k_descale", "v_descale"), 1),
}


class Rule(NamedTuple):
    """One way to shard a call along one dimension of the mesh."""

    results: list[Placement]
    arguments: list[Placement | None]  # None for one that is no tensor


def _register(operator: Any, results: Sequence[str]) -> None:
    names = [argument.name for argument in operator._schema.arguments]
    register_sharding(operator)(lambda *arguments: _rules(dict(zip(names, arguments)), results))


def _rules(arguments: dict[str, Any], results: Sequence[str]) -> list[Rule]:
    """Every way that gives the right results. Packed sequences can only be replicated."""

    def rule(place: Callable[[str], Placement]) -> Rule:
        taken = [place(name) if isinstance(given, DTensorSpec) else None for name, given in arguments.items()]
        return Rule(results=[Replicate() if name == "dbias" else place(name) for name in results], arguments=taken)

    q, k, v = arguments["q"], arguments["k"], arguments["v"]
    rules = [rule(lambda name: Replicate())]
    if q.ndim == k.ndim == 4:
        rules.append(rule(lambda name: Shard(0)))
        if _ranks_get_whole_groups(q, k, v):
            rules.append(rule(lambda name: Shard(HEADS_AT[name]) if name in HEADS_AT else Replicate()))
    return rules


def _ranks_get_whole_groups(q: DTensorSpec, k: DTensorSpec, v: DTensorSpec) -> bool:
    """Whether sharding by heads leaves each head of keys with all the query heads that share it."""
    heads, kv_heads = q.shape[2], k.shape[2]
    if heads == kv_heads:
        return True
    by_heads = [n for n in range(q.mesh.ndim) if any(x.placements[n].is_shard(2) for x in (q, k, v))]
    return bool(by_heads) and kv_heads % math.prod(map(q.mesh.size, by_heads)) == 0


_register(torch.ops.turnout.flash_attn.default, results=("out", "lse"))
_register(torch.ops.turnout.flash_attn_backward.default, results=("dq", "dk", "dv", "dbias"))  # DTensors have no bias.
