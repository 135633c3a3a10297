"""How a block reads its rows, so that one kernel serves rows of every length.

A kernel makes several passes over its rows: one for their sums, say, and one for the result. It writes each pass as a
loop over *pieces*, which are tiles along the row:

    a row that fits in registers     |-------- piece 0 --------|             loaded once; the loops unroll to nothing
    a longer row                     |- piece 0 -|- piece 1 -|- piece 2 -|   loaded again in each pass
"""

from collections.abc import Iterable

import turnout as tn

SECTOR = 16  # the elements of 16 bits that memory moves at a time


def from_a_sector(tile: tuple[int, ...], i: tn.Index, align: int, *tensors: tn.View) -> list[tn.View]:
    """The tensors, from a column at or before the first. It serves a row that may start anywhere, and is one piece.

    Any such column would be right. If rows have no gaps between them, this one starts a sector, which is faster.
    """
    rows, piece_size = tile
    if align == 16 or rows > 1:
        return list(tensors)
    n = tensors[0].shape[1]
    lead = (i % SECTOR) * (n % SECTOR) % SECTOR
    start = tn.where(n + lead <= piece_size, -lead, 0)
    return [tensor[:, start:] for tensor in tensors]


class Rows:
    """The rows of work item `i`, in f32. If there is a residual, they are those of `x + residual`."""

    def __init__(
        self, tile: tuple[int, ...], i: tn.Index, x: tn.View, residual: tn.View | None = None, *, width: int
    ) -> None:
        """`width` is the longest that a row may be. If a tile holds that, the rows are loaded here and now."""
        self.count, self.piece_size = tile
        self.i = i
        self.x = x
        self.terms = [x] if residual is None else [x, residual]
        self.whole = self._load(0) if self.piece_size >= width else None

    def _load(self, j: tn.Index) -> list[tn.Tile]:
        return [tn.load(self.piece_of(term, j)) for term in self.terms]

    def pieces(self, reverse: bool = False) -> Iterable[tn.Index]:
        """One pass. A later pass does well to go in reverse, since the last pieces are the likeliest to be in L2."""
        if self.whole is not None:
            return [0]
        return tn.loop(tn.cdiv(self.x.shape[1], self.piece_size), reverse=reverse)

    def piece_of(self, tensor: tn.View, j: tn.Index) -> tn.View:
        """Piece j of the same rows, in another tensor of x's shape."""
        return tensor.tiled(self.count, self.piece_size)[self.i, j]

    def read(self, j: tn.Index) -> tn.Tile:
        """Piece j, with zeros past the rows' end. Rows that were loaded ahead wait in shared memory between passes."""
        values, *residuals = self._load(j) if self.whole is None else self.whole
        return sum(residuals, values.to(tn.f32))

    def write(self, tensor: tn.View, j: tn.Index, values: tn.Tile) -> None:
        """Stores piece j of a result, in that tensor's dtype."""
        tn.store(self.piece_of(tensor, j), values.to(tensor.dtype))

    def exist(self) -> tn.Tile:
        """For each row, whether it is one of x's. The last tile may have fewer."""
        row, _ = tn.indices((self.count, 1))
        return row < self.x.shape[0] - self.i * self.count

    def new_sum(self) -> tn.Var:
        """A variable that holds a zero for each row."""
        return tn.var(tn.zeros((self.count, 1)))

    def means(self, *sums: tn.Tile) -> list[tn.Tile]:
        """The means along the rows, from partial sums. Those that are totalled one after another share a barrier."""
        totals = [partial.total() for partial in sums]
        inverse_length = 1 / self.x.shape[1]
        return [total * inverse_length for total in totals]

    def deviations(self, j: tn.Index, centre: tn.Tile | float) -> tn.Tile:
        """Piece j less a number for each row. Past the rows' end it is still zero, so that it can be summed."""
        _, column = tn.indices((self.count, self.piece_size))
        is_inside = column < self.x.shape[1] - j * self.piece_size
        return tn.where(is_inside, self.read(j) - centre, 0.0)

    def rough_mean(self) -> tn.Tile:
        """The first piece's mean: so near the row's that sums about it lose little to cancellation.

        It is taken about the first element, so that for a row of equal values it is exactly that value.
        """
        first_columns = [term.tiled(self.count, 1)[self.i, 0] for term in self.terms]
        first = sum(tn.load(column).to(tn.f32) for column in first_columns)
        total = self.deviations(0, first).sum(axis=1)
        return first + total / tn.minimum(self.x.shape[1], self.piece_size)


class Columns:
    """A weight or a bias, which has a number for each column. If the caller left it out, every one is `fill`."""

    def __init__(self, vector: tn.View, piece_size: int, *, fill: float, held: bool) -> None:
        """If it is `held`, it is one piece, which is loaded here and now. Otherwise each reading loads a piece."""
        self.pieces = vector.tiled(piece_size)
        self.fill = fill
        self.whole = tn.load(self.pieces[0], fill=fill) if held else None

    def read(self, j: tn.Index) -> tn.Tile:
        """In f32. A tile that is widened before it is broadcast stays two elements to a register until then."""
        piece = tn.load(self.pieces[j], fill=self.fill) if self.whole is None else self.whole
        return piece.to(tn.f32)
