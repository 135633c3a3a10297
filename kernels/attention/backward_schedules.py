"""How attention's backward pass runs on each card."""

from dataclasses import dataclass, replace
from functools import partial
from types import EllipsisType

import turnout as tn
from turnout.kernels.attention.arguments import check_pair_of_sizes
from turnout.kernels.attention.backward_arguments import WIDEST_IN_ONE_WALK

Depths = dict[str | EllipsisType, int]


@dataclass(frozen=True, kw_only=True)
class Plan(tn.Schedule):
    """For the launch that holds a tile of keys and walks over the queries. Its tile is (keys, queries)."""

    for_dq: tn.Schedule
    """For the launch that holds queries and walks over the keys, which only `deterministic=True` has."""

    evens_first: bool
    """Whether `dq_sum` holds its channels in the order that suits TMA's additions. See `QuerySum`."""

    frugal: bool
    """Whether each product comes as soon as it frees registers. Otherwise it comes where it overlaps other work."""

    lean: bool = False
    """Whether the scores' gradient is made from the weights as they were rounded for dv, which frees 16 registers."""

    for_dv: "Plan | None" = None
    """For a launch that gives dv alone, where that does not fit the registers beside dk."""

    for_hooks: "Plan | None" = None
    """It takes this one's place where the user's functions need registers too."""

    for_learning: "Plan | None" = None
    """And this one does where a tensor that they read gets a gradient."""

    def suited(self, has_hooks: bool, learns: bool) -> "Plan":
        if learns and self.for_learning:
            return self.for_learning
        return self.for_hooks if has_hooks and self.for_hooks else self


def schedule(
    arch: tn.Arch,
    head_dim: int,
    v_head_dim: int,
    mask: str,
    softcap: bool,
    varlen: bool,
    sparse: bool,
    deterministic: bool | str,
    dropout: bool | int,
) -> Plan:
    check_pair_of_sizes(head_dim, v_head_dim)
    if sparse:
        tn.require(not varlen, "sparse needs a plain batch, with no varlen")
        tn.require(deterministic != "turns", "a block mask cannot take turns: leave dq_sum and turns out")
    widest = max(head_dim, v_head_dim)
    if widest > WIDEST_IN_ONE_WALK:
        tn.require(deterministic is True, f"a head size above {WIDEST_IN_ONE_WALK} needs deterministic=True")
        return _one_gradient_at_a_time(arch)

    plan_for = partial(_in_one_walk, arch, head_dim, v_head_dim, adds_to_dq=deterministic is not True)
    plan = plan_for(is_local=mask == "local", is_crowded=softcap or sparse or bool(dropout))
    for_hooks = plan_for(is_crowded=True)
    return replace(
        plan, for_hooks=None if for_hooks == plan else for_hooks, for_learning=plan_for(is_crowded=True, learns=True)
    )


def _in_one_walk(
    arch: tn.Arch,
    head_dim: int,
    v_head_dim: int,
    *,
    adds_to_dq: bool,
    is_crowded: bool,
    is_local: bool = False,
    learns: bool = False,
) -> Plan:
    """`is_crowded` says that each score needs more registers than a plain one does."""
    is_wide, has_wgmma = max(head_dim, v_head_dim) > 128, arch.has("wgmma")
    is_short_of_memory = arch == tn.sm86

    queries = 128 if has_wgmma else 64
    for_dq = tn.Schedule(
        tile=(queries, 32 if is_wide else 64),
        warps=(queries // 16, 1),
        depth={"q": 1, "dout": 1, ...: 1 if is_wide and not has_wgmma else 2},
        last_first=True,
    )

    # With 320 channels between them, dk and dv take 160 of a thread's 240 registers, and the rest just suffice. Tiles
    # of 64 keys would move 1.6 times the bytes through shared memory, and add twice as much to dq.
    if has_wgmma and v_head_dim and not is_crowded:
        depths: Depths = {"q": 2, "dout": 2, "sums": 2}
        return Plan(tile=(128, 64), warps=(8, 1), depth=depths, for_dq=for_dq, evens_first=True, frugal=True, lean=True)

    # These are FlashAttention-3's tiles where they fit. sm120 leaves room for a producer, and for TMA's additions.
    has_room = not is_short_of_memory or (head_dim in (64, 96, 192) and not arch.has("tma"))
    # Past 128 channels, dk and dv fit in registers only if warps share their columns. So it is beside the addresses of
    # a learned tensor, which last from its load to the addition into its gradient.
    if learns and is_short_of_memory and head_dim == 96:  # Eight warps could not share the columns of dq.
        tile, warps = (32, 32), (2, 2)
    elif is_wide or learns:
        tile, warps = ((64, 32 if is_short_of_memory else 64), (4, 2)) if has_room else ((32, 32), (2, 2))
    elif has_room:
        has_spare_registers = not (is_short_of_memory or is_local or is_crowded) and head_dim == 64
        tile, warps = (128, 128 if has_spare_registers else 64), (8, 1)
    else:
        tile, warps = (64, 64), (4, 1)
    slots = 1 if is_wide or (is_short_of_memory and head_dim > (64 if has_room else 96)) else 2
    depth: Depths = {"q": slots, "dout": slots, "sums": slots}
    if has_wgmma and adds_to_dq:
        depth["ds"] = slots
    return Plan(tile=tile, warps=warps, depth=depth, for_dq=for_dq, evens_first=has_wgmma, frugal=not has_wgmma)


def _one_gradient_at_a_time(arch: tn.Arch) -> Plan:
    """For heads of 512. A tile each of q, k, v and dout fills shared memory, so nothing is loaded ahead."""
    rows = {tn.sm90: 64, tn.sm80: 32, tn.sm86: 16}[arch]
    warps = (rows // 16, 2)  # Each thread then sums 128 values.
    for_dq = tn.Schedule(tile=(rows, 32), warps=warps, last_first=True)
    for_dk = Plan(tile=(rows, 32), warps=warps, for_dq=for_dq, evens_first=False, frugal=False)
    return replace(for_dk, for_dv=replace(for_dk, tile=(rows, max(rows, 32))))  # It has v's memory to spare.
