"""Which weights dropout keeps. No mask is stored: the backward pass draws the same random numbers again.

Whether a weight is kept follows from `rng`, its sequence, its head, and its query's and key's numbers in that sequence.
So no tile size, schedule or card changes it.

One call of the generator costs about 40 instructions and gives 128 bits, so it should serve 16 scores. The scores lie
in squares of 16 by 16, and a call takes those where four of a square's queries meet four of its keys, a *quad* of each:

             0 1 2 3 4 5 6 7 8 9 ...
        0    a a b b . . . . a a b b         Quad 0 is numbers 0, 1, 8 and 9, quad 1 is 2, 3, 10 and 11, and so on.
        1    a a b b . . . . a a b b
        2    c c d d . . . . c c d d         The picture is its own transpose, so it suits the backward pass too,
        ...                                  whose rows are keys.
        8    a a b b . . . . a a b b
        9    a a b b . . . . a a b b

The tensor cores leave half of those scores with the thread of the even rows, and half with that of the odd rows. So the
two make the calls for one square each, of two that lie side by side, and swap the results. No bit is wasted.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import turnout as tn
from turnout.kernels.attention.arguments import ANY_STRIDES, refuse_unless
from turnout.kernels.attention.axes import Condition
from turnout.kernels.attention.grid import QueryTile
from turnout.kernels.common.check_inputs import Inputs, Random

SQUARE = 16
SCORES_OF_A_CALL = 16
LEAST_FOR_8_BITS = 1 / 32  # Rarer events would feel a step of 1 / 256, and take 16 bits.


class Place(NamedTuple):
    """The number of a call of the generator, as its two words. Queries count along one, and keys along the other."""

    low: tn.Tile
    high: tn.Tile

    def moved(self, steps: tn.Index, stride: tuple[int, int]) -> "Place":
        steps = _unsigned(steps)
        return Place(self.low + steps * stride[0], self.high + steps * stride[1])


# Heads and sequences start far apart. These are the first bits of the roots of 2, 3, 5 and 7, and otherwise arbitrary.
HEAD_STRIDE = 0x6A09_E667, 0xBB67_AE85
BATCH_STRIDE = 0x3C6E_F373, 0xA54F_F53B


def _pick_dropout(dropout_p: tn.Tile) -> dict[bool | int, Condition]:
    return {False: dropout_p == 0, 8: tn.minimum(dropout_p, 1 - dropout_p) >= LEAST_FOR_8_BITS, 16: True}


DROPOUT = tn.Switch("dropout", False, 8, 16, pick=_pick_dropout)


class Dropout(tn.ArgumentGroup):
    """Give both passes the same values. `rng` is a tensor, so that each replay of a CUDA graph can renew it."""

    dropout_p: tn.f32 = 0.0
    rng: Annotated[tn.In, tn.i64, "seed and offset", ANY_STRIDES] = tn.absent
    dropout: Annotated[bool | int, DROPOUT]  # the random bits for each score

    def check(self) -> None:
        refuse_unless(bool(self.dropout), "it needs a dropout_p above 0", rng=self.rng)
        if self.dropout:
            tn.require((self.dropout_p > 0) & (self.dropout_p <= 1), "dropout needs a dropout_p above 0, and at most 1")
            tn.require(self.rng.shape[0] == 2, "dropout needs rng, which holds a seed and an offset")
        else:
            tn.require(self.dropout_p == 0, "dropout=False would ignore dropout_p: leave dropout out, or give 0")

    def odds(self) -> "Odds | None":
        """None without dropout. Call it outside the launches, so that the host does the arithmetic."""
        if not self.dropout:
            return None
        outcomes = 2**self.dropout
        dropped = self.dropout_p * outcomes
        kept = outcomes - tn.ceil(dropped).to(tn.i32)
        return Odds(
            rng=self.rng,
            digits=[(-(kept >> n & 1)).to(tn.u32) for n in range(self.dropout)],
            remainder=tn.ceil(dropped) - dropped,
            scale=tn.where(self.dropout_p < 1, 1 / (1 - self.dropout_p), 0.0),
        )


def check_inputs_for(random: Random, dropout: bool | int) -> Inputs:
    """The group's arguments, for `turnout check`."""
    if not dropout:
        return {"dropout_p": 0.0, "rng": None}
    return {"dropout_p": 0.3, "rng": random.integers(-(2**62), 2**62, 2)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Odds:
    """The probability that a weight is kept."""

    rng: tn.View
    digits: list[tn.Tile]  # its first 8 or 16 binary digits, lowest first, each repeated through a word
    remainder: tn.Tile  # what they leave, as a fraction of the lowest
    scale: tn.Tile  # its inverse, by which the kept weights are multiplied so that their mean is right

    def draws(self, batch: tn.Index) -> "Draws":
        """Those of one sequence. Call it once for each work item.

        `rng` chooses a random place in one fixed stream, and not a stream of its own. The main loop's generator then
        has constants for its round keys, which would otherwise take 20 registers.
        """
        seed, offset = tn.load(self.rng[0]), tn.load(self.rng[1])
        words = tn.random_bits(seed, 4 * offset + tn.indices(4)[0])
        origin = Place(words[0], words[1]).moved(batch, BATCH_STRIDE)
        return Draws(digits=self.digits, ties=self._ties(words[2], words[3]), origin=origin)

    def _ties(self, for_count: tn.Tile, for_place: tn.Tile) -> tn.Tile:
        """Which of a call's 16 scores are kept if their random bits equal the probability's digits.

        Each is with a chance of `remainder`. So the probability is not rounded, though a score takes only 8 bits.
        """
        count = (self.remainder * SCORES_OF_A_CALL + (for_count >> 16).to(tn.f32) * 2.0**-16).to(tn.u32)
        run = ((1 << count) - 1) << (for_place % SCORES_OF_A_CALL)
        return run | run >> SCORES_OF_A_CALL  # What was shifted out comes in at the other end.


@dataclass(frozen=True, eq=False, kw_only=True)
class Draws:
    """Gives one sequence's kept scores as a boolean tile, a block at a time. Blocks start at multiples of 16."""

    digits: list[tn.Tile]
    ties: tn.Tile
    origin: Place

    def kept(
        self,
        shape: tuple[int, ...],
        *,
        head: tn.Index,
        first_query: tn.Index,
        first_key: tn.Index,
        transposed: bool = False,
        column_warps: int = 1,
    ) -> tn.Tile:
        """A block of one head. Its rows are queries, or if it is `transposed`, keys.

        `column_warps` is how many warps share the columns. It changes only speed: threads of two warps cannot swap.
        """
        rows, columns = shape
        swaps = column_warps == 1 and columns % (2 * SQUARE) == 0
        abreast = 2 if swaps else 1
        # A row is (square, half, quad, parity). So is a column, but its squares come in groups of `abreast`.
        axes = _axes((rows // SQUARE, 2, 4, 2, columns // SQUARE // abreast, abreast, 2, 4, 2))
        row_square, row_half, row_quad, row_parity = axes[:4]
        group, member, column_half, column_quad, column_parity = axes[4:]

        column_square = 2 * group + row_parity if swaps else group
        row_quads, column_quads = 4 * row_square + row_quad, 4 * column_square + column_quad
        query_quads, key_quads = (column_quads, row_quads) if transposed else (row_quads, column_quads)
        flags = self._flags(head, first_query // 4 + query_quads, first_key // 4 + key_quads)
        if swaps:
            flags = tn.where(member == row_parity, flags, flags[:, :, :, ::-1])

        if transposed:
            flags = flags >> _unsigned(_bit(key_parity=row_parity))
            place = _bit(key_half=row_half, query_half=column_half, query_parity=column_parity)
        else:
            flags = flags >> _unsigned(_bit(query_parity=row_parity))
            place = _bit(query_half=row_half, key_half=column_half, key_parity=column_parity)
        return _is_set(flags, place, shape)

    def dropped_in(self, tile: QueryTile, weights: tn.Tile, first_key: tn.Index, column_warps: int) -> tn.Tile:
        """A block of the forward pass's weights, with zeros for those that are dropped.

        The mask gets no name, so each bit is tested just where it is used. ptxas then tests four in one instruction.
        """
        return tn.where(self.kept_in(tile, weights.shape, first_key, column_warps), weights, 0.0)

    def kept_in(self, tile: QueryTile, shape: tuple[int, ...], first_key: tn.Index, column_warps: int = 1) -> tn.Tile:
        """A block of the forward pass. Packed rows share no call of the generator, so they take four times as many."""
        if isinstance(tile.pack, int):
            return self.kept(
                shape, head=tile.head, first_query=tile.first_row, first_key=first_key, column_warps=column_warps
            )
        rows, columns = shape
        row, square, key_half, quad, key_parity = _axes((rows, columns // SQUARE, 2, 4, 2))
        query, member = divmod(tile.first_row + row, tile.pack)
        query_quads = 4 * (query >> 4) + (query >> 1 & 3)
        flags = self._flags(tile.head + member, query_quads, first_key // 4 + 4 * square + quad)
        flags = flags >> _unsigned(_bit(query_parity=query & 1, query_half=query >> 3 & 1))
        return _is_set(flags, _bit(key_half=key_half, key_parity=key_parity), shape)

    def _flags(self, head: tn.Index, query_quads: tn.Tile, key_quads: tn.Tile) -> tn.Tile:
        """For each pair of quads, a word whose low half says which of their 16 scores are kept.

        All 16 are compared with the probability at once, a binary digit at a time. Each half of a random word holds
        one digit for every score. A step takes the majority of that, the probability's digit and the result so far. So
        it turns a chance c into (c + 1) / 2 for a digit of 1, and into c / 2 for a 0, in a single instruction.
        """
        calls = len(self.digits) // 8
        start = self.origin.moved(head, HEAD_STRIDE)
        flags = self.ties
        for call in range(calls):
            words = _random_words(start.low + _unsigned(query_quads), start.high + _unsigned(calls * key_quads + call))
            digits = self.digits[8 * call : 8 * call + 8]
            in_high_half = _compare(flags << 16, words, digits[:4])
            flags = _compare(in_high_half >> 16, words, digits[4:])
        return flags


def _random_words(low: tn.Tile, high: tn.Tile) -> list[tn.Tile]:
    """The four that the generator gives, in the call whose number has these two words."""
    call = high.to(tn.i64) << 32 | low.to(tn.i64)
    *_, word = _axes((*call.shape, 4))
    drawn = tn.random_bits(0, 4 * call[..., None] + word)
    return [drawn[..., n] for n in range(4)]


def _compare(flags: tn.Tile, words: list[tn.Tile], digits: list[tn.Tile]) -> tn.Tile:
    for random, digit in zip(words, digits):
        flags = random & digit | flags & (random | digit)
    return flags


def _bit(
    query_parity: tn.Index = 0, query_half: tn.Index = 0, key_parity: tn.Index = 0, key_half: tn.Index = 0
) -> tn.Index:
    """Where a score lies among the 16 of its call."""
    return 8 * query_parity + 4 * query_half + 2 * key_half + key_parity


def _is_set(flags: tn.Tile, place: tn.Index, shape: tuple[int, ...]) -> tn.Tile:
    return (flags & _unsigned(1 << place)).reshape(*shape) != 0


def _axes(shape: tuple[int, ...]) -> list[tn.Tile]:
    """The coordinate along each axis, in a tile that is one element long in the others."""
    alone = [tuple(size if other == axis else 1 for other, size in enumerate(shape)) for axis in range(len(shape))]
    return [tn.indices(own)[axis] for axis, own in enumerate(alone)]


def _unsigned(number: tn.Index) -> tn.Tile:
    return number.to(tn.u32) if isinstance(number, tn.Tile) else tn.full((), number, tn.u32)
