"""Gives every register tile a layout for each axis, by fixed rules and with no solver.

Axes that meet in a pointwise operation, a broadcast, a reduction or a transpose form a class. A matmul fixes the
classes of its result and of its operands in registers, and the schedule those of the tiles whose layouts it states.
The other classes are laid out for coalesced access.

Where a tile cannot join those that it meets, a copy of it does, which is *exchanged* through shared memory. The
largest tiles are joined first, so that what is left to exchange is as small as can be.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial

from turnout.dsl.errors import LayoutError
from turnout.dsl.ir.expressions import Expr, Source, Value, rearranged, values_in
from turnout.dsl.ir.regroups import Regroup
from turnout.dsl.ir.statements import (
    Access,
    Assign,
    Print,
    Reduce,
    Scan,
    Share,
    Stated,
    Stmt,
    Store,
    Total,
    each,
    replace_values,
    transform,
    walk,
)
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import SharedLoad
from turnout.lowering.ir.products import Product
from turnout.lowering.ir.tiles import Draw, Exchange, Read, ReadAt
from turnout.lowering.ir.values import Registers, Shared
from turnout.lowering.layouts import boxes, matmuls, shared_layouts
from turnout.lowering.layouts.axis_classes import AxisClass, AxisClasses
from turnout.lowering.layouts.axis_layouts import AxisLayout
from turnout.lowering.layouts.axis_links import Links, links_of, untouched_axes
from turnout.lowering.layouts.matrices import is_whole_blocks
from turnout.lowering.layouts.register_layouts import axis_layouts_for
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.layout.exchanges import with_exchanges
from turnout.lowering.passes.properties import ATOMS_SELECTED, LAYOUTS_INFERRED, READS_ARE_EXPLICIT
from turnout.lowering.targets.limits import VECTOR_BYTES
from turnout.lowering.targets.mma_atoms import ACCUMULATOR

MAX_VALUES = 1024  # of one tile, in one thread

Pairs = list[tuple[int, int]]
"""Axes of one tile, each with the axis of another that it must lie as."""


@contract(needs=[ATOMS_SELECTED, READS_ARE_EXPLICIT], leaves=[LAYOUTS_INFERRED])
def infer_layouts(launch: Launch) -> None:
    inference = _Inference(launch)
    for stmt in walk(launch.body):
        inference.visit(stmt)
    for _, meet in sorted(inference.meetings, key=lambda meeting: -math.prod(meeting[0].shape) * meeting[0].dtype.bits):
        meet()
    paired = [product for product in each(Product, launch.body) if matmuls.is_paired(product)]
    if paired and inference.exchanges and launch.target.optional:  # The launch is then tried with no such product.
        raise launch.refuse("this product would have to be exchanged with the tiles that it meets", paired[0].source)

    body = with_exchanges(launch.body, inference.exchanges)
    inference.choose_the_rest(list(walk(body)))
    body = transform(body, lambda stmt: [] if isinstance(stmt, Stated) else None)
    launch.body = replace_values(body, {value: inference.placed(value) for value in inference.made_at})


class _Inference:
    def __init__(self, launch: Launch) -> None:
        self.launch, self.ranges = launch, launch.ranges()
        self.classes = AxisClasses()
        self.made_at: dict[Value, Source | None] = {}
        self.names: dict[Value, str] = {}  # A tile with no name has that of the one tile that it is made from.
        self.meetings: list[tuple[Value, Callable[[], None]]] = []  # each with the tile that it may exchange
        self.exchanges: dict[Stmt, list[Exchange]] = {}  # by the statement that reads the copies
        self.runs: list[tuple[Value, int, int]] = []  # each tile that is moved, its contiguous axis, and its run

    def add(self, tile: Value, source: Source | None) -> None:
        self.made_at[tile] = source
        self.classes.add(tile)

    def visit(self, stmt: Stmt) -> None:
        """Fixes what a statement fixes outright, and notes where it has tiles meet."""
        for value in stmt.defines:
            if value.shape and not value.shared:
                self.add(value, stmt.source)
                self.names[value] = value.name or (self.names.get(stmt.reads[0], "") if len(stmt.reads) == 1 else "")
        match stmt:
            case Assign(target=target) | Total(target=target) | Reduce(target=target):
                tile, axes = rearranged(stmt.value)
                pairs = [(n, axis) for n, axis in enumerate(axes) if axis is not None]
                self.meet(stmt, target, stmt.reads, pairs if isinstance(tile, Value) else None)
            case Regroup():
                self.meet(stmt, stmt.target, stmt.reads, untouched_axes(stmt))
            case Scan(values=(Value() as first, *_)):
                for target in stmt.target:
                    self.join(stmt, target, first, None)
                self.meet(stmt, first, stmt.reads)
            case Print(tiles=[Value() as tile, *_]) | ReadAt(target=tile):
                self.meet(stmt, tile, stmt.reads)
            case Draw(target=tile) if tile.shape:
                self.meet(stmt, tile, stmt.reads)
                self.contiguous(tile, stmt.axis if stmt.run > 1 else None, stmt.run)
            case Stated():
                self.obey(stmt)
            case Access(access=box) if box.shape and (isinstance(stmt, Store) or stmt.writes):
                tile = stmt.value if isinstance(stmt, Store) else stmt.writes[0]
                assert isinstance(tile, Value)
                self.meet(stmt, tile, stmt.reads)
                axis, run = boxes.unit_axis(box), boxes.preferred_run(stmt, self.launch, self.ranges)
                self.contiguous(tile, axis, run)
                if isinstance(stmt, Store) and stmt.add and axis is not None and run > 1:
                    self.classes[tile, axis].added_run = max(self.classes[tile, axis].added_run, run)
            case SharedLoad():
                self.gather(stmt)
            case Product():
                self.multiply(stmt)

    # What statements demand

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
                self.fix_axis(index, rows, axis_layout, load, "the copy")

    def multiply(self, product: Product) -> None:
        matmuls.check(self.launch, product)
        self.fix(product.target, matmuls.result_layouts(self.launch, product), product)
        for side, options in matmuls.register_operands(self.launch, product).items():
            tile = matmuls.operands(product)[side]
            assert isinstance(tile, Value)
            self.meetings.append((tile, partial(self.lay_out_operand, product, side.lower(), tile, options)))

    def lay_out_operand(self, product: Product, field: str, tile: Value, options: list[tuple[AxisLayout, ...]]) -> None:
        """The first layout that the tile can have, or else the first of all for a copy of it."""
        groups = self.classes.of(tile)
        possible = [option for option in options if all(map(AxisClass.accepts, groups, option))]
        if not possible:
            reason = _reason(groups, f"the matmul at {product.source}")
            tile = self.exchanged(product, tile, reason, field)
        self.fix(tile, (possible or options)[0], product)

    def obey(self, stated: Stated) -> None:
        tile, what = stated.value, f"the schedule's register layout for {stated.name!r}"
        assert isinstance(tile, Value)
        try:
            axis_layouts = axis_layouts_for(stated.layout, tile.shape, self.launch.threads)
        except LayoutError as reason:
            raise self.launch.refuse(f"{what}, {stated.layout}, {reason}", stated.source) from None
        self.fix(tile, axis_layouts, stated, what)

    def fix(self, tile: Value, axis_layouts: tuple[AxisLayout, ...], stmt: Stmt, cause: str = "the matmul") -> None:
        for n, axis_layout in enumerate(axis_layouts):
            self.fix_axis(tile, n, axis_layout, stmt, cause)

    def fix_axis(self, tile: Value, axis: int, axis_layout: AxisLayout, stmt: Stmt, cause: str) -> None:
        group, fixed_by = self.classes[tile, axis], f"{cause} at {stmt.source}"
        if group.axis_layout not in (None, axis_layout):
            way_out = "Give each a tile of its own"
            if "schedule" in f"{group.fixed_by} {fixed_by}":
                way_out = "Change the schedule's register_layouts"
            raise self.launch.refuse(
                f"axis {axis} of {_named(tile)} needs two layouts: {group.fixed_by} spreads it as "
                f"{group.axis_layout}, and {fixed_by} as {axis_layout}. {way_out}",
                stmt.source,
            )
        group.axis_layout, group.fixed_by = axis_layout, group.fixed_by or fixed_by

    def contiguous(self, tile: Value, axis: int | None, run: int) -> None:
        if axis is not None:
            self.classes[tile, axis].run = max(self.classes[tile, axis].run, run)
            self.runs.append((tile, axis, run))

    # Where tiles meet

    def meet(self, stmt: Stmt, tile: Value, values: Iterable[Value], pairs: Pairs | None = None) -> None:
        for value in dict.fromkeys(values):
            if value.shape and not value.shared and (value is not tile or pairs):
                self.meetings.append((value, partial(self.join, stmt, tile, value, pairs)))

    def join(self, stmt: Stmt, tile: Value, value: Value, pairs: Pairs | None) -> None:
        """Merges the classes of two tiles' axes. With no `pairs`, each axis meets the one of its own number."""
        if pairs is None:
            pairs = [(n, n) for n in range(len(value.shape))]
        pairs = [(own, other) for own, other in pairs if tile.shape[own] > 1 and value.shape[other] > 1]
        for own, other in pairs:
            wanted, held = self.classes[tile, own], self.classes[value, other]
            if not wanted.can_merge(held):
                value = self.exchanged(stmt, value, _reason([held], wanted.fixed_by))
                break
        for own, other in pairs:
            self.classes.merge((tile, own), (value, other))

    def exchanged(self, stmt: Stmt, tile: Value, reason: str, field: str | None = None) -> Value:
        copy = Value(self.names[tile], tile.dtype, tile.shape)
        self.add(copy, stmt.source)
        self.exchanges.setdefault(stmt, []).append(Exchange(copy, tile, reason, field, **stmt.at))
        return copy

    # What is still free

    def choose_the_rest(self, statements: list[Stmt]) -> None:
        for share in (stmt for stmt in statements if isinstance(stmt, Share)):
            self.prefer_vectors(share)
        links = [link for stmt in statements if isinstance(stmt, Regroup) for link in links_of(stmt)]
        linked = Links(links, self.classes, self.launch.threads)
        linked.spread()
        for read in (stmt for stmt in statements if isinstance(stmt, Read)):
            self.prefer_ldmatrix(read)
        self.halve_runs(drawn={stmt.target for stmt in statements if isinstance(stmt, Draw)})
        linked.share_runs()
        linked.spread()
        for tile in sorted(self.made_at, key=lambda tile: -math.prod(tile.shape)):
            linked.parts_first(tile, self.coalesce)

    def halve_runs(self, drawn: set[Value]) -> None:
        """Where tiles of two widths meet, the one with the most bytes moves one whole vector for each thread.

        With a run of two vectors, each of its accesses would use half of every sector, and meet each bank twice. Half
        vectors of the narrower tile waste nothing. Random numbers keep their runs, which share a costly call.
        """

        def weight(moved: tuple[Value, int, int]) -> tuple[int, ...]:
            tile, _, run = moved
            return tile in drawn, math.prod(tile.shape) * tile.dtype.bytes, tile.dtype.bytes, run

        heaviest: dict[AxisClass, tuple[Value, int]] = {}
        for tile, axis, run in sorted(self.runs, key=weight):
            heaviest[self.classes[tile, axis]] = tile, run
        for group, (tile, run) in heaviest.items():
            if tile not in drawn and run * tile.dtype.bytes == VECTOR_BYTES and group.run == 2 * run:
                group.run = run

    def prefer_vectors(self, share: Share) -> None:
        shared, tile = share.target, share.value
        assert isinstance(shared, Shared) and isinstance(tile, Value)
        if not any(group.run for group in self.classes.of(tile)):
            self.contiguous(tile, *shared_layouts.contiguity(shared))

    def prefer_ldmatrix(self, read: Read) -> None:
        """A free tile that is read across a shared tile's rows takes the layout that ldmatrix transposes into."""
        tile, axes = rearranged(read.value)
        assert isinstance(tile, Shared)
        groups = self.classes.of(read.target)
        major, run = shared_layouts.contiguity(tile)
        if isinstance(read, ReadAt):
            along = read.indices[axes.index(major)] if major in axes else None
            if isinstance(along, int) and not any(group.run for group in groups):
                self.contiguous(read.target, along, run)
            return
        across = axes == (major, 1 - major) and groups[1].run > 0
        free = not any(other.axis_layout for group in groups for other in (group, *group.neighbours))
        if across and free and tile.dtype.bits == 16 and is_whole_blocks(self.launch, read.target.shape):
            threads, shape = self.launch.threads, read.target.shape
            layouts = tuple(threads.fragment(ACCUMULATOR, axis, shape[axis], shared_by=axis) for axis in (0, 1))
            self.fix(read.target, layouts, read)
        elif major in axes and (tile.buffer.only_runs_ahead or not any(group.run for group in groups)):
            self.contiguous(read.target, axes.index(major), run)

    def coalesce(self, tile: Value) -> None:
        """Lays out the axes of a tile that nothing has fixed."""
        groups = self.classes.of(tile)
        taken = [None if group.axis_layout else group.digits_beside for group in groups]
        widest = max(range(len(groups)), key=lambda n: (groups[n].run if tile.shape[n] > 1 else 0, n))
        runs = {widest: groups[widest].added_run or groups[widest].run or 1}
        for n, axis_layout in self.launch.threads.coalesced(tile.shape, runs, taken).items():
            groups[n].axis_layout = axis_layout

    def placed(self, tile: Value) -> Expr:
        axis_layouts = tuple(group.axis_layout or self.launch.threads.whole(1) for group in self.classes.of(tile))
        placed = Registers(tile.name, tile.dtype, tile.shape, tile.mutable, axis_layouts=axis_layouts)
        count = math.prod(placed.counts)
        if count > MAX_VALUES:
            raise self.launch.refuse(
                f"{_named(tile)} gives each thread {count} values, and the limit is {MAX_VALUES}. "
                f"Use a smaller tile, sizes that the threads divide, or more than warps={self.launch.schedule.warps}",
                self.made_at[tile],
            )
        return placed


def _named(tile: Value) -> str:
    return f"{f'`{tile.name}`' if tile.name else 'this tile'}, of shape {tile.shape},"


def _reason(held: list[AxisClass], wanted_by: str | None) -> str:
    held_by = next((group.fixed_by for group in held if group.fixed_by), None)
    if held_by and wanted_by and held_by != wanted_by:
        return f"{held_by} spreads it over the threads in one way, and {wanted_by} in another"
    return "one of its axes meets another that the same threads are spread along"
