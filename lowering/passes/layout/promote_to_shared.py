"""Decides which tiles lie in shared memory, in what layout, and by which copy atom they get there.

A load is promoted if a matmul reads it directly, or if the schedule names it. It then takes the first of these ways
that is open to it:

    by a producer, with TMA or else cp.async        if the launch may have one, and the address can be known early
    by the compute warps, with cp.async             if it is a matrix or a vector that moves 16 bytes at a time
    through registers

The other loads of an innermost loop take one of the first two ways too, if they have a depth and that lets them run
ahead. Their slots are an extra, which the launch gives up if it has no room. `prefetch_registers` sees to the rest.
"""

import math
from collections.abc import Callable

import numpy as np

from turnout.dsl.core import Layout, SwizzledLayout
from turnout.dsl.ir.expressions import Expr, Value, rearranged, substitute
from turnout.dsl.ir.statements import Assign, Block, Box, Load, Loop, Region, Share, each, replace_values, transform
from turnout.lowering.analysis.early_addresses import EarlyAddresses
from turnout.lowering.ir.extras import Extra
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Filler, Pipeline, SharedLoad, depth_in_a_loop, stated_depths
from turnout.lowering.ir.values import Buffer, Shared
from turnout.lowering.layouts import boxes, shared_layouts
from turnout.lowering.layouts.transposes import TRANSPOSED_BLOCK
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.layout.late_fills import filled_after
from turnout.lowering.passes.layout.loads_past_breaks import loads_past_breaks
from turnout.lowering.passes.layout.operand_demands import OperandDemands
from turnout.lowering.passes.properties import ATOMS_SELECTED, BUFFERS_ASSIGNED, NARROW_COORDINATES
from turnout.lowering.targets.copy_atoms import CopyAtom
from turnout.lowering.targets.limits import MAX_THREADS, VECTOR_BYTES, WARPGROUP


@contract(needs=[ATOMS_SELECTED, NARROW_COORDINATES], leaves=[BUFFERS_ASSIGNED])
def promote_to_shared(launch: Launch) -> None:
    operands = OperandDemands(launch).widest_panels
    launch.body = loads_past_breaks(
        launch.body, lambda load: depth_in_a_loop(launch.schedule, load.name, load.target in operands) > 1
    )
    promoter = _Promoter(launch)
    body = _each_load(launch.body, [], promoter.needed)
    body = _each_load(body, [], promoter.extra)
    # A rearranged shared tile is only another way to read it, so its statement goes.
    views = {value: substitute(view, promoter.placed) for value, view in promoter.operands.views.items()}
    views = {value: view for value, view in views.items() if isinstance(rearranged(view)[0], Shared)}
    body = transform(body, lambda stmt: [] if isinstance(stmt, Assign) and stmt.target in views else None)
    launch.body = replace_values(body, {**promoter.placed, **views})


def _each_load(block: Block, around: list[Region], rule: Callable[[Load | Share, list[Region]], Block]) -> Block:
    """Replaces each load and each `tn.shared` by what `rule` makes of it, given the regions around it."""
    result: Block = []
    for stmt in block:
        if isinstance(stmt, Region):
            result.append(stmt.but(body=_each_load(stmt.body, [*around, stmt], rule)))
        else:
            result += rule(stmt, around) if isinstance(stmt, Load | Share) else [stmt]
    return result


class _Promoter:
    def __init__(self, launch: Launch) -> None:
        self.launch, self.plan, self.ranges = launch, launch.schedule, launch.ranges()
        self.operands = OperandDemands(launch)
        self.stated_depths = stated_depths(self.plan)
        self.early = EarlyAddresses(launch.body, self.is_promoted)
        self.placed: dict[Value, Expr] = {}
        self.producer_copies = False
        """Whether the producer's threads issue cp.async, for which they need more registers than TMA does."""

    def needed(self, stmt: Load | Share, around: list[Region]) -> Block:
        if isinstance(stmt, Share):
            self.placed[stmt.target] = shared = self.in_a_buffer(stmt, major=None)
            shared.buffer.depth = self.stated_depths.get(stmt.name, 1)
        elif self.is_promoted(stmt):
            return self.promoted(stmt, around)
        return [stmt]

    def extra(self, load: Load | Share, around: list[Region]) -> Block:
        """Gives slots to a load that neither a matmul nor the schedule needs in shared memory, if it gains by them."""
        if not isinstance(load, Load) or not self.would_run_ahead(load, around):
            return [load]
        shared = self.in_a_buffer(load, boxes.unit_axis(load.access))
        by_producer = self.producer_can_reach(around)
        if by_producer:
            gains = self.producer_copies or self.tma_box(load, shared.buffer) is not None
        else:
            gains = isinstance(around[-1], Loop)
        if not (gains and self.is_copyable(load, shared.buffer) and self.launch.takes(Extra.SLOTS)):
            return [load]
        shared.buffer.only_runs_ahead = True
        return self.copied(load, shared, self.depth(load, around), by_producer)

    def would_run_ahead(self, load: Load, around: list[Region]) -> bool:
        loops = [region for region in around if isinstance(region, Loop)]
        if not load.target.shape or self.is_promoted(load) or load.name in self.plan.register_layouts:
            return False
        if self.depth(load, around) == 1 or load.target.name in self.plan.register_layouts:
            return False
        if each(Loop, loops[-1].body) or not self.early.moves_with(load, loops[-1]):
            return False
        return not self.early.is_table(load) and not self.early.obstacle(load, around)

    def is_promoted(self, load: Load) -> bool:
        return self.must_be_shared(load) or (load.name in self.stated_depths and bool(load.target.shape))

    def must_be_shared(self, load: Load) -> bool:
        has_a_layout = load.name in self.plan.layouts and bool(load.target.shape)
        return has_a_layout or load.target in self.operands.widest_panels

    def depth(self, load: Load, around: list[Region]) -> int:
        if any(isinstance(region, Loop) for region in around):
            return depth_in_a_loop(self.plan, load.name, self.must_be_shared(load))
        return self.stated_depths.get(load.name, 1)

    def in_a_buffer(self, stmt: Load | Share, major: int | None) -> Shared:
        """A tile in a buffer of its own. `major` is the axis along which it is contiguous where it comes from."""
        tile = stmt.target
        major = self.operands.majors.get(tile, len(tile.shape) - 1 if major is None else major)
        layout = self.stated_layout(stmt) or self.operands.layout(tile, major)
        return Shared.of(Buffer(stmt.name, tile.dtype, layout, stmt.source), tile.shape)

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
        shared, depth = self.in_a_buffer(load, boxes.unit_axis(load.access)), self.depth(load, around)
        obstacle = self.early.obstacle(load, around)
        by_producer = not obstacle and self.producer_can_reach(around)
        raw = self.raw_buffer(load) if by_producer else None
        must_be_shared = self.must_be_shared(load)
        # A fill is applied in registers, so it would have to be written back.
        is_copyable = self.is_copyable(load, raw or shared.buffer) and (
            load.fill is None or (depth > 1 and not must_be_shared)
        )
        if obstacle and depth > 1 and (is_copyable or load.name in self.stated_depths):
            raise self.launch.refuse(
                f"the schedule gives {load.name!r} a depth of {depth}, but it cannot be loaded ahead: {obstacle}. "
                f"Give it a depth of 1, as in depth={{{load.name!r}: 1, ...: {depth}}}",
                load.source,
            )
        if not is_copyable or (obstacle and not load.access.is_dense):  # Such indices have a layout of their own.
            return self.through_registers(load, shared) if must_be_shared or depth == 1 else [load]
        shared.buffer.raw = raw
        return self.copied(load, shared, depth, by_producer, Filler.IN_PLACE if obstacle else Filler.AHEAD)

    def through_registers(self, load: Load, shared: Shared) -> Block:
        self.placed[load.target] = shared
        passing = Value(load.name, shared.dtype, shared.shape)
        return [load.but(target=passing), Share(shared, passing, load.name, **load.at)]

    def copied(self, load: Load, shared: Shared, depth: int, by_producer: bool, own: Filler = Filler.AHEAD) -> Block:
        """`own` says when the compute warps start the copy, if it is theirs."""
        if by_producer:
            copy = self.produced(load, shared, depth)
        else:
            copy = SharedLoad((shared,), Pipeline(load.name, depth, own), (load.access,), self.by_threads(), **load.at)
        if load.fill is not None:
            shared.buffer.only_runs_ahead = True
            return [copy, *filled_after(load, shared, self.ranges)]
        self.placed[load.target] = shared
        return [copy]

    def by_threads(self) -> CopyAtom:
        atom = self.launch.target.copy_atom("global", "shared", "thread")
        assert atom is not None
        return atom

    def producer_can_reach(self, around: list[Region]) -> bool:
        """Whether there is room for a producer, and it could follow the loops and branches around a load."""
        if not self.launch.may_have_producer or self.plan.threads + WARPGROUP > MAX_THREADS:
            return False
        return self.early.can_follow(around)

    def is_copyable(self, load: Load, buffer: Buffer) -> bool:
        box, major = load.access, boxes.unit_axis(load.access)
        if major is None or self.plan.blocks > 1 or not boxes.is_bulk(box, self.ranges):
            return False
        if load.fill is not None and not box.is_dense:  # Only the threads that copy them know which rows exist.
            return False
        return shared_layouts.run_along(buffer.layout, buffer.dtype, major) * buffer.dtype.bytes == VECTOR_BYTES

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
        tma, box = self.launch.target.tma_load, self.tma_box(load, landing)
        if tma and box:
            pipeline, atom = Pipeline(landing.name, depth, Filler.TMA), tma
        else:
            pipeline, atom, box = Pipeline(landing.name, depth, Filler.PRODUCER), self.by_threads(), load.access
            self.producer_copies = True
        if buffer.raw:
            pipeline = Pipeline(load.name, depth, Filler.TRANSPOSER, raw=pipeline)
            self.launch.transposes = True
        return SharedLoad((shared,), pipeline, (box,), atom, **load.at)

    def tma_box(self, load: Load, landing: Buffer) -> Box | None:
        return boxes.for_tma(load.access, self.ranges) if _tma_can_write(landing, load.access) else None


def _tma_can_write(buffer: Buffer, box: Box) -> bool:
    """TMA writes swizzled panels, or a few plain rows as one box."""
    if shared_layouts.as_panels(buffer.layout, buffer.dtype):
        return True
    major = boxes.unit_axis(box) or 0
    is_few_rows = math.prod(box.shape) // box.shape[major] % 8 != 0 and max(box.shape) <= boxes.TMA_BOX
    return is_few_rows and buffer.layout == shared_layouts.plain_layout(box.shape, major)
