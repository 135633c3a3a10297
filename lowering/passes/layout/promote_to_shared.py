"""Decides which tiles lie in shared memory, in what layout, and by which copy atom they get there.

A load is promoted if a matmul reads it directly, or if the schedule names it. It then takes the first of these ways
that is open to it:

    by a producer, with TMA or else cp.async        if the launch may have one, and the address can be known early
    by the compute warps, with cp.async             if it is a matrix whose rows are whole vectors of 16 bytes
    through registers
"""

from collections.abc import Mapping

import numpy as np

from turnout.dsl.core import Layout, SwizzledLayout
from turnout.dsl.dtypes import i32
from turnout.dsl.errors import KernelError
from turnout.dsl.ir.expressions import Expr, Value, rearranged, substitute
from turnout.dsl.ir.statements import (
    Assign,
    Block,
    Box,
    Declare,
    Load,
    Loop,
    Region,
    Share,
    Stmt,
    replace_values,
    stored_tensors,
    transform,
)
from turnout.lowering.analysis.slices import Sources, is_pure
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Filler, Pipeline, SharedLoad
from turnout.lowering.ir.values import Buffer, Shared
from turnout.lowering.layouts import boxes, shared_layouts
from turnout.lowering.layouts.transposes import TRANSPOSED_BLOCK
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.layout.operand_demands import OperandDemands
from turnout.lowering.passes.properties import ATOMS_SELECTED, BUFFERS_ASSIGNED, NARROW_COORDINATES
from turnout.lowering.targets.copy_atoms import CopyAtom
from turnout.lowering.targets.limits import MAX_THREADS, VECTOR_BYTES, WARPGROUP


@contract(needs=[ATOMS_SELECTED, NARROW_COORDINATES], leaves=[BUFFERS_ASSIGNED])
def promote_to_shared(launch: Launch) -> None:
    promoter = _Promoter(launch)
    body = promoter.block(launch.body, [])
    # A rearranged shared tile is only another way to read it, so its statement goes.
    views = {value: substitute(view, promoter.placed) for value, view in promoter.operands.views.items()}
    views = {value: view for value, view in views.items() if isinstance(rearranged(view)[0], Shared)}
    body = transform(body, lambda stmt: [] if isinstance(stmt, Assign) and stmt.target in views else None)
    launch.body = replace_values(body, {**promoter.placed, **views})


class _Promoter:
    def __init__(self, launch: Launch) -> None:
        self.launch, self.plan, self.ranges = launch, launch.schedule, launch.ranges()
        self.sources, self.stored = Sources(launch.body), stored_tensors(launch.body)
        self.operands = OperandDemands(launch)
        self.stated_depths = self.plan.depth if isinstance(self.plan.depth, Mapping) else {}
        self.placed: dict[Value, Expr] = {}

    def block(self, block: Block, around: list[Region]) -> Block:
        result: Block = []
        for stmt in block:
            if isinstance(stmt, Region):
                result.append(stmt.but(body=self.block(stmt.body, [*around, stmt])))
            elif isinstance(stmt, Share):
                self.place(stmt, major=None).buffer.depth = self.stated_depths.get(stmt.name, 1)
                result.append(stmt)
            elif isinstance(stmt, Load) and self.is_promoted(stmt):
                result += self.promoted(stmt, around)
            else:
                result.append(stmt)
        return result

    def is_promoted(self, load: Load) -> bool:
        is_named = load.name in self.stated_depths or load.name in self.plan.layouts
        return load.target in self.operands.widest_panels or (is_named and bool(load.target.shape))

    def depth(self, load: Load, around: list[Region]) -> int:
        if load.name in self.stated_depths:
            return self.stated_depths[load.name]
        if not any(isinstance(region, Loop) for region in around):
            return 1
        return self.plan.depth if isinstance(self.plan.depth, int) else self.stated_depths.get(..., 1)

    def place(self, stmt: Load | Share, major: int | None) -> Shared:
        """Gives a tile its buffer. `major` is the axis along which it is contiguous where it comes from."""
        tile = stmt.target
        major = self.operands.majors.get(tile, len(tile.shape) - 1 if major is None else major)
        widest = self.operands.widest_panels.get(tile, shared_layouts.PANEL_BYTES[0])
        layout = self.stated_layout(stmt) or shared_layouts.default_layout(tile.shape, tile.dtype, major, widest)
        shared = Shared.of(Buffer(stmt.name, tile.dtype, layout, stmt.source), tile.shape)
        self.placed[tile] = shared
        return shared

    def stated_layout(self, stmt: Load | Share) -> SwizzledLayout | None:
        stated = self.plan.layouts.get(stmt.name)
        if stated is None:
            return None
        layout = shared_layouts.PLAIN @ stated if isinstance(stated, Layout) else stated
        if not layout.is_static or shared_layouts.extents(layout) != stmt.target.shape:
            fault = f"must be static, with one mode for each axis of the tile's shape {stmt.target.shape}"
        else:
            offsets = shared_layouts.offsets(layout)
            if offsets.min() >= 0 and np.unique(offsets).size == offsets.size:
                return layout
            fault = "must give each element an offset of its own that is not negative"
        raise self.launch.refuse(f"the schedule's layout for {stmt.name!r}, {stated}, {fault}", stmt.source)

    def promoted(self, load: Load, around: list[Region]) -> Block:
        shared, depth = self.place(load, boxes.unit_axis(load.access)), self.depth(load, around)
        obstacle = self.obstacle(load.reads, around)
        if load.access.tensor in self.stored:
            obstacle = f"the same launch stores to {load.access.tensor.name}"
        by_producer = not obstacle and self.producer_can_reach(around)
        raw = self.raw_buffer(load) if by_producer else None
        if not self.is_copyable(load, raw or shared.buffer):
            if depth > 1 and load.name in self.stated_depths:
                raise self.refusal_to_copy(load, depth)
            return _through_registers(load, shared)
        if obstacle and depth > 1:
            raise self.launch.refuse(
                f"the schedule gives {load.name!r} a depth of {depth}, but it cannot be loaded ahead: {obstacle}. "
                f"Give it a depth of 1, as in depth={{{load.name!r}: 1, ...: {depth}}}",
                load.source,
            )
        if obstacle and not load.access.is_dense:  # Its indices have a layout of their own.
            return _through_registers(load, shared)
        if by_producer:
            shared.buffer.raw = raw
            return [self.produced(load, shared, depth)]
        pipeline = Pipeline(load.name, depth, Filler.IN_PLACE if obstacle else Filler.AHEAD)
        return [SharedLoad((shared,), pipeline, (load.access,), self.by_threads(), **load.at)]

    def by_threads(self) -> CopyAtom:
        atom = self.launch.target.copy_atom("global", "shared", "thread")
        assert atom is not None
        return atom

    def producer_can_reach(self, around: list[Region]) -> bool:
        """Whether there is room for a producer, and it could follow the loops and branches around a load."""
        if not self.launch.may_have_producer or self.plan.threads + WARPGROUP > MAX_THREADS:
            return False
        return not self.obstacle(tuple(value for region in around for value in region.reads), around)

    def is_copyable(self, load: Load, buffer: Buffer) -> bool:
        major = boxes.unit_axis(load.access)
        if (
            major is None
            or load.fill is not None
            or self.plan.blocks > 1
            or not boxes.is_bulk(load.access, self.ranges)
        ):
            return False
        return shared_layouts.run_along(buffer.layout, buffer.dtype, major) * buffer.dtype.bytes == VECTOR_BYTES

    def refusal_to_copy(self, load: Load, depth: int) -> KernelError:
        message = (
            f"the schedule gives {load.name!r} a depth of {depth}, but only a matrix with no fill, whose rows "
            "are contiguous and aligned to 16 bytes, in memory and in its shared layout, can be loaded ahead"
        )
        if self.plan.blocks > 1:
            message += ", and only with blocks=1"
        return self.launch.refuse(message, load.source)

    def raw_buffer(self, load: Load) -> Buffer | None:
        """Where an 8-bit operand lands, if it lies across k in memory and the producer's warps can transpose it."""
        tile, major = load.target, boxes.unit_axis(load.access)
        if major is None or self.operands.majors.get(tile) != 1 - major:
            return None
        if any(size % TRANSPOSED_BLOCK for size in tile.shape):
            return None
        layout = shared_layouts.default_layout(tile.shape, tile.dtype, major)
        return Buffer(f"{load.name}_raw", tile.dtype, layout, load.source)

    def produced(self, load: Load, shared: Shared, depth: int) -> SharedLoad:
        buffer = shared.buffer
        landing = buffer.raw or buffer
        for filled in (landing, buffer):
            filled.depth, filled.asynchronous = depth, True
        tma = self.launch.target.tma_load
        box = boxes.for_tma(load.access, self.ranges) if _tma_can_write(landing, load.access) else None
        if tma and box:
            pipeline, atom = Pipeline(landing.name, depth, Filler.TMA), tma
        else:
            pipeline, atom, box = Pipeline(landing.name, depth, Filler.PRODUCER), self.by_threads(), load.access
        if buffer.raw:
            pipeline = Pipeline(load.name, depth, Filler.TRANSPOSER, raw=pipeline)
            self.launch.transposes = True
        return SharedLoad((shared,), pipeline, (box,), atom, **load.at)

    def obstacle(self, values: tuple[Value, ...], around: list[Region]) -> str | None:
        """Why these values cannot be worked out ahead of a load in these regions, if they cannot."""
        loops = {region for region in around if isinstance(region, Loop)}
        for value, writers in self.sources(values).items():
            if not all(self.can_run_early(stmt, value, loops) for stmt in writers):
                what = "a variable" if value.mutable else "a result of the launch itself"
                if value.name:
                    what = f"`{value.name}`, {what}"
                return f"its address depends on {what} from {writers[0].source}"
        return None

    def can_run_early(self, stmt: Stmt, value: Value, loops: set[Loop]) -> bool:
        if value.mutable:  # A scalar that is settled before the load's loops start is as good as a constant.
            is_settled = loops.isdisjoint(self.sources.around[stmt])
            return is_settled and not value.shape and isinstance(stmt, Declare | Assign)
        if isinstance(stmt, Load) and value.shape:  # A table of indices, such as that of pages, is loaded again.
            return value.dtype is i32 and is_pure(stmt, self.stored) and not self.is_promoted(stmt)
        return isinstance(stmt, Region) or is_pure(stmt, self.stored)


def _tma_can_write(buffer: Buffer, box: Box) -> bool:
    """TMA writes swizzled panels, or a few plain rows as one box."""
    if shared_layouts.as_panels(buffer.layout, buffer.dtype):
        return True
    major = boxes.unit_axis(box) or 0
    is_few_rows = box.shape[1 - major] % 8 != 0 and max(box.shape) <= boxes.TMA_BOX
    return is_few_rows and buffer.layout == shared_layouts.plain_layout(box.shape, major)


def _through_registers(load: Load, shared: Shared) -> Block:
    passing = Value(load.name, shared.dtype, shared.shape)
    return [load.but(target=passing), Share(shared, passing, load.name, **load.at)]
