"""The last launch of a kernel that takes tables of lengths. It writes the rows that the launches before it did not.

A row that no sequence covers becomes zero. The host cannot read the tables without waiting for the card, so they are
checked here too, and a length that cannot be true gives NaN.
"""

import functools
import operator
from collections.abc import Sequence
from math import nan
from typing import NamedTuple

import turnout as tn
from turnout.kernels.common.sequences import Sequences

TOKENS, COLUMNS = 16, 128  # what a block writes at a time
ENTRIES = 256  # how many of a table's entries a block checks at a time
MOST_BLOCKS = 512  # Each block checks the tables for itself, so there must not be one for every tile.

# What a look at the tables can find, from best to worst.
ALL_COVERED = 0
SOME_ROWS_LEFT = 1
STARTS_ARE_WRONG = 2  # Then no row can be told from its neighbour's, and all are NaN.


def fill_gaps(results: Sequence[tuple[Sequences, tn.View]], also_check: Sequence[Sequences] = ()) -> None:
    """Finishes results of (rows, tokens, heads) or (rows, tokens, heads, d), each cut into the sequences beside it.

    A side is one way to cut tokens into sequences, such as attention's queries or its keys. Entry b of every side's
    tables speaks of the same sequence. `also_check` has more sides, whose starts must be in order.

    A call with none of these tables launches nothing. So decoding with only a cache's lengths is spared.
    """
    sides = list(dict.fromkeys(side for side, _ in results))
    tables = [side.starts for side in (*sides, *also_check)] + [side.used for side in sides]
    given = [tn.given(table) for table in tables if table is not None]
    if not given:
        return
    is_needed = functools.reduce(operator.or_, given)
    most_tiles: tn.Index = 0
    for side in sides:
        most_tiles = tn.maximum(most_tiles, side.rows * tn.cdiv(side.capacity, TOKENS))
    blocks = tn.clamp(most_tiles, 1, MOST_BLOCKS)

    for (block,) in tn.tiles(tn.where(is_needed & (most_tiles > 0), blocks, 0), schedule=tn.Schedule()):
        finding = _look_at_tables(sides, also_check)
        with tn.when(finding > ALL_COVERED):
            for side in sides:
                tensors = [tensor for owner, tensor in results if owner is side]
                tiles_in_a_row = tn.cdiv(side.capacity, TOKENS)
                # The blocks take the tiles of all rows in turn.
                for turn in tn.loop(tn.cdiv(side.rows * tiles_in_a_row - block, blocks)):
                    number = block + turn * blocks
                    row = number // tn.maximum(tiles_in_a_row, 1)
                    in_row = number % tn.maximum(tiles_in_a_row, 1)
                    tokens = in_row * TOKENS + tn.indices(TOKENS)[0]
                    verdict = _judge_tokens(side, sides, row, tokens)
                    is_spoiled = verdict.is_spoiled | (finding == STARTS_ARE_WRONG)
                    places = tn.where(verdict.is_covered & ~is_spoiled, -1, tokens)  # A store to token -1 is dropped.
                    for tensor in tensors:
                        _fill(tensor[row], places, tn.where(is_spoiled, nan, 0.0))


def _look_at_tables(sides: Sequence[Sequences], also_check: Sequence[Sequences]) -> tn.Tile:
    """The worst that any entry shows, as a scalar. With good tables and no gaps, this is all that a block does."""
    with_tables = [side for side in sides if side.starts is not None]
    entries: tn.Index = 1  # A table of no sequences still has a start.
    for side in with_tables:
        entries = tn.maximum(entries, side.number)

    worst = tn.var(tn.zeros(ENTRIES, tn.i32))
    for piece in tn.loop(tn.cdiv(entries, ENTRIES)):
        batch = piece * ENTRIES + tn.indices(ENTRIES)[0]
        for side in with_tables:
            fills_its_place = side.fits(batch) & (side.span(batch).end == side.end(batch))
            leaves_rows = ((batch < side.number) & ~fills_its_place) | ~side.spans_its_row()
            worst.set(tn.maximum(worst, tn.where(leaves_rows, SOME_ROWS_LEFT, ALL_COVERED)))
        for side in (*with_tables, *also_check):
            worst.set(tn.where(side.starts_in_order(batch), worst, STARTS_ARE_WRONG))
    return worst.max(axis=0)[0]


class _Verdict(NamedTuple):
    """For each token of a tile."""

    is_covered: tn.Tile  # It is in a sequence, so an earlier launch wrote it.
    is_spoiled: tn.Tile  # It is in the place of a sequence whose length, on some side, cannot be true.


def _judge_tokens(side: Sequences, sides: Sequence[Sequences], row: tn.Index, tokens: tn.Tile) -> _Verdict:
    if side.starts is None:  # One sequence fills the row.
        return _Verdict(is_covered=tokens >= 0, is_spoiled=tokens < 0)
    batch = row + side.owner(tokens)
    span = side.span(batch)
    is_in_its_place = (batch < side.number) & (tokens >= span.first) & (tokens < side.end(batch))
    is_sound = is_in_its_place
    for each in sides:
        is_sound = is_sound & each.fits(batch)
    return _Verdict(is_covered=is_in_its_place & (tokens < span.end), is_spoiled=is_in_its_place & ~is_sound)


def _fill(row: tn.View, places: tn.Tile, values: tn.Tile) -> None:
    """Sets every element of each token in `places` to that token's value."""
    for head in tn.loop(row.shape[1]):
        if len(row.shape) == 2:
            tn.store(row[places, head], values.to(row.dtype))
        else:
            for column in tn.loop(tn.cdiv(row.shape[2], COLUMNS)):
                tn.store(row[places, head].tiled(TOKENS, COLUMNS)[0, column], values.to(row.dtype)[:, None])
