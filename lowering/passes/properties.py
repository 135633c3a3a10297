"""What one pass leaves and later ones need, in the order in which a launch comes by each."""

from collections.abc import Iterator

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.expressions import Value, is_f32_sum, is_op, nodes
from turnout.dsl.ir.statements import (
    Access,
    Assign,
    Block,
    Load,
    Matmul,
    Share,
    Stmt,
    Store,
    Tiles,
    each,
    reads,
    walk,
)
from turnout.lowering.analysis.slices import loaded_tensors
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Fill, Refill, Release, SharedLoad, SyncPoint, Transpose
from turnout.lowering.ir.products import Fetch, Product
from turnout.lowering.ir.sync import AwaitMatmuls, Barrier, Fence
from turnout.lowering.ir.tiles import AwaitStaging, Read, StagedAdd, StagedStore
from turnout.lowering.ir.values import Registers, Shared
from turnout.lowering.ir.work import Role
from turnout.lowering.layouts.tenancies import buffers_of
from turnout.lowering.passes.cleanup.dead_code import live_statements
from turnout.lowering.passes.contracts import holds_if_none, none_left


@holds_if_none("the launch is one loop over work items")
def ONE_LOOP_OF_WORK(launch: Launch) -> Iterator[Stmt]:
    yield from (stmt for n, stmt in enumerate(launch.body) if n > 0 or not isinstance(stmt, Tiles))


@holds_if_none("each product is a statement of its own, as it was traced")
def PRODUCTS_STAND_ALONE(launch: Launch) -> Iterator[Stmt]:
    for stmt in each(Assign, launch.body):
        if is_f32_sum(stmt.value) and any(is_op(node, "mul") for node in nodes(stmt.value)):
            yield stmt


@holds_if_none("every coordinate of an access is an i32")
def NARROW_COORDINATES(launch: Launch) -> Iterator[Stmt]:
    for stmt in walk(launch.body):
        if isinstance(stmt, Access) and any(start.dtype is not i32 for start in stmt.access.origin):
            yield stmt


@holds_if_none("every statement has an effect, or is needed by one that has")
def NO_DEAD_CODE(launch: Launch) -> Iterator[Stmt]:
    live = live_statements(launch.body)
    return (stmt for stmt in walk(launch.body) if stmt not in live)


@holds_if_none("every matmul has an atom")
def ATOMS_SELECTED(launch: Launch) -> Iterator[Stmt]:
    return (stmt for stmt in each(Matmul, launch.body) if not isinstance(stmt, Product))


@holds_if_none("every tile that is shared, or that a matmul takes straight from a load, has a buffer")
def BUFFERS_ASSIGNED(launch: Launch) -> Iterator[Stmt]:
    operands = reads(each(Matmul, launch.body))
    for stmt in walk(launch.body):
        needs_one = [tile for tile in stmt.defines if tile.shared or (isinstance(stmt, Load) and tile in operands)]
        if not all(isinstance(tile, Shared) for tile in needs_one):
            yield stmt


@holds_if_none("shared tiles are read only by matmuls, and by copies into registers")
def READS_ARE_EXPLICIT(launch: Launch) -> Iterator[Stmt]:
    for stmt in walk(launch.body):
        if not isinstance(stmt, Matmul | Read) and any(value.shared for value in stmt.reads):
            yield stmt


@holds_if_none("every tile has a layout")
def LAYOUTS_INFERRED(launch: Launch) -> Iterator[Stmt]:
    for stmt in walk(launch.body):
        if any(value.shape and not isinstance(value, Registers | Shared) for value in stmt.defines):
            yield stmt


@holds_if_none("nothing else in the launch touches a tensor that TMA writes, since nothing would order the two")
def TMA_WRITES_ALONE(launch: Launch) -> Iterator[Stmt]:
    staged = {stmt.tensor_map.tensor for stmt in walk(launch.body) if isinstance(stmt, StagedStore | StagedAdd)}
    for stmt in walk(launch.body):
        touched = {stmt.access.tensor} if isinstance(stmt, Access) else set()
        if not staged.isdisjoint(touched | loaded_tensors([stmt])):
            yield stmt


@holds_if_none("every load that the compute warps copy for themselves is spelled out as cp.async")
def COPIES_PIPELINED(launch: Launch) -> Iterator[Stmt]:
    return (load for load in each(SharedLoad, launch.body) if not load.pipeline.has_barriers)


@holds_if_none("a matmul is left whole only if its atom reads shared memory itself")
def PRODUCTS_EXPANDED(launch: Launch) -> Iterator[Stmt]:
    return (product for product in each(Product, launch.body) if not product.atom.reads_shared)


LOOPS_ARE_FLAT = none_left("no loop has its barriers and refills marked out", SyncPoint, Refill)


@holds_if_none("all work is in roles, and each load is some role's")
def ROLES_ASSIGNED(launch: Launch) -> Iterator[Stmt]:
    yield from (stmt for stmt in launch.body if not isinstance(stmt, Role))
    yield from each(SharedLoad, launch.body)


@holds_if_none("every buffer lies within the block's shared memory, apart from the others that a statement uses")
def MEMORY_ALLOCATED(launch: Launch) -> Iterator[Stmt]:
    for stmt in walk(launch.body):
        buffers = set(buffers_of(stmt))
        for buffer in buffers:
            is_shared = any(buffer.overlaps(other) for other in buffers if other is not buffer)
            if is_shared or buffer.offset % buffer.alignment or buffer.offset + buffer.bytes > launch.shared_bytes:
                yield stmt


def _unordered_reads(body: Block, written_by: type[Stmt], ordered_by: type[Stmt]) -> Iterator[Stmt]:
    """The statements that read what one kind of statement wrote, with none of another kind between the two."""
    pending: set[Value] = set()
    for stmt in walk(body):
        if isinstance(stmt, ordered_by):
            pending.clear()
        elif not pending.isdisjoint(stmt.reads):
            yield stmt
        if isinstance(stmt, written_by):
            pending.update(stmt.writes)


@holds_if_none("a barrier stands between each tn.shared and the reads of it")
def BARRIERS_PLACED(launch: Launch) -> Iterator[Stmt]:
    return (stmt for stmt in _unordered_reads(launch.body, Share, Barrier) if not isinstance(stmt, StagedAdd))


@holds_if_none("a wait stands between each asynchronous product and the reads of its result")
def WAITS_PLACED(launch: Launch) -> Iterator[Stmt]:
    return (stmt for stmt in _unordered_reads(launch.body, Product, AwaitMatmuls) if not isinstance(stmt, Product))


@holds_if_none("a fence stands between each tn.shared and the products that read it by the async proxy")
def FENCES_PLACED(launch: Launch) -> Iterator[Stmt]:
    return (stmt for stmt in _unordered_reads(launch.body, Share, Fence) if isinstance(stmt, Product))


STAGING_EXPANDED = none_left("every store by TMA is spelled out", StagedStore, StagedAdd, AwaitStaging)
BARRIERS_ASSIGNED = none_left("every barrier and release says which threads take part", Barrier, Release)
ADDRESSED = none_left("every access has its byte addresses", Load, Store, Share, Read, Fetch, Fill, Transpose)
WORK_DISTRIBUTED = none_left("the tile scheduler is spelled out", Tiles)
