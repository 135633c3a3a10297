"""Gives every register tile a layout for each axis, by fixed rules: there is no solver and no hidden conversion.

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
from turnout.lowering.ir.pipelines import SharedLoad
from turnout.lowering.ir.products import Product
from turnout.lowering.ir.tiles import Read
from turnout.lowering.ir.values import Registers, Shared
from turnout.lowering.layouts import boxes, matmuls, shared_layouts
from turnout.lowering.layouts.axis_layouts import AxisLayout
from turnout.lowering.layouts.matrices import is_whole_blocks
from turnout.lowering.layouts.register_layouts import axis_layouts_for
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.properties import ATOMS_SELECTED, LAYOUTS_INFERRED, READS_ARE_EXPLICIT
from turnout.lowering.targets.mma_atoms import ACCUMULATOR

MAX_VALUES = 1024  # of one tile, in one thread

Axis = tuple[Value, int]


@dataclass(eq=False)
class _Class:
    """Axes that must have one layout."""

    members: list[Axis]
    axis_layout: AxisLayout | None = None
    fixed_by: str | None = None
    run: int = 0  # the widest access along it, in elements, if memory is contiguous there


@contract(needs=[ATOMS_SELECTED, READS_ARE_EXPLICIT], leaves=[LAYOUTS_INFERRED])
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
        self.launch, self.ranges = launch, launch.ranges()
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
                self.contiguous(tile, boxes.unit_axis(access), boxes.preferred_run(access, self.ranges))
            case SharedLoad():
                self.gather(stmt)
            case Share(target=Shared(buffer=buffer), value=Value() as tile):
                axis = shared_layouts.major_axis(buffer.layout, buffer.dtype)
                if not any(self.classes[tile, n].run for n in range(len(tile.shape))):
                    self.contiguous(tile, axis, shared_layouts.run_along(buffer.layout, buffer.dtype, axis))
            case Product():
                self.multiply(stmt)

    def gather(self, load: SharedLoad) -> None:
        """The indices of gathered rows lie with the threads that copy those rows."""
        copiers = self.launch.copiers(by_producer=load.pipeline.has_barriers)
        for box in load.boxes:
            if box.is_dense:
                continue
            rows = box.dimensions.index(None)
            chunks = copiers.chunks(box.shape, box.tensor.dtype, 1 - rows)
            axis_layout, _ = copiers.pooled(chunks[rows], chunks[1 - rows])
            for index in (value for start in box.origin for value in values_in(start) if value.shape):
                self.assign(self.classes[index, rows], axis_layout, f"the copy at {load.source}", load)

    def multiply(self, product: Product) -> None:
        matmuls.check(self.launch, product)
        self.fix(product.target, matmuls.result_layouts(self.launch, product), product)
        for side, options in matmuls.register_operands(self.launch, product).items():
            tile = matmuls.operands(product)[side]
            assert isinstance(tile, Value)
            held = [self.classes[tile, n].axis_layout for n in (0, 1)]
            possible = [option for option in options if all(has in (None, want) for has, want in zip(held, option))]
            self.fix(tile, (possible or options)[0], product)

    def obey(self, stated: Stated) -> None:
        tile, what = stated.value, f"the schedule's register layout for {stated.name!r}"
        assert isinstance(tile, Value)
        try:
            axis_layouts = axis_layouts_for(stated.layout, tile.shape, self.launch.threads)
        except LayoutError as reason:
            raise self.launch.refuse(f"{what}, {stated.layout}, {reason}", stated.source) from None
        self.fix(tile, axis_layouts, stated, what)

    def contiguous(self, tile: Value, axis: int | None, run: int) -> None:
        if axis is not None:
            self.classes[tile, axis].run = max(self.classes[tile, axis].run, run)

    def join(self, target: Value, value: Value, axes: tuple[int | None, ...] | None, stmt: Stmt) -> None:
        """Merges the classes of two tiles' axes. Axis `n` of the target runs along axis `axes[n]` of the value."""
        for n, axis in enumerate(axes or range(len(value.shape))):
            if axis is None or not value.shape or value.shape[axis] == 1 or target.shape[n] == 1:
                continue
            kept, merged = sorted((self.classes[target, n], self.classes[value, axis]), key=lambda c: -len(c.members))
            if kept is merged:
                continue
            if merged.axis_layout:
                self.assign(kept, merged.axis_layout, merged.fixed_by, stmt)
            kept.run = max(kept.run, merged.run)
            kept.members += merged.members
            self.classes.update(dict.fromkeys(merged.members, kept))

    def fix(self, value: Value, axis_layouts: tuple[AxisLayout, ...], stmt: Stmt, cause: str = "the matmul") -> None:
        for n, axis_layout in enumerate(axis_layouts):
            self.assign(self.classes[value, n], axis_layout, f"{cause} at {stmt.source}", stmt)

    def assign(self, group: _Class, axis_layout: AxisLayout, fixed_by: str | None, stmt: Stmt) -> None:
        if group.axis_layout not in (None, axis_layout):
            down, across = self.launch.schedule.warps
            way_out = "Pass the tile through tn.shared"
            if "schedule" in f"{group.fixed_by} {fixed_by}":
                way_out += ", or change the schedule's register_layouts"
            elif across > 1:
                way_out += f", or stack the warps down the rows with warps=({down * across}, 1)"
            raise self.launch.refuse(
                f"one axis of a tile needs two layouts here: {group.fixed_by} spreads it as "
                f"{group.axis_layout}, and {fixed_by} as {axis_layout}. {way_out}",
                stmt.source,
            )
        group.axis_layout, group.fixed_by = axis_layout, group.fixed_by or fixed_by

    def prefer_ldmatrix(self, read: Read) -> None:
        """A free tile that is read across a shared tile's rows takes the layout that ldmatrix transposes into."""
        tile, axes = rearranged(read.value)
        assert isinstance(tile, Shared)
        groups = [self.classes[read.target, n] for n in range(len(axes))]
        major = shared_layouts.major_axis(tile.buffer.layout, tile.dtype)
        across = axes == (major, 1 - major) and groups[1].run > 0
        free = len(set(groups)) == 2 and not any(
            other.axis_layout for group in groups for other in self.neighbours(group)
        )
        if across and free and tile.dtype.bits == 16 and is_whole_blocks(self.launch, read.target.shape):
            threads, shape = self.launch.threads, read.target.shape
            layouts = tuple(threads.fragment(ACCUMULATOR, axis, shape[axis], shared_by=axis) for axis in (0, 1))
            self.fix(read.target, layouts, read)
        elif major in axes and not any(group.run for group in groups):
            self.contiguous(
                read.target, axes.index(major), shared_layouts.run_along(tile.buffer.layout, tile.dtype, major)
            )

    def neighbours(self, group: _Class) -> set[_Class]:
        """The classes that share a tile with this one, itself included."""
        return {self.classes[value, n] for value, _ in group.members for n in range(len(value.shape))}

    def digits_beside(self, group: _Class) -> frozenset[int]:
        """The digits of a thread's number that a class must leave alone, since another axis of some tile has them."""
        layouts = [other.axis_layout for other in self.neighbours(group) if other.axis_layout]
        return frozenset(digit for axis_layout in layouts for digit in axis_layout.digits)

    def coalesce(self, value: Value) -> None:
        """Lays out the axes of a tile that nothing has fixed."""
        groups = [self.classes[value, n] for n in range(len(value.shape))]
        taken = [None if group.axis_layout else self.digits_beside(group) for group in groups]
        widest = max(range(len(groups)), key=lambda n: (groups[n].run if value.shape[n] > 1 else 0, n))
        runs = {widest: groups[widest].run or 1}
        for n, axis_layout in self.launch.threads.coalesced(value.shape, runs, taken).items():
            groups[n].axis_layout = axis_layout

    def placed(self, value: Value) -> Expr:
        axis_layouts = tuple(
            self.classes[value, n].axis_layout or self.launch.threads.whole(1) for n in range(len(value.shape))
        )
        what = f"`{value.name}`" if value.name else "this tile"
        digits = [digit for axis_layout in axis_layouts for digit in axis_layout.digits]
        if len(digits) > len(set(digits)):
            raise self.launch.refuse(
                f"two axes of {what} are spread over the same threads, as when a tile meets its own transpose. "
                "Pass one operand through tn.shared",
                self.made_at[value],
            )
        placed = Registers(value.name, value.dtype, value.shape, value.mutable, axis_layouts=axis_layouts)
        count = math.prod(placed.counts)
        if count > MAX_VALUES:
            raise self.launch.refuse(
                f"{what}, of shape {value.shape}, gives each thread {count} values, and the limit is {MAX_VALUES}. "
                f"Use a smaller tile, sizes that the threads divide, or more than warps={self.launch.schedule.warps}",
                self.made_at[value],
            )
        return placed
