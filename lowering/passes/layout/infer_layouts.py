"""Gives every register tile its spreads, by fixed rules: there is no solver and no hidden conversion.

Axes that meet in a pointwise operation, a broadcast, a reduction or a transpose form a class. A matmul fixes the
classes of its accumulator and of an A operand in registers, and the schedule those of the tiles whose layouts it
states. The other classes are laid out for coalesced access.
"""

import math
from dataclasses import dataclass

from turnout.dsl.errors import LayoutError
from turnout.dsl.ir.expressions import Expr, Source, Value, rearranged, values_in
from turnout.dsl.ir.statements import (
    Assign,
    Load,
    Matmul,
    Print,
    Reduce,
    Scan,
    Share,
    Stated,
    Stmt,
    Store,
    Total,
    replace_values,
    transform,
    walk,
)
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import Lift, Read, Registers, Shared
from turnout.lowering.layouts import boxes, matmuls, shared_layouts
from turnout.lowering.layouts.axis_layouts import Spread
from turnout.lowering.layouts.register_layouts import spreads_for

MAX_VALUES = 1024  # of one tile, in one thread

Axis = tuple[Value, int]


@dataclass(eq=False)
class _Class:
    members: list[Axis]
    spread: Spread | None = None
    fixed_by: str | None = None
    run: int = 0  # the widest access along it, in elements, if memory is contiguous there


def infer_layouts(launch: Launch) -> None:
    inference = _Inference(launch)
    statements = list(walk(launch.body))
    for stmt in statements:
        inference.visit(stmt)
    for stmt in statements:
        if isinstance(stmt, Read):
            inference.prefer_ldmatrix(stmt)
    for value in sorted(inference.made_at, key=lambda value: -math.prod(value.shape)):
        inference.coalesce(value)
    body = transform(launch.body, lambda stmt: [] if isinstance(stmt, Stated) else None)
    launch.body = replace_values(body, {value: inference.placed(value) for value in inference.made_at})


class _Inference:
    def __init__(self, launch: Launch) -> None:
        self.launch, self.facts = launch, launch.facts()
        self.classes: dict[Axis, _Class] = {}
        self.made_at: dict[Value, Source | None] = {}

    def visit(self, stmt: Stmt) -> None:
        for value in stmt.defines:
            if value.shape and not value.shared:
                self.made_at[value] = stmt.source
                self.classes.update({(value, n): _Class([(value, n)]) for n in range(len(value.shape))})
        match stmt:
            case Assign(target=target) | Total(target=target) | Reduce(target=target):
                tile, axes = rearranged(stmt.value)
                for value in stmt.reads:
                    self.join(target, value, axes if value is tile else None, stmt)
            case Scan(target=(tile, *others)):
                for value in (*others, *stmt.reads):
                    self.join(tile, value, None, stmt)
            case Print(tiles=[Value() as tile, *_]):
                for value in stmt.reads:
                    self.join(tile, value, None, stmt)
            case Stated():
                self.obey(stmt)
            case Load(target=tile, access=access) | Store(value=Value() as tile, access=access):
                for value in stmt.reads:
                    self.join(tile, value, None, stmt)
                self.contiguous(tile, boxes.unit_axis(access), boxes.access_width(access, self.facts))
            case Lift(ring=ring):
                copiers = self.launch.copiers(ring.has_barriers)
                for box in (box for box in stmt.boxes if not box.is_dense):
                    rows = box.dimensions.index(None)
                    chunks = copiers.chunks(box.shape, box.tensor.dtype, 1 - rows)
                    spread, _ = copiers.pooled(chunks[rows], chunks[1 - rows])
                    for index in (value for at in box.origin for value in values_in(at) if value.shape):
                        self.assign(self.classes[index, rows], spread, f"the copy at {stmt.source}", stmt)
            case Share(target=Shared(buffer=buffer), value=Value() as tile):
                axis = shared_layouts.major_axis(buffer.layout, buffer.dtype)
                if not any(self.classes[tile, n].run for n in range(len(tile.shape))):
                    self.contiguous(tile, axis, shared_layouts.run_along(buffer.layout, buffer.dtype, axis))
            case Matmul():
                matmuls.check(self.launch, stmt)
                self.fix(stmt.target, matmuls.accumulator_spreads(self.launch, stmt.target.shape), stmt)
                if isinstance(stmt.a, Value) and not stmt.a.shared:
                    self.fix(stmt.a, matmuls.operand_spreads(self.launch, stmt.a.shape), stmt)

    def obey(self, stated: Stated) -> None:
        tile, what = stated.value, f"the schedule's register layout for {stated.name!r}"
        assert isinstance(tile, Value)
        try:
            spreads = spreads_for(stated.layout, tile.shape, self.launch.threads)
        except LayoutError as reason:
            raise self.launch.refuse(f"{what}, {stated.layout}, {reason}", stated.source) from None
        self.fix(tile, spreads, stated, what)

    def contiguous(self, tile: Value, axis: int | None, run: int) -> None:
        if axis is not None:
            self.classes[tile, axis].run = max(self.classes[tile, axis].run, run)

    def join(self, target: Value, value: Value, axes: tuple[int | None, ...] | None, stmt: Stmt) -> None:
        """Axis `n` of the target runs along axis `axes[n]` of the value."""
        for n, axis in enumerate(axes or range(len(value.shape))):
            if axis is None or not value.shape or value.shape[axis] == 1 or target.shape[n] == 1:
                continue
            kept, merged = sorted((self.classes[target, n], self.classes[value, axis]), key=lambda c: -len(c.members))
            if kept is merged:
                continue
            if merged.spread:
                self.assign(kept, merged.spread, merged.fixed_by, stmt)
            kept.run = max(kept.run, merged.run)
            kept.members += merged.members
            self.classes.update(dict.fromkeys(merged.members, kept))

    def fix(self, value: Value, spreads: tuple[Spread, ...], stmt: Stmt, cause: str = "the matmul") -> None:
        for n, spread in enumerate(spreads):
            self.assign(self.classes[value, n], spread, f"{cause} at {stmt.source}", stmt)

    def assign(self, group: _Class, spread: Spread, fixed_by: str | None, stmt: Stmt) -> None:
        if group.spread not in (None, spread):
            warps = self.launch.schedule.warps
            stacked = f", or stack the warps down the rows with warps=({warps[0] * warps[1]}, 1)" * (warps[1] > 1)
            if "schedule" in f"{group.fixed_by} {fixed_by}":
                stacked = ", or change the schedule's register_layouts"
            raise self.launch.refuse(
                f"one axis of a tile needs two layouts here: {group.fixed_by} spreads it as "
                f"{group.spread}, and {fixed_by} as {spread}. Pass the tile through tn.shared{stacked}",
                stmt.source,
            )
        group.spread, group.fixed_by = spread, group.fixed_by or fixed_by

    def prefer_ldmatrix(self, read: Read) -> None:
        """A free tile that is read across a shared tile's rows takes the layout that ldmatrix transposes into."""
        tile, axes = rearranged(read.value)
        assert isinstance(tile, Shared)
        groups = [self.classes[read.target, n] for n in range(len(axes))]
        major = shared_layouts.major_axis(tile.buffer.layout, tile.dtype)
        across = axes == (major, 1 - major) and groups[1].run > 0
        free = len(set(groups)) == 2 and not any(other.spread for group in groups for other in self.neighbours(group))
        if across and free and tile.dtype.bits == 16 and matmuls.has_fragments(self.launch, read.target.shape):
            self.fix(read.target, matmuls.fragment_spreads(self.launch, read.target.shape), read)
        elif major in axes and not any(group.run for group in groups):
            self.contiguous(
                read.target, axes.index(major), shared_layouts.run_along(tile.buffer.layout, tile.dtype, major)
            )

    def neighbours(self, group: _Class) -> set[_Class]:
        """The classes that share a tile with this one, itself included."""
        return {self.classes[value, n] for value, _ in group.members for n in range(len(value.shape))}

    def coalesce(self, value: Value) -> None:
        groups = [self.classes[value, n] for n in range(len(value.shape))]
        taken = [
            None if group.spread else frozenset().union(*(c.spread.digits for c in self.neighbours(group) if c.spread))
            for group in groups
        ]
        widest = max(range(len(groups)), key=lambda n: (groups[n].run if value.shape[n] > 1 else 0, n))
        runs = {widest: groups[widest].run or 1}
        for n, spread in self.launch.threads.coalesced(value.shape, runs, taken).items():
            groups[n].spread = spread

    def placed(self, value: Value) -> Expr:
        spreads = tuple(self.classes[value, n].spread or self.launch.threads.whole(1) for n in range(len(value.shape)))
        what = f"`{value.name}`" if value.name else "this tile"
        if sum(len(spread.digits) for spread in spreads) > len(frozenset().union(*(s.digits for s in spreads))):
            raise self.launch.refuse(
                f"two axes of {what} are spread over the same threads, as when a tile meets its own transpose. "
                "Pass one operand through tn.shared",
                self.made_at[value],
            )
        placed = Registers(value.name, value.dtype, value.shape, value.mutable, spreads=spreads)
        if (count := math.prod(placed.counts)) > MAX_VALUES:
            raise self.launch.refuse(
                f"{what}, of shape {value.shape}, gives each thread {count} values, and the limit is {MAX_VALUES}. "
                f"Use a smaller tile, sizes that the threads divide, or more than warps={self.launch.schedule.warps}",
                self.made_at[value],
            )
        return placed
