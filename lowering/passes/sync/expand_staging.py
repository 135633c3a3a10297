"""Spells out how each warpgroup hands its part of a tile to TMA, through shared memory.

    wait until TMA has read what the slot held;  barrier;  write the slot;  fence;  barrier;  one thread starts TMA

A store goes one panel at a time. With several slots, one is written while TMA reads the others.

A signal, or an atomic that orders memory, publishes all that its work item has stored. So TMA must have finished by
the barrier before it.
"""

import itertools
from collections.abc import Iterable, Iterator

from turnout.dsl.dtypes import boolean
from turnout.dsl.ir.expressions import Value, apply
from turnout.dsl.ir.statements import Assign, Block, Region, Stmt, Wait, When, each, orders_memory, transform, walk
from turnout.lowering.ir.accesses import StagePanel, TmaStore
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.sync import AwaitStores, Barrier, CommitStores, Fence, group_barrier
from turnout.lowering.ir.tiles import AwaitStaging, StagedAdd, StagedStore
from turnout.lowering.ir.values import GROUP, SHARED_BASE, THREAD
from turnout.lowering.layouts import matmuls
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.properties import MEMORY_ALLOCATED, STAGING_EXPANDED, TMA_WRITES_ALONE, WAITS_PLACED
from turnout.lowering.targets.limits import WARPGROUP
from turnout.lowering.targets.mma_atoms import WARP_ROWS


@contract(needs=[MEMORY_ALLOCATED, WAITS_PLACED, TMA_WRITES_ALONE], leaves=[STAGING_EXPANDED])
def expand_staging(launch: Launch) -> None:
    staged = [stmt for stmt in walk(launch.body) if isinstance(stmt, StagedStore | StagedAdd)]
    if not staged:
        return
    is_leader = Value("is_leader", boolean)

    publishing = set(_barriers_before_releases(launch))

    def expanded(stmt: Stmt) -> Block | None:
        match stmt:
            case Barrier() if stmt in publishing:
                block: Block = [AwaitStores(0, written=True), stmt]
            case AwaitStaging():
                block = _await_slot(is_leader, pending=0)
            case StagedAdd():
                block = _addition(stmt, is_leader)
            case StagedStore():
                block = _store(launch, stmt, is_leader)
            case _:
                return None
        return transform(block, lambda part: [part.but(**stmt.at)])

    elect = Assign(is_leader, apply("eq", THREAD % WARPGROUP, 0))
    # A block must not leave while TMA still reads its shared memory.
    drain = AwaitStores(0, source=staged[-1].source)
    launch.set_compute([elect, *transform(launch.compute.body, expanded), drain])


def _barriers_before_releases(launch: Launch) -> Iterator[Stmt]:
    for region in each(Region, launch.body):
        for n, stmt in enumerate(region.body):
            if orders_memory(stmt) and not isinstance(stmt, Wait):
                yield next(before for before in reversed(region.body[:n]) if isinstance(before, Barrier))


def _await_slot(is_leader: Value, pending: int) -> Block:
    """Only the thread that started the stores can wait for them. The barrier passes that on."""
    return [When(is_leader, body=[AwaitStores(pending)]), group_barrier()]


def _hand_over(is_leader: Value, stores: Iterable[TmaStore]) -> Block:
    return [Fence(), group_barrier(), When(is_leader, body=[*stores, CommitStores()])]


def _addition(stmt: StagedAdd, is_leader: Value) -> Block:
    start = SHARED_BASE + stmt.tile.buffer.offset
    stores = [TmaStore(stmt.tensor_map, start + box.offset, box.coordinates, add=True) for box in stmt.boxes]
    return _hand_over(is_leader, stores)


def _store(launch: Launch, stmt: StagedStore, is_leader: Value) -> Block:
    buffer, tile = stmt.buffer, stmt.value
    slots = buffer.depth // launch.groups
    start = SHARED_BASE + buffer.offset + GROUP * (slots * buffer.slot_bytes)
    down, across = launch.for_product(tile.shape[0]).warps
    group_row, group_column = matmuls.group_corner(launch, tile.shape)
    first_column, first_row, *others = stmt.coordinates
    rows = range(0, tile.shape[0], WARP_ROWS * down)
    columns = range(0, tile.shape[1] // across, stmt.tensor_map.box[0])

    block: Block = [AwaitStores(0, written=True)] if stmt.repeated else []
    # Each store starts at the first slot. If the last one did not end at the last, that may be its newest.
    goes_round = len(rows) * len(columns) % slots == 0
    for panel, (row, column) in enumerate(itertools.product(rows, columns)):
        corner = (first_column + group_column + column, first_row + group_row + row, *others)
        address = start + panel % slots * buffer.slot_bytes
        if goes_round or panel >= slots:
            block += _await_slot(is_leader, pending=slots - 1)
        elif panel == 0:
            block += _await_slot(is_leader, pending=0)
        block.append(StagePanel(buffer, start, slots, tile, panel, stmt.atom))
        block += _hand_over(is_leader, [TmaStore(stmt.tensor_map, address, corner)])
    return block
