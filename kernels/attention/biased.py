"""Attention with a tensor added to its scores, through the score hook."""

from math import nan
from typing import Annotated

import turnout as tn
from turnout.kernels.attention import attention

BIAS_DTYPE = tn.Switch("bias_dtype", tn.f16, tn.bf16, tn.f32)


def biased(
    score: tn.Tile,
    batch: tn.Index,
    head: tn.Tile,
    query: tn.Tile,
    key: tn.Tile,
    *,
    bias: Annotated[tn.In, BIAS_DTYPE, "rows", "heads", "seq_q", "seq_k", tn.Strides(unit=None)],
    first_query: tn.i32,
) -> tn.Tile:
    """Adds the bias. A score for which it has no entry becomes NaN.

    A hook knows a query by its position, so `first_query` gives that of the bias's first row: seq_k - seq_q.
    """
    return score + tn.load(bias[batch, head, query - first_query, key], fill=nan)


attention_biased = attention.bind(score=biased)
