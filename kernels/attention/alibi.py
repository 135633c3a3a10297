"""ALiBi (attention with linear biases): each head lowers a score in proportion to its key's distance from its query."""

from math import nan
from typing import Annotated

import turnout as tn
from turnout.kernels.attention import attention
from turnout.kernels.attention.arguments import ANY_STRIDES
from turnout.kernels.attention.backward import attention_backward


def sloped(
    score: tn.Tile,
    batch: tn.Index,
    head: tn.Tile,
    query: tn.Tile,
    key: tn.Tile,
    *,
    slopes: Annotated[tn.In, tn.f32, "batch", "heads", ANY_STRIDES],
) -> tn.Tile:
    """A sequence for which `slopes` has no row gets NaN."""
    slope = tn.load(slopes[batch, head], fill=nan)
    # A conversion is slow, so the queries and the keys are converted once each, and not every difference.
    distance = abs(query.to(tn.f32) - key.to(tn.f32))
    return score - slope * distance


attention_sloped = attention.bind(score=sloped)
attention_backward_sloped = attention_backward.bind(score=sloped)
