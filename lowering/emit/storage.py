"""Which of a role's tiles must lie in their registers in some order, since instructions take them a word at a time."""

from collections.abc import Iterator

from turnout.dsl.ir.expressions import Expr, Value
from turnout.dsl.ir.statements import Assign, each, walk
from turnout.lowering.ir.accesses import LoadMatrices, LoadVectors, Realign, StagePanel, StoreMatrices, StoreVectors
from turnout.lowering.ir.products import Mma, PermuteK, Product
from turnout.lowering.ir.work import Role


class Storage:
    def __init__(self, role: Role) -> None:
        self.rounded_in_words: set[Expr] = set()
        """Those whose conversion from f32 the backend would move, or do singly, if it were left to it."""
        self.fragments: set[Expr] = set()
        """Those, and all others that must be stored in the order of the matrix instructions."""
        self.paired = {mma.target for mma in each(Mma, role.body) if mma.paired}
        for stmt in walk(role.body):
            match stmt:
                case Product() | Mma():
                    self.rounded_in_words.update((stmt.a, stmt.b))
                    self.fragments.add(stmt.target)
                case PermuteK():
                    self.rounded_in_words.update((stmt.value, stmt.target))
                case StagePanel(value=tile) if tile.dtype.is_narrow and tile.dtype.bits == 16:
                    self.rounded_in_words.add(tile)  # A branch comes between the conversion and the stmatrix.
                case StoreMatrices(value=tile) if tile.dtype.is_narrow and tile.dtype.bits == 16:
                    self.rounded_in_words.add(tile)  # The backend would round first, and then select half-words.
                case LoadMatrices(target=tile) | StoreMatrices(value=tile) | StagePanel(value=tile):
                    self.fragments.add(tile)
        self.fragments |= self.rounded_in_words
        self.packed = {tile: axis for tile, axis in _moved_in_words(role) if tile not in self.fragments}
        """Narrow tiles that go to or from memory in whole words, each with the axis of a word's neighbours."""


def _moved_in_words(role: Role) -> Iterator[tuple[Expr, int]]:
    assigned = {stmt.target for stmt in each(Assign, role.body)}
    for stmt in walk(role.body):
        match stmt:
            case Realign(target=tile) if tile.dtype.bits < 32:
                yield tile, stmt.axis
            case LoadVectors(target=tile) if tile.dtype.bits < 32 <= stmt.addresses.width * tile.dtype.bits:
                yield tile, stmt.addresses.axis
            case StoreVectors(value=Value() as tile) if tile.dtype.is_fp8 and tile in assigned:
                if stmt.addresses.width * tile.dtype.bits >= 32:
                    yield tile, stmt.addresses.axis
