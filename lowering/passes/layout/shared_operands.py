"""For `select_atoms`: makes the copies of operands that a product needs in shared memory.

A right operand that the kernel computes goes there where that is its best way. wgmma reads one from nowhere else.
mma.sync takes one from registers, so each warp can compute what it needs, with no barrier. But warps that stand one
below the other need the same columns, and would all repeat that work. And an operand that is made from a product's
result is in other threads to begin with.

An atom that reads only along k needs a copy of a tile for each way in which it is read, on either side.
"""

from collections.abc import Collection

from turnout.dsl.ir.expressions import Expr, Value, rearranged, substitute
from turnout.dsl.ir.statements import Block, Load, Region, Share, Stmt, each, reads, transform, walk, writes
from turnout.lowering.analysis.slices import Sources
from turnout.lowering.analysis.transposed import transposes_in
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.products import Product
from turnout.lowering.layouts import matmuls
from turnout.lowering.passes.cleanup.dead_code import without_dead_code

MOST_COPIES = 2  # With more warps to repeat it, even one multiplication costs more than sharing its result.


def share_right_operands(launch: Launch) -> Block:
    body = launch.body
    views, sources = transposes_in(body), Sources(body)
    in_shared = writes(each(Load, body)) | writes(each(Share, body))
    results = writes(each(Product, body))
    copies: dict[Expr, tuple[Value, Value]] = {}
    changed: dict[Stmt, Block] = {}
    for product in each(Product, body):
        view = substitute(product.b, views)
        tile = rearranged(view)[0]
        assert isinstance(tile, Value)
        if tile in in_shared:
            continue
        warps_down = launch.for_product(product.target.shape[0]).warps[0]
        is_free = results.isdisjoint(sources([tile]))
        if not product.atom.reads_shared and warps_down <= MOST_COPIES and is_free:
            continue
        fresh = Value(f"{tile.name or 'right'}_shared", tile.dtype, tile.shape, shared=True)
        _, copy = copies.setdefault(view if product.atom.k_major_only else tile, (tile, fresh))
        changed[product] = [product.but(b=substitute(view, {tile: copy}))]
    return _with_copies(body, changed, copies.values())


def copy_crossed_operands(launch: Launch) -> Block:
    """A loaded or shared tile lies as its first product needs it. A product that needs it the other way gets a copy."""
    body = launch.body
    views = transposes_in(body)
    in_shared = writes(each(Load, body)) | writes(each(Share, body))
    k_axes: dict[Expr, int | None] = {}
    copies: dict[Expr, tuple[Value, Value]] = {}
    changed: dict[Stmt, Block] = {}
    for product in each(Product, body):
        crossed: dict[str, Expr] = {}
        for side, operand in matmuls.operands(product).items():
            view = substitute(operand, views)
            tile, axes = rearranged(view)
            assert isinstance(tile, Value)
            if tile not in in_shared or matmuls.may_lie_across_k(launch, product, side):
                continue
            k_axis = axes[1 if side == "A" else 0]
            if k_axes.setdefault(tile, k_axis) != k_axis:
                fresh = Value(f"{tile.name or 'tile'}_crossed", tile.dtype, tile.shape, shared=True)
                _, copy = copies.setdefault(tile, (tile, fresh))
                crossed[side.lower()] = substitute(view, {tile: copy})
        if crossed:
            changed[product] = [product.but(**crossed)]
    return _with_copies(body, changed, copies.values())


def _with_copies(body: Block, changed: dict[Stmt, Block], copies: Collection[tuple[Value, Value]]) -> Block:
    if not changed:
        return body
    body = transform(body, changed.get)
    return without_dead_code(transform(body, lambda stmt: _with_shares(stmt, copies)))


def _with_shares(region: Stmt, copies: Collection[tuple[Value, Value]]) -> Block | None:
    """A tile is shared in the block that makes it, so not again in each trip of a loop that only reads it."""
    if not isinstance(region, Region):
        return None
    body = list(region.body)
    made_here = {value for stmt in body for value in stmt.defines}
    for tile, copy in copies:
        if tile in made_here:
            first_reader = next(stmt for stmt in body if copy in reads(walk([stmt])))
            body.insert(body.index(first_reader), Share(copy, tile, copy.name, **first_reader.at))
    return [region.but(body=body)]
