"""For `promote_to_shared`: what a launch's matmuls demand of the shared layouts of the tiles that they read."""

from turnout.dsl.core import Swizzle, SwizzledLayout
from turnout.dsl.ir.expressions import Expr, Value, is_op, rearranged, substitute
from turnout.dsl.ir.statements import Assign, Load, Share, each, writes
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.products import Product
from turnout.lowering.ir.values import Side
from turnout.lowering.layouts import matmuls, shared_layouts
from turnout.lowering.targets.limits import VECTOR_BYTES, WORD_BYTES

# The usual swizzle of words moves each of eight rows by 16 bytes. A warp that reads 32 bytes from each of four rows
# needs those moved by 32, which cp.async can write and TMA cannot.
WIDEST_FOR_WORDS = Swizzle(3, 2, 3)
FOR_FOUR_ROWS = Swizzle(2, 3, 2)


class OperandDemands:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.views: dict[Value, Expr] = {}
        """Each rearranged tile, in terms of the tile that it starts from."""
        self.widest_panels: dict[Expr, int] = {}
        """For each operand, the widest panel in bytes that all its matmuls can read."""
        self.majors: dict[Expr, int] = {}
        """For each operand that should be contiguous along k, which of its axes that is."""
        self.read_by_words: dict[Expr, int] = {}
        """The same for each operand that lanes would load one word at a time, four rows at once, if it lay across k."""
        for stmt in each(Assign, launch.body):
            if is_op(stmt.value, "rearrange") and not stmt.target.mutable and stmt.target.shape == stmt.value.shape:
                self.views[stmt.target] = substitute(stmt.value, self.views)
        self.shares, self.loads = writes(each(Share, launch.body)), writes(each(Load, launch.body))
        for product in each(Product, launch.body):
            for side, operand in matmuls.operands(product).items():
                self._add(product, side, operand)

    def layout(self, tile: Value, major: int) -> SwizzledLayout:
        """The layout of a shared tile that is contiguous along this axis, unless the schedule states one."""
        widest = self.widest_panels.get(tile, shared_layouts.PANEL_BYTES[0])
        layout = shared_layouts.default_layout(tile.shape, tile.dtype, major, widest)
        is_across_k = self.read_by_words.get(tile) == 1 - major
        if is_across_k and layout.swizzle == WIDEST_FOR_WORDS and not self.launch.may_have_producer:
            return FOR_FOUR_ROWS @ layout.layout
        return layout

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
        elif operand.dtype.bytes == WORD_BYTES and rearranged(substitute(product.a, self.views))[0] in self.loads:
            # Beside a left operand that is an accumulator, every second row is read, which suits the usual swizzle.
            self.read_by_words[tile] = k_axis

    def _widest_panel(self, product: Product, side: Side) -> int:
        """Where a warpgroup reads its own columns straight from shared memory, they must be whole panels."""
        if side == "A" or not product.atom.reads_shared or product.atom.k_major_only:
            return shared_layouts.PANEL_BYTES[0]
        across = self.launch.for_product(product.a.shape[0]).warps[1]
        own_bytes = product.b.shape[1] // across * product.b.dtype.bytes
        return max((span for span in shared_layouts.PANEL_BYTES if own_bytes % span == 0), default=VECTOR_BYTES)
