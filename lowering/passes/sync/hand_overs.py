"""For `allocate_shared`: spells out how bytes pass from one buffer to another, where either is asynchronous.

The compute warps first wait for whatever of theirs may still use the bytes: wgmma, TMA's stores, cp.async. If they
write the new buffer themselves, a barrier follows. If a producer fills it, the two meet at a gate, which is a pipeline
with one slot and no buffer:

    producer:   Publish                     Acquire   ... fills ...
    compute:              Await   Release
"""

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.expressions import ZERO, Value
from turnout.dsl.ir.statements import Assign, Block, Declare, Region, Stmt, Tiles, each, reads
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Acquire, Await, Fill, Publish, Release
from turnout.lowering.ir.products import Product
from turnout.lowering.ir.sync import AwaitCopies, AwaitMatmuls, AwaitStores, Barrier
from turnout.lowering.ir.tiles import StagedAdd, StagedStore
from turnout.lowering.ir.values import Buffer, Shared
from turnout.lowering.ir.work import Role
from turnout.lowering.layouts.allocation import HandOver


def hand_over(launch: Launch, hand_overs: list[HandOver]) -> None:
    roles = each(Role, launch.body)
    producer, compute = roles[0], roles[-1]
    producers_item = each(Tiles, producer.body)[0].body
    added: dict[Stmt, Block] = {}  # by the statement that they precede
    counts: dict[Role, Block] = {role: [] for role in roles}

    def new_count(role: Role, name: str) -> Value:
        count = Value(f"{name}_count", i32, mutable=True)
        counts[role] += [Declare(count), Assign(count, ZERO)]
        return count

    for change in hand_overs:
        tenancy, gate, at = change.tenancy, change.gate, {"source": change.buffer.source}
        block = _finish_with(change.previous, compute.body)
        if gate is None:
            block.append(Barrier())
        else:
            gate.writers, gate.readers = len(producer.threads), len(compute.threads)
            launch.pipelines.append(gate)
            count = new_count(producer, gate.name)
            asking = [Publish(gate, count), Assign(count, count + 1), Acquire(gate, count)]
            added.setdefault(producers_item[tenancy.filled_at], []).extend(stmt.but(**at) for stmt in asking)
            count = new_count(compute, gate.name)
            block += [Await(gate, count), Release(gate, count, every_thread=True), Assign(count, count + 1)]
        added.setdefault(tenancy.opens_at, []).extend(stmt.but(**at) for stmt in block)
    launch.body = [role.but(body=counts[role] + _inserted(role.body, added)) for role in roles]


def _finish_with(buffers: set[Buffer], body: Block) -> Block:
    """The waits after which nothing that a thread has started still uses these buffers."""
    operands = reads(product for product in each(Product, body) if product.atom.asynchronous)
    staging = {store.buffer for store in each(StagedStore, body)} | {add.tile.buffer for add in each(StagedAdd, body)}
    waits: list[tuple[Stmt, set[Buffer]]] = [
        (AwaitMatmuls(0), {tile.buffer for tile in operands if isinstance(tile, Shared)}),
        (AwaitStores(0), staging),
        (AwaitCopies(0), {fill.buffer for fill in each(Fill, body)}),
    ]
    return [wait for wait, used in waits if not used.isdisjoint(buffers)]


def _inserted(block: Block, added: dict[Stmt, Block]) -> Block:
    result: Block = []
    for stmt in block:
        result += added.get(stmt, ())
        result.append(stmt.but(body=_inserted(stmt.body, added)) if isinstance(stmt, Region) else stmt)
    return result
