"""Sorting and top-k, written with the rest of the language. All are stable, and take a NaN for the greatest."""

from turnout.dsl.dtypes import DType, f32, i32, i64, u32
from turnout.dsl.operations import integer_range
from turnout.dsl.tracing.builder import error
from turnout.dsl.tracing.functions import indices, maximum, minimum, where
from turnout.dsl.tracing.regrouping import partner_of
from turnout.dsl.tracing.shapes import concatenate
from turnout.dsl.tracing.tiles import Tile, axis_of, positions

FEW = 16  # Up to so many, the greatest are found one after another. More are quicker to sort.
_ALL_BUT_SIGN = 2**31 - 1


def sort(tile: Tile, axis: int = -1, *, descending: bool = False) -> Tile:
    """The elements in order along an axis."""
    keys = _Keys(_checked(tile, "sort"), axis, descending, with_places=False)
    return keys.values(keys.sorted())


def argsort(tile: Tile, axis: int = -1, *, descending: bool = False) -> Tile:
    """Where along the axis each element of `tn.sort(tile)` came from. Equal elements keep their order."""
    keys = _Keys(_checked(tile, "argsort"), axis, descending, with_places=True)
    return keys.places(keys.sorted())


def topk(tile: Tile, k: int, axis: int = -1) -> tuple[Tile, Tile]:
    """The `k` greatest elements along an axis, greatest first, and their indices. Of equals, the first comes first."""
    keys = _Keys(_checked(tile, "topk"), axis, descending=True, with_places=True)
    if type(k) is not int or not 0 < k <= keys.size:
        raise error(f"k must be a static integer from 1 to {keys.size} for {tile!r}, not {k!r}")
    best = keys.least(k) if k <= FEW else tuple(each[keys.along(slice(k))] for each in keys.sorted())
    return keys.values(best), keys.places(best)


def _checked(tile: Tile, function: str) -> Tile:
    if not isinstance(tile, Tile):
        raise error(f"tn.{function} takes a tile, not {tile!r}")
    return tile


_Ranks = tuple[Tile, ...]
"""What elements are compared by: an integer key, and then their places, unless those are unwanted or in the key."""


class _Keys:
    """A tile as integers that rise in the wanted order. Where a key has bits to spare, they hold its place."""

    def __init__(self, tile: Tile, axis: int, descending: bool, with_places: bool) -> None:
        self.dtype, self.axis, self.descending = tile.dtype, axis_of(tile, axis), descending
        self.size, self.spare = tile.shape[self.axis], _spare_bits(tile.dtype)
        if with_places and tile.dtype.kind == "float":
            tile = tile.to(f32) + 0.0  # That makes -0.0 the 0.0 that it equals.
        key = ~_as_key(tile, self.spare) if descending else _as_key(tile, self.spare)
        self.ranks: _Ranks = (key,)
        if with_places and self.spare and self.size <= 2**self.spare:
            self.ranks = (key & -(2**self.spare) | positions(key, self.axis),)
        elif with_places:
            self.ranks = (key, positions(key, self.axis))

    def values(self, ranks: _Ranks) -> Tile:
        return _from_key(~ranks[0] if self.descending else ranks[0], self.spare, self.dtype)

    def places(self, ranks: _Ranks) -> Tile:
        return ranks[1] if len(ranks) > 1 else ranks[0] & 2**self.spare - 1

    def along(self, index: object) -> tuple[object, ...]:
        return (*[slice(None)] * self.axis, index)

    def sorted(self) -> _Ranks:
        """By a bitonic network. It needs a power of two, so any other size is filled up with the greatest key."""
        size = 1 << (self.size - 1).bit_length()
        ranks = self.resized(self.ranks, size)
        for merged in range(1, size.bit_length()):
            # Each pair of sorted runs is first compared end to end, so that all runs can rise.
            for mask in (2**merged - 1, *(2**bit for bit in reversed(range(merged - 1)))):
                ranks = self.ordered(ranks, mask)
        return self.resized(ranks, self.size)

    def resized(self, ranks: _Ranks, size: int) -> _Ranks:
        held = ranks[0].shape[self.axis]
        if size == held:
            return ranks
        (place,) = indices(size)
        moved = [each[self.along(place)] for each in ranks]
        return tuple(where(positions(each, self.axis) < held, each, _greatest(each)) for each in moved)

    def ordered(self, ranks: _Ranks, mask: int) -> _Ranks:
        """Of each element and its partner, the one that lies first gets the lesser."""
        others = [Tile(partner_of(each.read(), self.axis, mask)) for each in ranks]
        lies_first = positions(ranks[0], self.axis) & 1 << mask.bit_length() - 1 == 0
        if len(ranks) == 1:
            return (where(lies_first, minimum(ranks[0], others[0]), maximum(ranks[0], others[0])),)
        (key, place), (other_key, other_place) = ranks, others
        is_less = (key < other_key) | (key == other_key) & (place < other_place)
        return tuple(where(is_less == lies_first, own, other) for own, other in zip(ranks, others))

    def least(self, count: int) -> _Ranks:
        """The first few in order, each by a reduction."""
        ranks, found = self.ranks, []
        for _ in range(count):
            best = [ranks[0].min(self.axis)]
            if len(ranks) > 1:
                best.append(where(ranks[0] == best[0], ranks[1], self.size).min(self.axis))
            is_taken = ranks[-1] == best[-1]
            ranks = tuple(where(is_taken, _greatest(each), each) for each in ranks)
            found.append(best)
        return tuple(concatenate(parts, self.axis) for parts in zip(*found))


def _greatest(tile: Tile) -> int:
    return integer_range(tile.dtype)[-1]


def _spare_bits(dtype: DType) -> int:
    """Those at the low end of an i32 key that tell no two elements apart."""
    if dtype.kind == "float":
        return f32.fraction_bits - dtype.fraction_bits
    return max(31 - dtype.bits, 0)


def _as_key(tile: Tile, spare: int) -> Tile:
    if tile.dtype.kind == "float":
        number = tile.to(f32)
        return where(number == number, _mirrored(number.bitcast(i32)), _ALL_BUT_SIGN)
    if tile.dtype is u32:
        return tile.bitcast(i32) ^ ~_ALL_BUT_SIGN
    return tile if tile.dtype is i64 else tile.to(i32) << spare


def _from_key(key: Tile, spare: int, dtype: DType) -> Tile:
    if dtype.kind == "float":
        return (_mirrored(key) & -1 << spare).bitcast(f32).to(dtype)
    return (key ^ ~_ALL_BUT_SIGN if dtype is u32 else key >> spare).to(dtype)


def _mirrored(bits: Tile) -> Tile:
    """A float's bits rise with its magnitude, so those of a negative one are turned round. This is its own inverse."""
    return bits ^ bits >> 31 & _ALL_BUT_SIGN
