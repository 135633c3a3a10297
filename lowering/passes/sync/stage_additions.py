"""Has TMA add a wgmma's f32 result to a tensor, from shared memory, so that no warp waits on atomics.

Each warpgroup stages its own part, and waits only when it next needs the buffer. Nothing orders TMA against the
launch's other accesses to the tensor, so there must be none. Where memory is short, threads add for themselves.
"""

import itertools
import math

from turnout.dsl.dtypes import f32
from turnout.dsl.ir.expressions import Expr
from turnout.dsl.ir.statements import Block, Box, Load, Share, Store, Tensor, each, transform, walk
from turnout.lowering.analysis.ranges import Facts
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import AwaitStaging, Buffer, Fill, Shared, TmaAdd, TmaLoad
from turnout.lowering.layouts import boxes, matmuls, shared_layouts
from turnout.lowering.passes.sync.allocate_shared import fits


def stage_additions(launch: Launch) -> None:
    facts, statements = launch.facts(), list(walk(launch.body))
    read = {stmt.access.tensor for stmt in statements if isinstance(stmt, Load)}
    read |= {fill.box.tensor for fill in each(Fill, statements)}
    read |= {load.tensor_map.tensor for load in each(TmaLoad, statements)}
    stores: dict[Tensor, list[Store]] = {}
    for store in each(Store, launch.body):
        stores.setdefault(store.access.tensor, []).append(store)
    for tensor, group in stores.items():
        clipped = {store: box for store in group if (box := _for_tma(launch, store, facts))}
        kinds = {(box.shape, box.dimensions) for box in clipped.values()}
        if tensor in read or len(clipped) < len(group) or len(kinds) > 1:
            continue
        buffer = _buffer(launch, group[0])
        staged = {store: _staged(launch, store, box, buffer) for store, box in clipped.items()}
        if fits(launch, body := transform(launch.body, staged.get)):  # type: ignore[arg-type]
            launch.body = body


def _for_tma(launch: Launch, store: Store, facts: Facts) -> Box | None:
    box = store.access
    suits = store.add and box.tensor.dtype is f32 and matmuls.is_accumulator(launch, store.value)
    return boxes.for_tma(box, facts) if suits and all(facts.holds(start >= 0) for start in box.origin) else None


def _part(launch: Launch, box: Box) -> tuple[int, int]:
    """The shape of each block that a warpgroup holds."""
    return matmuls.GROUP_ROWS, box.shape[1] // launch.for_product(box.shape[0]).warps[1]


def _buffer(launch: Launch, store: Store) -> Buffer:
    box, major = store.access, boxes.unit_axis(store.access) or 0
    span = math.gcd(shared_layouts.PANEL_BYTES[0], _part(launch, box)[major] * f32.bytes)
    layout = shared_layouts.panels(box.shape, f32, major, span)
    return Buffer(f"{box.tensor.name}_staging", f32, layout, store.source, asynchronous=True)


def _staged(launch: Launch, store: Store, box: Box, buffer: Buffer) -> Block:
    major, span = shared_layouts.as_panels(buffer.layout, f32) or (0, 0)
    part, corner = _part(launch, box), matmuls.group_corner(launch, box.shape)
    tensor_map = boxes.tensor_map(box, part[1 - major], span)
    origin, width = boxes.tma_coordinates(launch, box, tensor_map), tensor_map.box[0]
    repeats = range(0, box.shape[0], 16 * launch.for_product(box.shape[0]).warps[0])
    placed: list[tuple[Expr, tuple[Expr, ...]]] = []
    for repeat, panel in itertools.product(repeats, range(0, part[major], width)):
        at = corner[0] + repeat, corner[1]
        along, row = at[major] + panel, at[1 - major]
        offset = along * (box.shape[1 - major] * f32.bytes) + row * span
        placed.append((offset, (origin[0] + along, origin[1] + row, *origin[2:])))
    tile = Shared(buffer.name, f32, box.shape, shared=True, buffer=buffer)
    share = Share(tile, store.value, buffer.name, **store.at)
    return [AwaitStaging(**store.at), share, TmaAdd(tensor_map, tile, tuple(placed), **store.at)]
