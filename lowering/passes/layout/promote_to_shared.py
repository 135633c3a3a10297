"""Decides which tiles lie in shared memory, in what layout, and by what means they get there.

A load is lifted if a matmul reads it directly or the schedule names it. Loads that stand together and feed the same
statements share a ring, and a small one rides with the load before it if that costs no more arrivals.
"""

from collections.abc import Mapping

import numpy as np

from turnout.dsl.core import Layout, SwizzledLayout
from turnout.dsl.dtypes import e4m3, i32
from turnout.dsl.ir.expressions import Expr, Value, is_op, rearranged, substitute
from turnout.dsl.ir.statements import (
    Assign,
    Block,
    Declare,
    Load,
    Loop,
    Matmul,
    Region,
    Share,
    Stmt,
    each,
    replace_values,
    stored_tensors,
    transform,
    walk,
)
from turnout.lowering.analysis.last_reads import met_after
from turnout.lowering.analysis.slices import Sources, is_pure
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import Buffer, Lift, Ring, Shared
from turnout.lowering.layouts import boxes, shared_layouts
from turnout.lowering.layouts.matmuls import TRANSPOSED_BLOCK
from turnout.lowering.targets.archs import MAX_THREADS, VECTOR_BYTES, WARPGROUP

RIDER_BYTES = 1024


def promote_to_shared(launch: Launch) -> None:
    lifter = _Lifter(launch)
    body = lifter.block(launch.body, [])
    aliases = {value: substitute(view, lifter.placed) for value, view in lifter.views.items()}
    aliases = {value: view for value, view in aliases.items() if isinstance(rearranged(view)[0], Shared)}
    body = transform(body, lambda stmt: [] if isinstance(stmt, Assign) and stmt.target in aliases else None)
    launch.body = _join_rings(replace_values(body, {**lifter.placed, **aliases}))


class _Lifter:
    def __init__(self, launch: Launch) -> None:
        self.launch, self.plan, self.facts = launch, launch.schedule, launch.facts()
        self.sources, self.stored = Sources(launch.body), stored_tensors(launch.body)
        self.placed: dict[Value, Expr] = {}
        self.views: dict[Value, Expr] = {}  # rearranged tiles, in terms of the tile that they start from
        for stmt in each(Assign, launch.body):
            if is_op(stmt.value, "rearrange") and not stmt.target.mutable and stmt.target.shape == stmt.value.shape:
                self.views[stmt.target] = substitute(stmt.value, self.views)
        self.operands: dict[Expr, int] = {}  # tile -> the widest panel, in bytes, that its matmuls can read
        self.majors: dict[Expr, int | None] = {}  # 8-bit tile -> its k axis, along which it must be contiguous
        for product in each(Matmul, launch.body):
            for side, operand in enumerate((product.a, product.b)):
                tile, axes = rearranged(substitute(operand, self.views))
                share = operand.shape[1] // launch.for_product(product.a.shape[0]).warps[1] * operand.dtype.bytes
                across = side and launch.wgmma and operand.dtype is not e4m3
                fits = [span for span in shared_layouts.PANEL_BYTES if not (across and share % span)]
                if operand.dtype is e4m3:
                    self.majors[tile] = axes[1 - side]
                self.operands[tile] = min(self.operands.get(tile, 128), max(fits, default=VECTOR_BYTES))

    def block(self, block: Block, around: list[Region]) -> Block:
        result: Block = []
        for stmt in block:
            if isinstance(stmt, Region):
                result.append(stmt.but(body=self.block(stmt.body, [*around, stmt])))
            elif isinstance(stmt, Share):
                buffer = self.place(stmt, len(stmt.target.shape) - 1).buffer
                buffer.depth = self.plan.depth.get(stmt.name, 1) if isinstance(self.plan.depth, Mapping) else 1
                result.append(stmt)
            elif isinstance(stmt, Load) and self.is_lifted(stmt):
                result += self.lift(stmt, around)
            else:
                result.append(stmt)
        return result

    def is_lifted(self, load: Load) -> bool:
        by_depth = isinstance(self.plan.depth, Mapping) and load.name in self.plan.depth
        is_named = by_depth or load.name in self.plan.layouts
        return load.target in self.operands or (is_named and bool(load.target.shape))

    def depth(self, load: Load, around: list[Region]) -> int:
        depth = self.plan.depth
        if isinstance(depth, Mapping) and load.name in depth:
            return depth[load.name]
        if not any(isinstance(region, Loop) for region in around):
            return 1
        return depth.get(..., 1) if isinstance(depth, Mapping) else depth

    def place(self, stmt: Load | Share, major: int) -> Shared:
        tile = stmt.target
        major = major if (demanded := self.majors.get(tile)) is None else demanded
        widest = self.operands.get(tile, shared_layouts.PANEL_BYTES[0])
        layout = self.stated_layout(stmt) or shared_layouts.default_layout(tile.shape, tile.dtype, major, widest)
        buffer = Buffer(stmt.name, tile.dtype, layout, stmt.source)
        shared = Shared(stmt.name, tile.dtype, tile.shape, shared=True, buffer=buffer)
        self.placed[tile] = shared
        return shared

    def stated_layout(self, stmt: Load | Share) -> SwizzledLayout | None:
        stated = self.plan.layouts.get(stmt.name)
        if stated is None:
            return None
        layout = shared_layouts.PLAIN @ stated if isinstance(stated, Layout) else stated
        fault = None
        if not layout.is_static or shared_layouts.extents(layout) != stmt.target.shape:
            fault = f"must be static, with one mode for each axis of the tile's shape {stmt.target.shape}"
        elif (table := shared_layouts.offsets(layout)).min() < 0 or np.unique(table).size < table.size:
            fault = "must give each element an offset of its own that is not negative"
        if fault:
            raise self.launch.refuse(f"the schedule's layout for {stmt.name!r}, {stated}, {fault}", stmt.source)
        return layout

    def lift(self, load: Load, around: list[Region]) -> Block:
        access, major = load.access, boxes.unit_axis(load.access)
        shared = self.place(load, len(access.shape) - 1 if major is None else major)
        buffer, depth = shared.buffer, self.depth(load, around)
        obstacle = self.obstacle(load.reads, around)
        if access.tensor in self.stored:
            obstacle = f"the same launch stores to {access.tensor.name}"
        by_producer = (
            self.launch.wgmma
            and self.plan.threads + WARPGROUP <= MAX_THREADS
            and not obstacle
            and not self.obstacle(tuple(value for region in around for value in region.reads), around)
        )
        raw = self.raw_buffer(load) if by_producer else None
        chunk = VECTOR_BYTES // buffer.dtype.bytes
        copyable = major is not None and shared_layouts.run_along((raw or buffer).layout, buffer.dtype, major) == chunk
        if not (copyable and load.fill is None and boxes.is_bulk(access, self.facts) and self.plan.blocks == 1):
            if depth > 1 and isinstance(self.plan.depth, Mapping) and load.name in self.plan.depth:
                raise self.launch.refuse(
                    f"the schedule gives {load.name!r} a depth of {depth}, but only a matrix with no fill, whose rows "
                    "are contiguous and aligned to 16 bytes, in memory and in its shared layout, can be loaded ahead"
                    + ", and only with blocks=1"
                    * (self.plan.blocks > 1),
                    load.source,
                )
            return _through_registers(load, shared)
        if obstacle and depth > 1:
            raise self.launch.refuse(
                f"the schedule gives {load.name!r} a depth of {depth}, but it cannot be loaded ahead: {obstacle}. "
                f"Give it a depth of 1, as in depth={{{load.name!r}: 1, ...: {depth}}}",
                load.source,
            )
        if obstacle and not access.is_dense:  # Its indices have a layout of their own.
            return _through_registers(load, shared)
        if by_producer:
            buffer.raw = raw
            return [self.produced(load, shared, depth)]
        return [Lift((shared,), Ring(load.name, depth, "here" if obstacle else "ahead"), (access,), **load.at)]

    def raw_buffer(self, load: Load) -> Buffer | None:
        """Where an 8-bit operand lands, if it lies across k in memory and the producer's warps can transpose it."""
        tile, major = load.target, boxes.unit_axis(load.access)
        if major is None or self.majors.get(tile) != 1 - major or any(size % TRANSPOSED_BLOCK for size in tile.shape):
            return None
        layout = shared_layouts.default_layout(tile.shape, tile.dtype, major)
        return Buffer(f"{load.name}_raw", tile.dtype, layout, load.source)

    def produced(self, load: Load, shared: Shared, depth: int) -> Lift:
        buffer = shared.buffer
        landing = buffer.raw or buffer
        for filled in (landing, buffer):
            filled.depth, filled.asynchronous = depth, True
        shape, major = shared.shape, boxes.unit_axis(load.access) or 0
        few_rows = shape[1 - major] % 8 and max(shape) <= boxes.TMA_BOX
        in_one_box = few_rows and landing.layout == shared_layouts.plain_layout(shape, major)
        is_known = in_one_box or shared_layouts.as_panels(landing.layout, buffer.dtype)
        box = boxes.for_tma(load.access, self.facts) if is_known else None
        ring = Ring(landing.name, depth, "tma" if box else "copy")
        if buffer.raw:
            ring, self.launch.transposes = Ring(load.name, depth, "transpose", raw=ring), True
        return Lift((shared,), ring, (box or load.access,), **load.at)

    def obstacle(self, values: tuple[Value, ...], around: list[Region]) -> str | None:
        """Why these values cannot be worked out ahead of a load in these regions, if they cannot."""
        loops = {region for region in around if isinstance(region, Loop)}
        for value, writers in self.sources(values).items():
            for stmt in writers:
                if value.mutable:  # A scalar that is settled before the load's loops start is as good as a constant.
                    ahead = not value.shape and loops.isdisjoint(self.sources.around[stmt])
                    ahead &= isinstance(stmt, Declare | Assign)
                elif isinstance(stmt, Load) and value.shape:
                    ahead = value.dtype is i32 and is_pure(stmt, self.stored) and not self.is_lifted(stmt)
                else:
                    ahead = isinstance(stmt, Region) or is_pure(stmt, self.stored)
                if not ahead:
                    what = "a variable" if value.mutable else "a result of the launch itself"
                    name = f"`{value.name}`, " * bool(value.name)
                    return f"its address depends on {name}{what} from {writers[0].source}"
        return None


def _through_registers(load: Load, shared: Shared) -> Block:
    passing = Value(load.name, shared.dtype, shared.shape)
    return [load.but(target=passing), Share(shared, passing, load.name, **load.at)]


def _can_join(first: Lift, second: Lift, users: dict[Value, list[Stmt]], body: Block) -> bool:
    kinds = {(lift.ring.depth, lift.ring.engine, lift.stage) for lift in (first, second)}
    (tile,) = second.target
    rides = tile.buffer.slot_bytes <= RIDER_BYTES and (not second.ring.has_barriers or met_after(body, [tile]))
    rides = rides and not any(isinstance(user, Matmul) for user in users[tile])
    return len(kinds) == 1 and not second.ring.raw and bool(rides or users[tile] == users[first.target[0]])


def _join_rings(block: Block) -> Block:
    users: dict[Value, list[Stmt]] = {}
    for stmt in walk(block):
        for value in dict.fromkeys(stmt.reads):
            users.setdefault(value, []).append(stmt)

    def joined(region: Stmt) -> Block | None:
        if not isinstance(region, Region):
            return None
        body: dict[Stmt, None] = {}
        last: Lift | None = None
        for stmt in region.body:
            if isinstance(stmt, Lift):
                if last and _can_join(last, stmt, users, region.body):
                    del body[last]
                    ring = Ring(f"{last.ring.name}_{stmt.ring.name}", stmt.ring.depth, stmt.ring.engine)
                    stmt = stmt.but(target=last.target + stmt.target, ring=ring, boxes=last.boxes + stmt.boxes)
                last = stmt
            elif not (isinstance(stmt, Assign) and not stmt.target.shape):
                last = None
            body[stmt] = None
        return [region.but(body=list(body))]

    return transform(block, joined)
