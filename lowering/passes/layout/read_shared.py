"""Makes each use of a shared tile, other than by a matmul, a `Read` in the layout that its user needs."""

from turnout.dsl.ir.expressions import Apply, Expr, Value, rearranged, with_args
from turnout.dsl.ir.regroups import Lookup
from turnout.dsl.ir.statements import Block, Matmul, Region, Stated, Stmt, each, transform, walk
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.tiles import Read, ReadAt
from turnout.lowering.ir.values import Shared
from turnout.lowering.passes.contracts import contract
from turnout.lowering.passes.properties import BUFFERS_ASSIGNED, READS_ARE_EXPLICIT


@contract(needs=[BUFFERS_ASSIGNED], leaves=[READS_ARE_EXPLICIT])
def read_shared(launch: Launch) -> None:
    for stated in each(Stated, launch.body):
        if isinstance(rearranged(stated.value)[0], Shared):
            raise launch.refuse(
                f"the schedule's register_layouts names {stated.name!r}, which lies in shared memory. State it in "
                "layouts, or copy it into registers with tn.var",
                stated.source,
            )
    body = transform(launch.body, _with_reads)
    launch.body = transform(body, lambda stmt: _keep_in_registers(launch, stmt))


def _keep_in_registers(launch: Launch, region: Stmt) -> Block | None:
    """Reads each operand that the schedule names just before the first statement that needs it."""
    if not isinstance(region, Region):
        return None
    body = region.body
    for tile in [value for stmt in body for value in stmt.defines if isinstance(value, Shared)]:
        if tile.name not in launch.schedule.in_registers:
            continue
        products = [product for product in each(Matmul, body) if tile in product.reads]
        if not products or any(product.a != products[0].a or rearranged(product.b)[0] is tile for product in products):
            raise launch.refuse(
                f"in_registers names {tile.name!r}, which is not just a left operand of @", tile.buffer.source
            )
        kept = Value(tile.name, tile.dtype, products[0].a.shape)
        first = next(n for n, stmt in enumerate(body) if products[0] in walk([stmt]))
        read = Read(kept, products[0].a, source=tile.buffer.source, stage=body[first].stage)
        changed: dict[Stmt, Block] = {product: [product.but(a=kept)] for product in products}
        body = [*body[:first], read, *transform(body[first:], changed.get)]
    return [region.but(body=body)]


def _with_reads(stmt: Stmt) -> Block | None:
    if isinstance(stmt, Matmul) or not any(value.shared for value in stmt.reads):
        return None
    reads: Block = []

    def in_registers(expr: Expr) -> Expr:
        tile = rearranged(expr)[0]
        if isinstance(tile, Shared):
            copy = Value(f"{tile.name}_read", expr.dtype, expr.shape)
            reads.append(Read(copy, expr, **stmt.at))
            return copy
        return with_args(expr, tuple(map(in_registers, expr.args))) if isinstance(expr, Apply) else expr

    if isinstance(stmt, Lookup):
        indices = tuple(index if isinstance(index, int) else in_registers(index) for index in stmt.indices)
        return [*reads, ReadAt(stmt.target, stmt.tile, indices, **stmt.at)]
    user = stmt.map(in_registers)
    return [*reads, user]
