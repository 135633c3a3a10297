"""Has TMA add an f32 accumulator to a tensor, from shared memory, so that no warp waits on atomics.

Each warpgroup stages its own part, and waits only when it next needs the buffer. Nothing orders TMA against the
launch's other accesses to the tensor, so there must be none. Where memory is short, threads add for themselves.
"""

import itertools
import math

from turnout.dsl.dtypes import f32
from turnout.dsl.ir.statements import Block, Box, Share, Stmt, Store, Tensor, each, transform
from turnout.lowering.analysis.ranges import RangeAnalysis
from turnout.lowering.analysis.slices import loaded_tensors
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.tiles import AwaitStaging, StagedAdd, StagedBox
from turnout.lowering.ir.values import Buffer, Shared
from turnout.lowering.layouts import boxes, matmuls, shared_layouts
from turnout.lowering.layouts.allocation import plan_memory
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.properties import LAYOUTS_INFERRED, ROLES_ASSIGNED, TMA_WRITES_ALONE
from turnout.lowering.targets.mma_atoms import GROUP_ROWS, WARP_ROWS


@contract(needs=[ROLES_ASSIGNED, LAYOUTS_INFERRED], leaves=[TMA_WRITES_ALONE])
def stage_additions(launch: Launch) -> None:
    stores: dict[Tensor, list[Store]] = {}
    for store in each(Store, launch.body):
        stores.setdefault(store.access.tensor, []).append(store)
    ranges, loaded = launch.ranges(), loaded_tensors(launch.body)
    for tensor, group in stores.items():
        if tensor not in loaded:
            _stage_if_all_can_be(launch, group, ranges)


def _stage_if_all_can_be(launch: Launch, stores: list[Store], ranges: RangeAnalysis) -> None:
    """They are all the stores to one tensor, and would share a buffer."""
    clipped = {store: box for store in stores if (box := _for_tma(launch, store, ranges))}
    kinds = {(box.shape, box.dimensions) for box in clipped.values()}
    if len(clipped) < len(stores) or len(kinds) > 1:
        return
    buffer = _buffer(launch, stores[0])
    staged: dict[Stmt, Block] = {store: _staged(launch, store, box, buffer) for store, box in clipped.items()}
    body = transform(launch.body, staged.get)
    plan = plan_memory(launch, body)
    if plan.size <= launch.shared_limit and not plan.stops_the_producer:
        launch.body = body


def _for_tma(launch: Launch, store: Store, ranges: RangeAnalysis) -> Box | None:
    suits = store.add and store.value.dtype is f32 and matmuls.lies_in_their_blocks(launch, store.value)
    return boxes.for_tma_store(store.access, ranges) if suits and launch.target.tma_store else None


def _part(launch: Launch, box: Box) -> tuple[int, int]:
    """The shape of each block that a warpgroup holds."""
    return GROUP_ROWS, box.shape[1] // launch.for_product(box.shape[0]).warps[1]


def _buffer(launch: Launch, store: Store) -> Buffer:
    box, major = store.access, boxes.unit_axis(store.access) or 0
    span = math.gcd(shared_layouts.PANEL_BYTES[0], _part(launch, box)[major] * f32.bytes)
    layout = shared_layouts.panels(box.shape, f32, major, span)
    return Buffer(f"{box.tensor.name}_staging", f32, layout, store.source, asynchronous=True)


def _staged(launch: Launch, store: Store, box: Box, buffer: Buffer) -> Block:
    panels = shared_layouts.as_panels(buffer.layout, f32)
    assert panels is not None
    major, span = panels
    part = _part(launch, box)
    group_row, group_column = matmuls.group_corner(launch, box.shape)
    tensor_map = boxes.tensor_map(box, part[1 - major], span)
    first_along, first_across, *others = boxes.tma_coordinates(launch, box, tensor_map)
    rows = range(0, box.shape[0], WARP_ROWS * launch.for_product(box.shape[0]).warps[0])
    staged = []
    for row, panel in itertools.product(rows, range(0, part[major], tensor_map.box[0])):
        corner = group_row + row, group_column
        along, across = corner[major] + panel, corner[1 - major]  # along a panel's rows, and across them
        offset = along * (box.shape[1 - major] * f32.bytes) + across * span
        staged.append(StagedBox(offset, (first_along + along, first_across + across, *others)))
    tile = Shared.of(buffer, box.shape)
    share = Share(tile, store.value, buffer.name, **store.at)
    return [AwaitStaging(**store.at), share, StagedAdd(tensor_map, tile, tuple(staged), **store.at)]
