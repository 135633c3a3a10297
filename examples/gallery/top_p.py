"""Top-p sampling with no sort, by rejection.

A token is in the nucleus if the likelier tokens have less than p between them. So draw one, and add those up. If they
have too much, no token as unlikely as this one is in the nucleus either, and the next draw is among the likelier alone.
"""

from typing import Annotated

import turnout as tn

ALIGN = tn.Strides(align=tn.Switch("align", 16, 4))


def likelier(piece: tn.View, floor: tn.Tile) -> tn.Tile:
    """The probabilities above `floor`, and zeros for the rest."""
    probabilities = tn.load(piece)
    return tn.where(probabilities > floor, probabilities, 0.0)


def find(pieces: tn.Tiling, size: int, floor: tn.Tile, target: tn.Tile) -> tn.Tile:
    """The token at which the running sum passes `target`, or the last one if rounding leaves the sum short of it."""
    piece, within, left = tn.var(0), tn.var(0.0), tn.var(target)
    for j in tn.loop(pieces.shape[0]):
        mass = likelier(pieces[j], floor).sum()
        with tn.when(mass > 0):
            piece.set(j)
            within.set(left)
        left -= mass
        tn.break_if(left < 0)
    weights = likelier(pieces[piece], floor)
    (offsets,) = tn.indices((size,))
    is_reached = (weights > 0) & (tn.cumsum(weights, axis=0) - weights <= within)
    return tn.where(is_reached, piece * size + offsets, -1).max()


@tn.kernel(schedule=tn.Schedule(tile=(4096,)), check_inputs=lambda: {"p": 0.5})
def top_p(
    plan: tn.Schedule,
    probabilities: Annotated[tn.In, tn.f32, "rows", "vocabulary", ALIGN],
    tokens: Annotated[tn.Out, tn.i64, "rows"],
    p: tn.f32,
    seed: tn.i64,
) -> None:
    """Draws a token from the nucleus of each row, which must sum to 1. Tokens that tie are in it together."""
    (size,), rows = plan.tile, probabilities.shape[0]
    tn.require((p > 0) & (p <= 1), "p must be above 0, and at most 1")
    for (row,) in tn.tiles(rows):
        pieces = probabilities[row].tiled(size)
        token, floor, mass = tn.var(-1), tn.var(0.0), tn.var(1.0)
        for trip in tn.while_loop(lambda: mass >= p):
            token.set(find(pieces, size, floor, mass * tn.rand(seed, trip * rows + row)))
            floor.set(tn.load(probabilities[row, token]))
            above = tn.var(tn.zeros((1,)))
            for j in tn.loop(pieces.shape[0]):
                above += likelier(pieces[j], floor).partial_sum(axis=0)
            mass.set(above.total()[0])
        tn.store(tokens[row], token.to(tn.i64))
