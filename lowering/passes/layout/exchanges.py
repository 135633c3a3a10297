"""For the passes that move elements between threads: the way through shared memory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from turnout.dsl.core import SwizzledLayout
from turnout.dsl.dtypes import boolean, i32
from turnout.dsl.ir.expressions import Expr, Value, apply, cast, const, substitute
from turnout.dsl.ir.statements import Assign, Block, Loop, Region, Share, Stmt, walk, writes
from turnout.lowering.ir.tiles import Exchange, Read, ReadAt
from turnout.lowering.ir.values import Buffer, Shared
from turnout.lowering.layouts import shared_layouts


def through_shared(
    name: str, given: Sequence[Value], taken: Sequence[Value], stmt: Stmt, layout: SwizzledLayout | None = None
) -> Block:
    """Each tile of `taken` gets the elements of one of `given`. All are written first, so one barrier serves."""
    tiles = []
    for tile in given:
        plain = shared_layouts.plain_layout(tile.shape, len(tile.shape) - 1)
        buffer = Buffer(name, tile.dtype, plain if layout is None else layout, stmt.source)
        tiles.append(Shared.of(buffer, tile.shape))
    shares = [Share(shared, tile, name, **stmt.at) for shared, tile in zip(tiles, given)]
    return [*shares, *(Read(tile, shared, **stmt.at) for shared, tile in zip(tiles, taken))]


def put_in_shared(tile: Expr, stmt: Stmt, block: Block) -> Shared:
    """Adds the statements that write a register tile to a buffer of its own. A boolean takes a byte."""
    assert isinstance(tile, Value)
    if tile.dtype is boolean:
        stored = replace(tile, dtype=boolean.stored_as, mutable=False)
        block.append(Assign(stored, apply("where", tile, const(1, stored.dtype), 0), **stmt.at))
        tile = stored
    major = max((axis for axis, size in enumerate(tile.shape) if size > 1), default=0)
    layout = shared_layouts.default_layout(tile.shape, tile.dtype, major)
    shared = Shared.of(Buffer(f"{tile.name or 'tile'}_exchange", tile.dtype, layout, stmt.source), tile.shape)
    block.append(Share(shared, tile, shared.name, **stmt.at))
    return shared


def read_back(target: Value, shared: Shared, stmt: Stmt, indices: Sequence[Expr | int] | None = None) -> Block:
    """The statements that fill a register tile from such a buffer: with all of it, or with what is at `indices`."""
    stored = replace(target, dtype=shared.dtype) if target.dtype is boolean else target
    read = Read(stored, shared, **stmt.at) if indices is None else ReadAt(stored, shared, tuple(indices), **stmt.at)
    if stored is target:
        return [read]
    return [read, Assign(target, apply("ne", cast(stored, i32), 0), **stmt.at)]


def with_exchanges(block: Block, needed: Mapping[Stmt, list[Exchange]], done: frozenset[Stmt] = frozenset()) -> Block:
    """Puts each exchange before the statement that needs it, or before a loop around it that leaves its tile alone."""
    if not needed:
        return block
    result: Block = []
    for stmt in block:
        own = needed.get(stmt, [])
        if isinstance(stmt, Loop):
            inside = [exchange for inner in walk(stmt.body) for exchange in needed.get(inner, ())]
            changing = writes(stmt.body)
            own = [exchange for exchange in inside if exchange.value not in changing]
        result += [exchange.but(stage=stmt.stage) for exchange in own if exchange not in done]
        if isinstance(stmt, Region):
            result.append(stmt.but(body=with_exchanges(stmt.body, needed, done.union(own))))
        else:
            result.append(_reading_copies(stmt, own))
    return result


def _reading_copies(stmt: Stmt, exchanges: list[Exchange]) -> Stmt:
    if not exchanges:
        return stmt
    if any(exchange.field for exchange in exchanges):
        return stmt.but(**{str(exchange.field): exchange.target for exchange in exchanges})
    copies: dict[Value, Expr] = {value: exchange.target for exchange in exchanges for value in exchange.reads}
    return stmt.map(lambda expr: substitute(expr, copies))
