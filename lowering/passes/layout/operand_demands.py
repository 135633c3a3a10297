"""For `promote_to_shared`: what a launch's matmuls demand of the shared layouts of the tiles that they read."""

from turnout.dsl.ir.expressions import Expr, Value, is_op, rearranged, substitute
from turnout.dsl.ir.statements import Assign, Share, each, writes
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.products import Product
from turnout.lowering.ir.values import Side
from turnout.lowering.layouts import matmuls, shared_layouts
from turnout.lowering.targets.limits import VECTOR_BYTES


class OperandDemands:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.views: dict[Value, Expr] = {}
        """Each rearranged tile, in terms of the tile that it starts from."""
        self.widest_panels: dict[Expr, int] = {}
        """For each operand, the widest panel in bytes that all its matmuls can read."""
        self.majors: dict[Expr, int] = {}
        """For each operand that should be contiguous along k, which of its axes that is."""
        for stmt in each(Assign, launch.body):
            if is_op(stmt.value, "rearrange") and not stmt.target.mutable and stmt.target.shape == stmt.value.shape:
                self.views[stmt.target] = substitute(stmt.value, self.views)
        self.shares = writes(each(Share, launch.body))
        for product in each(Product, launch.body):
            for side, operand in matmuls.operands(product).items():
                self._add(product, side, operand)

    def _add(self, product: Product, side: Side, operand: Expr) -> None:
        tile, axes = rearranged(substitute(operand, self.views))
        widest = self.widest_panels.get(tile, shared_layouts.PANEL_BYTES[0])
        self.widest_panels[tile] = min(widest, self._widest_panel(product, side))
        k_axis = axes[1 if side == "A" else 0]
        if k_axis is None or not product.atom.k_major_only:
            return
        if not matmuls.may_lie_across_k(self.launch, product, side):
            self.majors[tile] = k_axis
        elif tile in self.shares:  # Threads can write it either way, and along k it is read for less.
            self.majors.setdefault(tile, k_axis)

    def _widest_panel(self, product: Product, side: Side) -> int:
        """Where a warpgroup reads its own columns straight from shared memory, they must be whole panels."""
        if side == "A" or not product.atom.reads_shared or product.atom.k_major_only:
            return shared_layouts.PANEL_BYTES[0]
        across = self.launch.for_product(product.a.shape[0]).warps[1]
        own_bytes = product.b.shape[1] // across * product.b.dtype.bytes
        return max((span for span in shared_layouts.PANEL_BYTES if own_bytes % span == 0), default=VECTOR_BYTES)
