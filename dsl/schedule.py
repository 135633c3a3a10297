"""A schedule is data: how a kernel runs on one architecture. It may change speed and rounding, never meaning."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import EllipsisType
from typing import Any

from turnout.dsl.core import Layout, SwizzledLayout
from turnout.dsl.errors import KernelError

MAX_WARPS = 32
MAX_CLUSTER = 8
MAX_BLOCKS = 16
MAX_RESIDENT = 16
MAX_DEPTH = 16
FP8_STEP = 32  # the products that one FP8 instruction adds up
MAX_TUNED_PERIOD = 512  # FP8 products. A sum of that many positive ones is 0.6% short, and of twice as many 1.5%.
NAME_FIELDS = ("turns", "skip_if_one", "in_registers")  # Each holds the names of stages or loads.


@dataclass(frozen=True)
class Lag:
    stage: str


def lag(stage: str) -> Lag:
    """In `Schedule.order`: run this stage one trip late, so that it overlaps the next trip's other stages."""
    return Lag(stage)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Tiles, warps and pipelining. Subclass it, as a frozen dataclass, to add a kernel's own tunables."""

    tile: tuple[int, ...] = ()
    """Tile sizes, for the kernel to read."""
    warps: tuple[int, int] = (4, 1)
    """How many warps share a tile's rows, and how many its columns."""
    blocks: int = 1
    """Blocks of one cluster that share each work item's tiles, as its warps do."""
    resident: int = 1
    """Blocks that must fit on a multiprocessor at once. It caps their registers and shared memory."""
    depth: int | Mapping[str | EllipsisType, int] = 1
    """Shared-memory slots for each load in a loop, or by the load's name, with `...` for the rest."""
    layouts: Mapping[str, Layout | SwizzledLayout] = field(default_factory=dict)
    """The layouts of shared tiles, by name."""
    register_layouts: Mapping[str, Layout] = field(default_factory=dict)
    """Who holds a register tile, by its variable's or its load's name: (thread, value) -> column-major index."""
    in_registers: tuple[str, ...] = ()
    """Matmul operands that are read from shared memory once and then stay in registers."""
    order: tuple[str | Lag, ...] = ()
    """The order in which a loop's stages run."""
    turns: tuple[str, ...] = ()
    """Stages whose matmuls the warpgroups start in turn, so that one's other work hides under another's."""
    skip_if_one: tuple[str, ...] = ()
    """Stages in which a warp skips `x *= factor` when all its factors are 1."""
    persistent: bool = False
    """Only as many blocks as are resident, each taking several work items."""
    balance: bool = False
    """Persistent blocks draw their next item from a counter, for items of unequal cost."""
    last_first: bool = False
    """The first work coordinate runs downward."""
    group: int = 0
    """Work is walked in bands of this many values of its first coordinate, so that operands stay in L2."""
    cluster: tuple[int, int] = (1, 1)
    """Blocks in a cluster along the first two work coordinates. They multicast the loads that they share."""
    promote_every: int = field(default=256, repr=False)  # A fingerprint has it only if FP8 is multiplied.
    """The most FP8 products that tensor cores add up in their 13 bits before the sum is added into f32. 0 is never."""

    def __post_init__(self) -> None:
        for name in ("tile", "warps", "cluster", "in_registers", "order", "turns", "skip_if_one"):
            value = getattr(self, name)
            _check(isinstance(value, tuple | list), name, value, "a tuple")
            object.__setattr__(self, name, tuple(value))
        _check(_counts(self.tile), "tile", self.tile, "positive integers")
        for name, limit in (("warps", MAX_WARPS), ("cluster", MAX_CLUSTER)):
            pair = getattr(self, name)
            fits = len(pair) == 2 and _counts(pair) and pair[0] * pair[1] <= limit
            _check(fits, name, pair, f"two positive integers whose product is at most {limit}")
        depths = tuple(self.depth.values()) if isinstance(self.depth, Mapping) else (self.depth,)
        fits = _counts(depths) and max(depths, default=1) <= MAX_DEPTH
        _check(fits, "depth", self.depth, f"an integer from 1 to {MAX_DEPTH}, or a dict of them")
        stated = isinstance(self.layouts, Mapping) and all(
            isinstance(layout, Layout | SwizzledLayout) for layout in self.layouts.values()
        )
        _check(stated, "layouts", self.layouts, "a dict of layouts")
        held = self.register_layouts
        stated = isinstance(held, Mapping) and all(isinstance(layout, Layout) for layout in held.values())
        _check(stated, "register_layouts", held, "a dict of layouts with no swizzle")
        for name, limit in (("blocks", MAX_BLOCKS), ("resident", MAX_RESIDENT)):
            count = getattr(self, name)
            _check(_counts((count,)) and count <= limit, name, count, f"an integer from 1 to {limit}")
        _check(self.blocks == 1 or self.cluster == (1, 1), "blocks", self.blocks, "1 if it has a cluster")
        fits = type(self.group) is int and 0 <= self.group < 2**31
        _check(fits, "group", self.group, "0 or a positive integer that fits i32")
        whole_steps = type(self.promote_every) is int and self.promote_every >= 0 and self.promote_every % FP8_STEP == 0
        _check(whole_steps, "promote_every", self.promote_every, f"0 or a positive multiple of {FP8_STEP}")
        _check(len(set(self.stages)) == len(self.order), "order", self.order, "stages that each appear once")
        _check(self.persistent or not self.balance, "balance", self.balance, "False unless persistent=True")

    @property
    def stages(self) -> list[str]:
        return [item.stage if isinstance(item, Lag) else item for item in self.order]

    @property
    def threads(self) -> int:
        return 32 * self.warps[0] * self.warps[1]


def _counts(values: tuple[Any, ...]) -> bool:
    return all(type(value) is int and value > 0 for value in values)


def _check(holds: bool, name: str, value: object, wanted: str) -> None:
    if not holds:
        raise KernelError(f"the schedule's {name} must be {wanted}, not {value!r}")


def changed(plan: Schedule, changes: Mapping[str, Any]) -> Schedule:
    """With the values that tuning gives some fields. A number for a dict of depths sets its deepest pipelines."""
    fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in changes.items()
    }
    own = tunable(plan)
    for name, value in fields.items():
        if name not in own:
            raise KernelError(f"the schedule has no field {name!r} to tune; it has {', '.join(own)}")
        _check(_is_like(name, value, own[name]), name, value, f"like {own[name]!r}")
    if "promote_every" in fields and not 0 < fields["promote_every"] <= MAX_TUNED_PERIOD:
        raise KernelError(
            f"tuning may set promote_every from {FP8_STEP} to {MAX_TUNED_PERIOD}, not to {fields['promote_every']}, "
            "since FP8 sums would lose more than their rounding; only the kernel's own tn.Schedule can ask for that"
        )
    if "depth" in fields and isinstance(plan.depth, Mapping):
        fields["depth"] = {name: fields["depth"] if n == own["depth"] else n for name, n in plan.depth.items()}
    return replace(plan, **fields) if fields else plan


def _is_like(name: str, value: Any, own: Any) -> bool:
    """Whether a tuned value is of the same kind as the schedule's own, and for a tile of the same rank."""
    if isinstance(own, float):
        return type(value) is int or (type(value) is float and math.isfinite(value))
    if type(value) is not type(own):
        return False
    if name in NAME_FIELDS:
        return all(isinstance(item, str) for item in value)
    return name != "tile" or len(value) == len(own)


def tunable(plan: Schedule) -> dict[str, Any]:
    """The fields that hold numbers, flags or tuples of numbers or names."""
    values = {name: getattr(plan, name) for name in plan.__dataclass_fields__ if name != "order"}
    values["depth"] = max(plan.depth.values(), default=1) if isinstance(plan.depth, Mapping) else plan.depth
    return {name: value for name, value in values.items() if isinstance(value, int | float | tuple)}
