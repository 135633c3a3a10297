"""Sends a store through shared memory when its tile's layout would write less than a sector at a time.

A wgmma accumulator leaves by stmatrix and TMA. Any other such tile is shared, and read back coalesced.
"""

from collections import Counter

from turnout.dsl.ir.statements import Block, Box, Load, Loop, Share, Stmt, Store, each, transform, walk
from turnout.lowering.analysis.ranges import Facts
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import Buffer, Lift, Read, Registers, Shared, TmaStore
from turnout.lowering.layouts import boxes, matmuls, shared_layouts
from turnout.lowering.layouts.matmuls import GROUP_ROWS

SECTOR_BYTES = 32


def route_stores(launch: Launch) -> None:
    facts = launch.facts()
    accesses = Counter(stmt.access.tensor for stmt in walk(launch.body) if isinstance(stmt, Load | Store))
    accesses.update(box.tensor for lift in each(Lift, launch.body) for box in lift.boxes)
    in_loops = {stmt for loop in each(Loop, launch.body) for stmt in each(Store, loop.body)}
    # Rings that the producer fills keep their memory to the end, so a whole tile would seldom fit beside them.
    has_room = not any(lift.ring.has_barriers for lift in each(Lift, launch.body))

    def routed(stmt: Stmt) -> Block | None:
        if not isinstance(stmt, Store):
            return None
        box, tile = stmt.access, stmt.value
        if not (box.is_dense and isinstance(tile, Registers) and boxes.is_bulk(box, facts)):
            return None
        axis = boxes.unit_axis(box)
        assert axis is not None
        written = launch.threads.contiguous(tile.spreads[axis])
        if written * tile.dtype.bytes >= SECTOR_BYTES or written >= tile.shape[axis]:
            return None
        # Nothing orders a TMA store against the launch's other accesses, so it must be the only one.
        clipped = boxes.for_tma(box, facts)
        # In a loop it first waits for the last trip's, which only a single warpgroup can do with no more barriers.
        repeated = stmt in in_loops
        alone = accesses[box.tensor] == 1 and not stmt.add and not (repeated and launch.groups > 1)
        if clipped and alone and axis == 1 and _suits_tma(launch, box, tile, facts):
            return [_by_tma(launch, stmt, clipped, tile).but(repeated=repeated)]
        return _staged(launch, stmt, tile, axis) if has_room and not repeated else None

    launch.body = transform(launch.body, routed)


def _suits_tma(launch: Launch, box: Box, tile: Registers, facts: Facts) -> bool:
    return (
        tile.dtype.bits == 16
        and matmuls.is_accumulator(launch, tile)
        and tile.counts[1] % 4 == 0  # stmatrix moves 16 columns.
        and all(facts.holds(start >= 0) for start in box.origin)
    )


def _by_tma(launch: Launch, store: Store, box: Box, tile: Registers) -> TmaStore:
    columns = tile.shape[1] // launch.for_product(tile.shape[0]).warps[1]
    span = next(span for span in shared_layouts.PANEL_BYTES if columns * tile.dtype.bytes % span == 0)
    panel = (GROUP_ROWS, span // tile.dtype.bytes)
    # With two slots for each warpgroup, one fills while the other drains. Each store must start at the first.
    slots = 2 if columns // panel[1] % 2 == 0 else 1
    layout = shared_layouts.panels(panel, tile.dtype, 1, span)
    staging = Buffer(f"{box.tensor.name}_staging", tile.dtype, layout, store.source, slots * launch.groups, True)
    tensor_map = boxes.tensor_map(box, GROUP_ROWS, span)
    return TmaStore(tensor_map, staging, boxes.tma_coordinates(launch, box, tensor_map), tile, **store.at)


def _staged(launch: Launch, store: Store, tile: Registers, axis: int) -> Block:
    name = f"{store.access.tensor.name}_staging"
    buffer = Buffer(name, tile.dtype, shared_layouts.default_layout(tile.shape, tile.dtype, axis), store.source)
    shared = Shared(name, tile.dtype, tile.shape, shared=True, buffer=buffer)
    rows = Registers("rows", tile.dtype, tile.shape, spreads=launch.threads.chunks(tile.shape, tile.dtype, axis))
    return [Share(shared, tile, name, **store.at), Read(rows, shared, **store.at), store.but(value=rows)]
