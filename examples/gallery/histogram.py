"""A histogram: how often each token of a vocabulary occurs."""

from typing import Annotated

import turnout as tn


@tn.kernel(schedule=tn.Schedule(tile=(2048,)))
def histogram(
    plan: tn.Schedule,
    tokens: Annotated[tn.In, tn.i64, "n"],
    counts: Annotated[tn.InOut, tn.i32, "bins"],
) -> None:
    """Adds one to counts[t] for each token t. A token that has no bin is left out."""
    pieces = tokens.tiled(*plan.tile)
    for (i,) in tn.tiles(pieces.shape[0]):
        bins = tn.load(pieces[i], fill=-1)  # Past the last token there is no bin either.
        tn.store(counts[bins], 1, add=True)
