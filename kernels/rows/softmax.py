"""Softmax along rows."""

from functools import reduce
from math import gcd, inf
from typing import Annotated

import turnout as tn
from turnout.kernels.rows import axes
from turnout.kernels.rows.axes import ALIGN, ALIGNMENT, DTYPE, MOST_IN_A_BLOCK, WARPS, WIDTH
from turnout.kernels.rows.pieces import from_a_sector

STRIPES = 4  # of a piece. They share one correction of the running sums, which costs as much as a stripe does.
SPLIT = tn.Flag("split", pick=lambda parts, width: width > MOST_IN_A_BLOCK and tn.given(parts), fallback={True: False})
SPLIT_PIECE = 4096
MAXIMA, SUMS = 0, 1  # the two halves of `parts`
MOST_PARTS = 128
DEFAULT_VARIANTS = [
    *axes.default_shapes(between=axes.FOR_VOCABULARIES),
    {
        "arch": "sm90",
        "width": [width for width in axes.SHAPES if axes.few_rows(tn.sm90, width)],
        "warps": axes.SPREAD_WARPS,
    },
    {"width": axes.ANY_LENGTH, "warps": 32, "split": True},  # Split rows of every width fall back to this.
]


def schedule(arch: tn.Arch, width: int, warps: int, align: int, split: bool) -> tn.Schedule:
    if split:
        tn.require(width > MOST_IN_A_BLOCK, "only rows past 32,768 are split")
        return tn.Schedule(tile=(1, SPLIT_PIECE), warps=(1, 4))
    return axes.schedule(arch, width, warps, align)


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS)
def softmax(
    plan: tn.Schedule,
    x: Annotated[tn.In, DTYPE, "rows", "n", ALIGN],
    out: Annotated[tn.Out, DTYPE, "rows", "n", ALIGN],
    parts: Annotated[tn.InOut, tn.f32, 2, "rows", "parts", tn.Strides(align=4)] = tn.absent,
    *,
    width: Annotated[int, WIDTH],
    warps: Annotated[int, WARPS],
    align: Annotated[int, ALIGNMENT],
    split: Annotated[bool, SPLIT],
) -> None:
    """out = exp(x - max(x)) / sum(exp(x - max(x))) along each row, computed in f32.

    If a few rows past 32,768 would leave most of the card idle, give `parts` as working memory. Each is then split
    among that many blocks, in two launches.
    """
    tn.require(x.shape[1] <= width, f"a row must have at most width={width} elements")
    if split:
        _in_two_launches(x, out, parts, plan.tile)
        return

    rows, piece_size = plan.tile
    x_tiles = x.tiled(rows, piece_size)
    out_tiles = out.tiled(rows, piece_size)
    for (i,) in tn.tiles(x_tiles.shape[0]):
        if piece_size >= width:
            scores, results = from_a_sector(plan.tile, i, align, x, out)
            _in_one_pass(scores.tiled(rows, piece_size)[i, 0], results.tiled(rows, piece_size)[i, 0])
        else:
            row_max, row_sum = _maxima_and_sums(x, i, plan.tile, 0, x_tiles.shape[1])
            for j in tn.loop(x_tiles.shape[1], reverse=True):  # The last pieces are the likeliest to be in L2 still.
                _normalise(x_tiles[i, j], out_tiles[i, j], row_max, row_sum)


def _in_one_pass(x: tn.View, out: tn.View) -> None:
    """For rows that fit in registers."""
    scores = tn.load(x, fill=-inf).to(tn.f32)  # Past the row's end, exp(-inf) adds nothing to the sum.
    weights = tn.exp(scores - scores.max(axis=1))
    inverse_sum = 1 / weights.sum(axis=1)
    tn.store(out, (weights * inverse_sum).to(out.dtype))


def _in_two_launches(x: tn.View, out: tn.View, parts: tn.View, tile: tuple[int, ...]) -> None:
    """The first finds the maximum and the sum of each part of a row. The second merges those, and normalises."""
    rows, piece_size = tile
    _, _, part_count = parts.shape
    tn.require((part_count > 0) & (part_count <= MOST_PARTS), f"split=True needs 1 to {MOST_PARTS} parts of each row")
    x_tiles = x.tiled(rows, piece_size)
    out_tiles = out.tiled(rows, piece_size)
    row_tiles, pieces = x_tiles.shape
    pieces_per_part = tn.cdiv(pieces, part_count)

    def own_pieces(part: tn.Index) -> tuple[tn.Index, tn.Index]:
        first = part * pieces_per_part
        return first, tn.minimum(first + pieces_per_part, pieces)

    for part, i in tn.tiles(part_count, row_tiles):
        part_max, part_sum = _maxima_and_sums(x, i, tile, *own_pieces(part))
        tn.store(parts[MAXIMA].tiled(rows, 1)[i, part], part_max)
        tn.store(parts[SUMS].tiled(rows, 1)[i, part], part_sum)

    for part, i in tn.tiles(part_count, row_tiles):
        maxima = tn.load(parts[MAXIMA].tiled(rows, MOST_PARTS)[i, 0], fill=-inf)
        sums = tn.load(parts[SUMS].tiled(rows, MOST_PARTS)[i, 0])
        row_max, row_sum = _merged(maxima, sums)
        for j in tn.loop(*own_pieces(part)):
            _normalise(x_tiles[i, j], out_tiles[i, j], row_max, row_sum)


def _maxima_and_sums(
    x: tn.View, i: tn.Index, tile: tuple[int, ...], first: tn.Index, stop: tn.Index
) -> tuple[tn.Tile, tn.Tile]:
    """Of a range of pieces, by an online softmax, which corrects a running sum whenever its maximum rises.

    Each column of a stripe keeps a maximum and a sum of its own, so no thread waits for another until the end.
    """
    rows, piece_size = tile
    stripe_count = gcd(piece_size, STRIPES)
    shape = (rows, piece_size // stripe_count)
    stripes = x.tiled(*shape)
    maxima = tn.var(tn.full(shape, -inf))
    sums = tn.var(tn.zeros(shape))
    for j in tn.loop(first, stop):
        scores = [tn.load(stripes[i, j * stripe_count + k], fill=-inf).to(tn.f32) for k in range(stripe_count)]
        new_maxima = reduce(tn.maximum, scores, maxima.copy())
        shift = _finite(new_maxima)
        sums.set(sums * tn.exp(maxima - shift) + sum(tn.exp(stripe - shift) for stripe in scores))
        maxima.set(new_maxima)
    return _merged(maxima, sums)


def _merged(maxima: tn.Tile, sums: tn.Tile) -> tuple[tn.Tile, tn.Tile]:
    """Each row's maximum and sum, from those of its parts."""
    row_max = maxima.max(axis=1)
    return row_max, (sums * tn.exp(maxima - _finite(row_max))).sum(axis=1)


def _finite(maxima: tn.Tile) -> tn.Tile:
    """What to subtract from scores. Those that are all -inf must not compute inf - inf."""
    return tn.where(maxima == -inf, 0.0, maxima)


def _normalise(x: tn.View, out: tn.View, row_max: tn.Tile, row_sum: tn.Tile) -> None:
    inverse_sum = 1 / row_sum
    weights = tn.exp(tn.load(x).to(tn.f32) - row_max)
    tn.store(out, (weights * inverse_sum).to(out.dtype))
