"""Gives loads to a producer warpgroup, with a copy of the scalars, indices and loops that they need.

One thread starts TMA, and all share the cp.async of what TMA cannot move. If 8-bit tiles must be transposed, the last
two warps do that instead: they consume one ring, and fill another.

Each ring has a full and an empty barrier for each slot. Both roles count their way through the slots, and the
counts carry over between work items. Byte and arrival counts follow from the tiles and the warps.
"""

import math
from collections.abc import Callable

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.expressions import ZERO, Expr, Value, apply, as_expr
from turnout.dsl.ir.statements import (
    Assign,
    Block,
    Box,
    Declare,
    Load,
    Matmul,
    Region,
    Stmt,
    Tiles,
    When,
    clone,
    each,
    reads,
    transform,
    walk,
)
from turnout.lowering.analysis.last_reads import met_after
from turnout.lowering.analysis.slices import Sources
from turnout.lowering.ir.launch import TRANSPOSERS, Launch
from turnout.lowering.ir.machine import (
    BLOCK,
    THREAD,
    WARP_INDEX,
    Acquire,
    Await,
    AwaitCopies,
    Bind,
    Buffer,
    Commit,
    Expect,
    Fill,
    Lift,
    Publish,
    Release,
    Ring,
    Role,
    TmaLoad,
    Transpose,
)
from turnout.lowering.layouts import boxes, shared_layouts
from turnout.lowering.passes.cleanup.simplify import without_dead_code
from turnout.lowering.targets.archs import WARPGROUP

SWIZZLE_ROWS = 8  # A box must start where the swizzle's pattern does.


def specialise_warps(launch: Launch) -> None:
    (work,) = launch.body
    assert isinstance(work, Tiles)
    lifts = each(Lift, work.body)
    launch.rings = list(dict.fromkeys(ring for lift in lifts for ring in (lift.ring, lift.ring.raw) if ring))
    per_thread = _released_by_every_thread(work)
    sharing = _sharing(launch, work, per_thread)
    for ring in launch.rings:
        ring.multicast = any(sharing[tile.buffer] for lift in lifts if lift.ring is ring for tile in lift.target)
        readers = launch.schedule.threads if ring in per_thread else launch.groups
        ring.readers = readers * (launch.cluster if ring.multicast else 1)
        ring.writers = {"tma": 1, "copy": launch.producers.count, "transpose": TRANSPOSERS.count}[ring.engine]
    for raw in (ring.raw for ring in launch.rings if ring.raw):
        raw.readers = TRANSPOSERS.count
    if launch.schedule.cluster != (1, 1) and not any(ring.multicast for ring in launch.rings):
        raise launch.refuse(
            f"cluster={launch.schedule.cluster} has nothing to multicast: no matmul operand that TMA loads is the "
            "same, in the same loops, for neighbouring work items"
        )
    roles = [_producer(launch, work, sharing)] if launch.rings else []
    roles += [_transposer(launch, work)] if launch.transposes else []
    launch.body = [*roles, _consumer(launch, work, per_thread)]


def _released_by_every_thread(work: Tiles) -> set[Ring]:
    """One thread can speak for its warpgroup only after a wgmma or a barrier shows that all four warps are done."""
    by_hand = _read_by_hand(work)
    rings = set()
    for region in each(Region, [work]):
        surely_multiplied = reads(stmt for stmt in region.body if isinstance(stmt, Matmul))
        for lift in (stmt for stmt in region.body if isinstance(stmt, Lift)):
            if by_hand.isdisjoint(lift.target):
                is_shown = not surely_multiplied.isdisjoint(lift.target)
            else:
                is_shown = met_after(region.body, lift.target) is not None
            if not is_shown:
                rings.add(lift.ring)
    return rings


def _read_by_hand(work: Tiles) -> set[Value]:
    return {value for stmt in walk(work.body) if not isinstance(stmt, Matmul) for value in stmt.reads}


def _counts(launch: Launch) -> tuple[dict[Ring, Value], Block]:
    counts = {ring: Value(f"{ring.name}_count", i32, mutable=True) for ring in launch.rings}
    return counts, [stmt for count in counts.values() for stmt in (Declare(count), Assign(count, ZERO))]


def _slot(ring: Ring, count: Value) -> Assign:
    return Assign(Value(f"{ring.name}_slot", i32), apply("umod", count, ring.depth) if ring.depth > 1 else ZERO)


def _consumer(launch: Launch, work: Tiles, per_thread: set[Ring]) -> Role:
    (counts, declarations), by_hand = _counts(launch), _read_by_hand(work)

    def waiting(region: Stmt) -> Block | None:
        if not isinstance(region, Region):
            return None
        read = [reads([stmt]) for stmt in region.body]
        releases: dict[int, Block] = {}
        body: Block = []
        for n, stmt in enumerate(region.body):
            if isinstance(stmt, Lift):
                ring, count, at = stmt.ring, counts[stmt.ring], stmt.at
                slot = _slot(ring, count)
                body += [Await(ring, count, **at), slot, Bind(stmt.target, slot.target, **at), Assign(count, count + 1)]
                last = max(m for m, values in enumerate(read) if not values.isdisjoint(stmt.target))
                if ring not in per_thread and not by_hand.isdisjoint(stmt.target):
                    last = max(last, met_after(region.body, stmt.target) or 0)
                releases.setdefault(last, []).append(Release(ring, count - 1, ring in per_thread))
            else:
                body += [stmt, *releases.get(n, ())]
        return [region.but(body=body)]

    return Role(
        "compute",
        range(launch.block_threads)[-launch.schedule.threads :],
        body=declarations + transform([work], waiting),
    )


def _sliced(launch: Launch, work: Tiles, serve: Callable[[Lift, dict[Ring, Value]], Block]) -> Block:
    """What `serve` does for each load, in a copy of as much of the work as that needs."""
    counts, declarations = _counts(launch)

    def needed(stmt: Stmt) -> Block | None:
        if isinstance(stmt, Tiles | When):
            return [stmt.but(body=_deep_ring_first(stmt.body))]
        return None if isinstance(stmt, Assign | Load | Declare | Lift | Region) else []

    body = transform(transform([work], needed), lambda stmt: serve(stmt, counts) if isinstance(stmt, Lift) else None)
    return clone(without_dead_code(declarations + body))


def _producer(launch: Launch, work: Tiles, sharing: dict[Buffer, tuple[int, ...]]) -> Role:
    copies = any(ring.engine == "copy" for ring in launch.rings)

    def loading(lift: Lift, counts: dict[Ring, Value]) -> Block:
        ring, at = lift.ring.raw or lift.ring, lift.at
        count = counts[ring]
        block: Block = [Acquire(ring, count, **at)]
        if ring.engine == "copy":
            block.append(slot := _slot(ring, count))
            for tile, box in zip(lift.target, lift.boxes):
                block.append(Fill(tile.buffer.raw or tile.buffer, slot.target, box, by_producer=True, **at))
            block.append(Publish(ring, count, **at))
        else:
            loads: Block = [Expect(ring, count, sum(math.prod(t.shape) * t.dtype.bytes for t in lift.target))]
            for tile, box in zip(lift.target, lift.boxes):
                loads += _boxes(launch, ring, count, tile.buffer.raw or tile.buffer, box, sharing[tile.buffer])
            loads = [load.but(**at) for load in loads]
            if copies:  # After a wait by one lane, ptxas takes the warp for diverged, and drops its uniform registers.
                block = [When(apply("eq", WARP_INDEX, 0), body=[*block, When(apply("eq", THREAD, 0), body=loads)])]
            else:
                block += loads
        return [*block, Assign(count, count + 1)]

    drain: Block = [Commit(), AwaitCopies(0)] if copies else []
    return Role("produce", range(launch.producers.count if copies else 1), body=_sliced(launch, work, loading) + drain)


def _transposer(launch: Launch, work: Tiles) -> Role:
    def turning(lift: Lift, counts: dict[Ring, Value]) -> Block:
        ring, count, at = lift.ring, counts[lift.ring], lift.at
        if not ring.raw:
            return []
        slot = _slot(ring, count)
        return [
            Await(ring.raw, count, **at),
            Acquire(ring, count, **at),
            slot,
            Transpose(lift.target[0].buffer, slot.target, **at),
            Publish(ring, count, **at),
            Release(ring.raw, count, every_thread=True, **at),
            Assign(count, count + 1),
        ]

    return Role("transpose", range(WARPGROUP)[-TRANSPOSERS.count :], body=_sliced(launch, work, turning))


def _deep_ring_first(body: Block) -> Block:
    """A ring of one slot frees late in the previous item. The next ring need not wait behind it, so it goes first."""
    lifts = [stmt for stmt in body if each(Lift, [stmt])][:2]
    match lifts:
        case [Lift(ring=Ring(depth=1)) as shallow, Lift(ring=Ring(depth=depth)) as deep] if depth > 1:
            body = [stmt for stmt in body if stmt is not shallow]
            body.insert(body.index(deep) + 1, shallow)
    return body


def _sharing(launch: Launch, work: Tiles, per_thread: set[Ring]) -> dict[Buffer, tuple[int, ...]]:
    """For each buffer, the axes of the cluster along which blocks load the same tiles at the same points."""
    sources = Sources(work.body)
    axes = [n for n, size in enumerate(launch.schedule.cluster) if size > 1]
    sharing: dict[Buffer, tuple[int, ...]] = {}

    def varies(values: list[Value]) -> list[int]:
        needed = sources(values)
        return [n for n in axes if work.target[n] in needed]

    # Blocks release each other's slots, so all must meet every ring in step.
    regions = [region for region in each(Region, work.body) if each(Lift, region.body)]
    in_step = not varies([value for region in regions for value in region.reads])
    for lift in each(Lift, work.body):
        for tile, box in zip(lift.target, lift.boxes):
            differs = varies(list(lift.but(boxes=(box,)).reads))
            same = tuple(n for n in axes if n not in differs and n in sharing.get(tile.buffer, axes))
            rows = box.shape[1 - (boxes.unit_axis(box) or 0)]
            divides = rows % (SWIZZLE_ROWS * math.prod(launch.schedule.cluster[n] for n in same)) == 0
            multicasts = lift.ring.engine == "tma" and lift.ring not in per_thread
            sharing[tile.buffer] = same if in_step and divides and multicasts else ()
    return sharing


def _boxes(launch: Launch, ring: Ring, count: Value, buffer: Buffer, box: Box, shared_along: tuple[int, ...]) -> Block:
    """One TMA instruction for each panel, and for each 256 rows. Blocks that share a tile each load some rows."""
    found = shared_layouts.as_panels(buffer.layout, buffer.dtype)
    if found is None:  # Plain rows, in one box.
        rows_map = boxes.tensor_map(box, box.shape[1 - (boxes.unit_axis(box) or 0)])
        return [TmaLoad(ring, count, rows_map, buffer, ZERO, boxes.tma_coordinates(launch, box, rows_map))]
    major, span = found
    part, parts, mask = _multicast(launch, shared_along)
    all_rows, width = box.shape[1 - major], span // buffer.dtype.bytes
    own_rows = all_rows // parts
    rows = max(n for n in range(SWIZZLE_ROWS, boxes.TMA_BOX + 1, SWIZZLE_ROWS) if own_rows % n == 0)
    tensor_map = boxes.tensor_map(box, rows, span)
    block: Block = []
    for column in range(0, box.shape[major], width):
        for first in range(0, own_rows, rows):
            row = part * own_rows + first
            coordinates = list(boxes.tma_coordinates(launch, box, tensor_map))
            coordinates[:2] = coordinates[0] + column, coordinates[1] + row
            offset = row * span + column * all_rows * buffer.dtype.bytes
            block.append(TmaLoad(ring, count, tensor_map, buffer, offset, tuple(coordinates), mask))
    return block


def _multicast(launch: Launch, shared_along: tuple[int, ...]) -> tuple[Expr, int, Expr | None]:
    """This block's number among those that share a tile, how many they are, and the mask of their ranks."""
    down, across = launch.schedule.cluster
    rank = BLOCK % launch.cluster
    if not shared_along:
        return ZERO, 1, None
    if math.prod(launch.schedule.cluster[n] for n in shared_along) == launch.cluster:
        return rank, launch.cluster, as_expr((1 << launch.cluster) - 1)
    if shared_along == (0,):
        return rank % down, down, as_expr((1 << down) - 1) << rank // down * down
    return rank // down, across, as_expr(sum(1 << n * down for n in range(across))) << rank % down
