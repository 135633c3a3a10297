"""How a block reads its rows, so that one kernel serves rows of every length.

A kernel makes several passes over its rows: one for their sums, say, and one for the result. It writes each pass as a
loop over *pieces*, which are tiles along the row:

    a row that fits in registers     |-------- piece 0 --------|             loaded once; the loops unroll to nothing
    a longer row                     |- piece 0 -|- piece 1 -|- piece 2 -|   loaded again in each pass
"""

from collections.abc import Iterable

import turnout as tn


class Rows:
    """The rows of work item `i`, in f32. If there is a residual, they are those of `x + residual`."""

    def __init__(
        self, tile: tuple[int, ...], i: tn.Index, x: tn.View, residual: tn.View | None = None, *, width: int
    ) -> None:
        """`width` is the longest that a row may be. If a tile holds that, the rows are loaded here and now."""
        self.count, self.piece_size = tile
        self.i = i
        self.x = x
        self.residual = residual
        self.whole: tn.Tile | None = None
        if self.piece_size >= width:
            self.whole = self.read(0)

    def pieces(self, reverse: bool = False) -> Iterable[tn.Index]:
        """One pass. A later pass does well to go in reverse, since the last pieces are the likeliest to be in L2."""
        if self.whole is not None:
            return [0]
        return tn.loop(tn.cdiv(self.x.shape[1], self.piece_size), reverse=reverse)

    def piece_of(self, tensor: tn.View, j: tn.Index) -> tn.View:
        """Piece j of the same rows, in another tensor of x's shape."""
        return tensor.tiled(self.count, self.piece_size)[self.i, j]

    def read(self, j: tn.Index) -> tn.Tile:
        """Piece j, with zeros past the rows' end."""
        if self.whole is not None:
            return self.whole
        values = tn.load(self.piece_of(self.x, j)).to(tn.f32)
        if self.residual is None:
            return values
        return values + tn.load(self.piece_of(self.residual, j))

    def read_vector(self, vector: tn.View, j: tn.Index, fill: float) -> tn.Tile:
        """Piece j of a weight or a bias. If the caller left it out, every element is `fill`."""
        return tn.load(vector.tiled(self.piece_size)[j], fill=fill)

    def write(self, tensor: tn.View, j: tn.Index, values: tn.Tile) -> None:
        """Stores piece j of a result, in that tensor's dtype."""
        tn.store(self.piece_of(tensor, j), values.to(tensor.dtype))

    def new_sum(self) -> tn.Var:
        """A variable that holds a zero for each row."""
        return tn.var(tn.zeros((self.count, 1)))

    def deviations(self, j: tn.Index, centre: tn.Tile | float) -> tn.Tile:
        """Piece j less a number for each row. Past the rows' end it is still zero, so that it can be summed."""
        _, column = tn.indices((self.count, self.piece_size))
        is_inside = column < self.x.shape[1] - j * self.piece_size
        return tn.where(is_inside, self.read(j) - centre, 0.0)

    def rough_mean(self) -> tn.Tile:
        """The first piece's mean: so near the row's that sums about it lose little to cancellation.

        It is taken about the first element, so that for a row of equal values it is exactly that value.
        """
        terms = [self.x] if self.residual is None else [self.x, self.residual]
        first_columns = [term.tiled(self.count, 1)[self.i, 0] for term in terms]
        first = sum(tn.load(column).to(tn.f32) for column in first_columns)
        total = self.deviations(0, first).sum(axis=1)
        return first + total / tn.minimum(self.x.shape[1], self.piece_size)
