"""Which tiles are only another tile with its axes in another order."""

from turnout.dsl.ir.expressions import Expr, Value, is_op, rearranged, substitute
from turnout.dsl.ir.statements import Assign, Block, each


def transposes_in(body: Block) -> dict[Value, Expr]:
    """Each in terms of the tile that it starts from. Variables are left out, since they may change meanwhile."""
    views: dict[Value, Expr] = {}
    for stmt in each(Assign, body):
        if is_op(stmt.value, "rearrange") and stmt.target.shape == stmt.value.shape:
            tile = rearranged(stmt.value)[0]
            if isinstance(tile, Value) and not (tile.mutable or stmt.target.mutable):
                views[stmt.target] = substitute(stmt.value, views)
    return views
