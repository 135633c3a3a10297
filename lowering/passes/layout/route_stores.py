"""Sends a store through shared memory where its tile's layout would write less than a sector at a time.

A 16-bit accumulator that lies in whole warpgroups leaves by stmatrix and TMA. Any other such tile is put in shared
memory, and read back in a layout that coalesces.
"""

import math
from collections import Counter

from turnout.dsl.ir.expressions import Expr, Value, substitute, values_in
from turnout.dsl.ir.statements import Access, Block, Loop, Share, Stmt, Store, each, transform
from turnout.lowering.analysis.ranges import RangeAnalysis
from turnout.lowering.analysis.slices import loaded_tensors
from turnout.lowering.ir.extras import Extra
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import SharedLoad
from turnout.lowering.ir.tiles import Read, StagedStore
from turnout.lowering.ir.values import Buffer, Registers, Shared, counts_of, layouts_of
from turnout.lowering.layouts import boxes, matmuls, shared_layouts
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.layout.exchanges import put_in_shared, read_back
from turnout.lowering.passes.properties import LAYOUTS_INFERRED, NARROW_COORDINATES, TMA_WRITES_ALONE
from turnout.lowering.targets.limits import WORD_BYTES
from turnout.lowering.targets.mma_atoms import GROUP_ROWS

SECTOR_BYTES = 32


@contract(needs=[LAYOUTS_INFERRED, NARROW_COORDINATES], leaves=[TMA_WRITES_ALONE])
def route_stores(launch: Launch) -> None:
    ranges = launch.ranges()
    loaded = loaded_tensors(launch.body)
    accesses = Counter(stmt.access.tensor for stmt in each(Access, launch.body))
    in_loops = {stmt for loop in each(Loop, launch.body) for stmt in each(Store, loop.body)}
    # A whole tile seldom fits beside a producer's slots. It can take theirs only if no other work item follows.
    has_producer = any(load.pipeline.has_barriers for load in each(SharedLoad, launch.body))
    has_room = not (has_producer and launch.schedule.persistent)

    def routed(stmt: Stmt) -> Block | None:
        if not (isinstance(stmt, Store) and _writes_parts_of_sectors(launch, stmt, ranges)):
            return None
        tensor, repeated = stmt.access.tensor, stmt in in_loops
        # Nothing orders a TMA store against the launch's other accesses, so it must be the only one.
        is_alone = accesses[tensor] == 1 and tensor not in loaded and not stmt.add
        # In a loop it first waits for the last trip's, which only a single warpgroup can do with no more barriers.
        can_repeat = not repeated or launch.groups == 1
        if is_alone and can_repeat and (by_tma := _by_tma(launch, stmt, ranges)):
            return [by_tma.but(repeated=repeated)] if launch.takes(Extra.STAGING) else None
        # In a loop, the barriers of each trip pay only where a thread would store parts of words.
        is_worth_it = not repeated or _stores_parts_of_words(stmt)
        return _coalesced(launch, stmt) if has_room and is_worth_it and launch.takes(Extra.STAGING) else None

    launch.body = transform(launch.body, routed)


def _writes_parts_of_sectors(launch: Launch, store: Store, ranges: RangeAnalysis) -> bool:
    box, tile = store.access, store.value
    axis = boxes.unit_axis(box)
    if axis is None or len(box.shape) != 2 or not isinstance(tile, Registers):
        return False
    if not boxes.is_bulk(box, ranges) or box.inside.shape or (store.add and not box.is_dense):
        return False
    written = launch.threads.contiguous(tile.axis_layouts[axis])
    return written * tile.dtype.bytes < SECTOR_BYTES and written < tile.shape[axis]


def _stores_parts_of_words(store: Store) -> bool:
    """As with a transposed accumulator of 16 bits, whose neighbours in memory lie in different threads."""
    run = layouts_of(store.value)[boxes.unit_axis(store.access) or 0].run
    return run == 1 and store.value.dtype.bytes < WORD_BYTES


def _by_tma(launch: Launch, store: Store, ranges: RangeAnalysis) -> StagedStore | None:
    tile, box = store.value, boxes.for_tma_store(store.access, ranges)
    atom = launch.target.copy_atom("registers", "shared", "warp", tile.dtype.bits)
    if not (launch.target.tma_store and atom and box and boxes.unit_axis(box) == 1):
        return None
    if not (tile.dtype.is_narrow and tile.dtype.bits == 16):
        return None
    if not matmuls.lies_in_warpgroups(launch, tile) or counts_of(tile)[1] % 4:  # stmatrix moves 16 columns.
        return None
    columns = tile.shape[1] // launch.for_product(tile.shape[0]).warps[1]
    span = math.gcd(shared_layouts.PANEL_BYTES[0], columns * tile.dtype.bytes)
    width = span // tile.dtype.bytes
    # With two slots for each warpgroup, one fills while the other drains. Narrow panels get more in the same bytes.
    slots = min(2 * shared_layouts.PANEL_BYTES[0] // span, columns // width)
    layout = shared_layouts.panels((GROUP_ROWS, width), tile.dtype, 1, span)
    name = f"{box.tensor.name}_staging"
    staging = Buffer(name, tile.dtype, layout, store.source, depth=slots * launch.groups, asynchronous=True)
    tensor_map = boxes.tensor_map(box, GROUP_ROWS, span)
    return StagedStore(atom, tensor_map, staging, boxes.tma_coordinates(launch, box, tensor_map), tile, **store.at)


def _coalesced(launch: Launch, store: Store) -> Block:
    tile, axis = store.value, boxes.unit_axis(store.access) or 0
    name = f"{store.access.tensor.name}_staging"
    layout = shared_layouts.default_layout(tile.shape, tile.dtype, axis)
    shared = Shared.of(Buffer(name, tile.dtype, layout, store.source), tile.shape)
    rows = Registers("rows", tile.dtype, tile.shape, axis_layouts=launch.threads.chunks(tile.shape, tile.dtype, axis))
    block: Block = [Share(shared, tile, name, **store.at)]
    # The indices of scattered rows go the same way, behind the same barrier.
    reading: Block = [Read(rows, shared, **store.at)]
    moved: dict[Value, Expr] = {}
    for index in dict.fromkeys(value for start in store.access.origin for value in values_in(start) if value.shape):
        layouts = launch.threads.projected(rows.axis_layouts, index.shape)
        moved[index] = copy = Registers(index.name, index.dtype, index.shape, axis_layouts=layouts)
        reading += read_back(copy, put_in_shared(index, store, block), store)
    box = store.access.map(lambda expr: substitute(expr, moved))
    return [*block, *reading, store.but(access=box, value=rows)]
