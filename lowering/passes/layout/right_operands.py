"""For `select_atoms`: puts a right operand that the kernel computes in shared memory, if it must pass through there.

wgmma reads a right operand from nowhere else. mma.sync takes one from registers, so each thread can compute just what
it needs. That fails for one that is made from a product's result, which other threads hold.
"""

from turnout.dsl.ir.expressions import Expr, Value, is_op, rearranged, substitute
from turnout.dsl.ir.statements import Assign, Block, Load, Region, Share, Stmt, each, reads, transform, walk, writes
from turnout.lowering.analysis.slices import Sources
from turnout.lowering.ir.products import Product
from turnout.lowering.passes.cleanup.dead_code import without_dead_code


def share_right_operands(body: Block) -> Block:
    views, sources = _views(body), Sources(body)
    in_shared = writes(each(Load, body)) | writes(each(Share, body))
    results = writes(each(Product, body))
    copies: dict[Value, Value] = {}
    changed: dict[Stmt, Block] = {}
    for product in each(Product, body):
        view = substitute(product.b, views)
        tile = rearranged(view)[0]
        assert isinstance(tile, Value)
        if tile in in_shared or not (product.atom.reads_shared or results & sources([tile]).keys()):
            continue
        copies.setdefault(tile, Value(f"{tile.name or 'right'}_shared", tile.dtype, tile.shape, shared=True))
        changed[product] = [product.but(b=substitute(view, {tile: copies[tile]}))]
    if not changed:
        return body
    return without_dead_code(transform(transform(body, changed.get), lambda stmt: _with_shares(stmt, copies)))


def _views(body: Block) -> dict[Value, Expr]:
    """Each transposed matrix, in terms of the one that it starts from. That is shared, and then read across."""
    views: dict[Value, Expr] = {}
    for stmt in each(Assign, body):
        if is_op(stmt.value, "rearrange") and stmt.target.shape == stmt.value.shape:
            tile = rearranged(stmt.value)[0]
            is_fixed = isinstance(tile, Value) and not (tile.mutable or stmt.target.mutable)
            if is_fixed:
                views[stmt.target] = substitute(stmt.value, views)
    return views


def _with_shares(region: Stmt, copies: dict[Value, Value]) -> Block | None:
    """A tile is shared in the block that makes it, so not again in each trip of a loop that only reads it."""
    if not isinstance(region, Region):
        return None
    body = list(region.body)
    for tile in [value for stmt in region.body for value in stmt.defines if value in copies]:
        copy = copies[tile]
        first_reader = next(stmt for stmt in body if copy in reads(walk([stmt])))
        body.insert(body.index(first_reader), Share(copy, tile, copy.name, **first_reader.at))
    return [region.but(body=body)]
