"""The sums that the backward pass keeps in f32 in memory, and the launches that round them into the gradients."""

from dataclasses import dataclass

import turnout as tn
from turnout.kernels.attention.backward_arguments import Gradients, Variant
from turnout.kernels.attention.backward_grid import Grid

SMALL_TILE = 32  # the queries of a work item, in the launches that have no product
KEYS = 16  # and the keys, of which there may be far fewer


@dataclass(frozen=True, eq=False, kw_only=True)
class QuerySum:
    """dq before it is scaled. Each tile of keys adds its part, in the form that takes the fewest instructions.

    If `evens_first`, each eight channels lie as 0 2 4 6 1 3 5 7. A product's result then goes to shared memory 16 bytes
    at a time, on its way to TMA. Otherwise threads add for themselves, and with the channels down the rows,
    neighbouring lanes add to neighbouring addresses.
    """

    values: tn.View  # shaped as dq
    head_dim: int
    evens_first: bool

    @property
    def _is_transposed(self) -> bool:
        return not self.evens_first and self.head_dim % 64 == 0  # The channels must fill a warpgroup's rows.

    def part(self, dscores: tn.Tile, key: tn.Tile) -> tn.Tile:
        """Starts the product. `dscores` has a row for each key."""
        return key.T @ dscores if self._is_transposed else dscores.T @ key

    def add(self, target: tn.View, part: tn.Tile) -> None:
        """`target` is a tile of `values`."""
        if self.evens_first:
            part = _dealt(part, hands=2)
        tn.store(target.permute(1, 0) if self._is_transposed else target, part, add=True)

    def finish(self, dq: tn.View, scale: tn.Tile) -> None:
        """A launch that scales the sum, and rounds it into dq."""
        rows, seq_q, heads, _ = dq.shape
        shape = SMALL_TILE, self.head_dim
        # A thread needs eight neighbours, which are two loads of half a sector. By way of shared memory, warps load
        # whole ones. The swizzle keeps their reads of every other 16 bytes in different banks.
        plan = tn.Schedule(layouts={"summed": tn.Swizzle(1, 2, 3) @ tn.Layout(shape, (self.head_dim, 1))})
        for number, head, row in tn.tiles(tn.cdiv(seq_q, SMALL_TILE), heads, rows, schedule=plan):
            summed = tn.load(self.values[row, :, head].tiled(*shape)[number, 0], "summed")
            if self.evens_first:
                summed = _dealt(summed, hands=4)
            tn.store(dq[row, :, head].tiled(*shape)[number, 0], (summed * scale).to(dq.dtype))


def _dealt(tile: tn.Tile, hands: int) -> tn.Tile:
    """Deals each eight columns out like cards, and lays the hands side by side. Four hands undo what two did."""
    rows, columns = tile.shape
    return tile.reshape(rows, columns // 8, 8 // hands, hands).permute(0, 1, 3, 2).reshape(rows, columns)


def add_up_parts(grid: Grid, gradients: Gradients, variant: Variant) -> None:
    """A launch that rounds the sums of the shares' parts into dk and dv. With one share, it has no work items."""
    rows, seq_k, kv_heads, _ = gradients.dk.shape
    k_shape, v_shape = (KEYS, variant.head_dim), (KEYS, variant.value_dim)
    tiles = tn.where(grid.shares > 1, tn.cdiv(seq_k, KEYS), 0)
    plan = tn.Schedule(register_layouts={"dk": _in_fours(variant.head_dim), "dv": _in_fours(variant.value_dim)})
    for number, head, row in tn.tiles(tiles, kv_heads, rows, schedule=plan):
        dk, dv = tn.var(tn.zeros(k_shape)), tn.var(tn.zeros(v_shape))
        for share in tn.loop(grid.shares):
            dk += tn.load(grid.dk_parts[share, row, :, head].tiled(*k_shape)[number, 0])
            dv += tn.load(grid.dv_parts[share, row, :, head].tiled(*v_shape)[number, 0])
        for gradient, total in ((gradients.dk, dk), (gradients.dv, dv)):
            tn.store(gradient[row, :, head].tiled(*total.shape)[number, 0], total.to(gradient.dtype))


def _in_fours(columns: int) -> tn.Layout:
    """Eight lanes share a row, with four neighbours each, so that their loads are whole sectors."""
    return tn.Layout(((8, KEYS), (4, columns // 32)), ((4 * KEYS, 1), (KEYS, 32 * KEYS)))
