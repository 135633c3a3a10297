"""The backward pass of `attention_biased`, which can also give the gradient of the bias."""

from typing import Annotated

import turnout as tn
from turnout.kernels.attention.arguments import ANY_STRIDES
from turnout.kernels.attention.backward import attention_backward
from turnout.kernels.attention.backward_hooks import Learned
from turnout.kernels.attention.biased import BIAS_DTYPE

# The first three sizes are those of the scores, or 1 where the bias broadcasts. Its gradient is then summed in place.
BIAS_SHAPE = "bias_rows", "bias_heads", "bias_queries", "seq_k"
Bias = Annotated[tn.In, BIAS_DTYPE, *BIAS_SHAPE, ANY_STRIDES]
# A mask of padding is the same for all queries. It then takes one load for each key, and not one for each score.
BY_KEY = tn.Flag("by_key", pick=lambda bias: bias.shape[2] == 1)
LEARNS_BIAS = tn.Flag("learns_bias", pick=lambda dbias: tn.given(dbias))


def biased(
    score: tn.Tile,
    batch: tn.Index,
    head: tn.Tile,
    query: tn.Tile,
    key: tn.Tile,
    *,
    bias: Bias,
    first_query: tn.i32,
    by_key: Annotated[bool, BY_KEY],
) -> tn.Tile:
    """As in the forward pass, `first_query` is the position of the first query: seq_k - seq_q."""
    rows, heads, _, _ = bias.shape
    entry = 0 if by_key else query - first_query
    return score + tn.load(bias[tn.minimum(batch, rows - 1), tn.minimum(head, heads - 1), entry, key])


def learned(
    *,
    bias: Bias,
    dbias: Annotated[tn.InOut, tn.f32, *BIAS_SHAPE, tn.Strides(align=4)] = tn.absent,
    learns_bias: Annotated[bool, LEARNS_BIAS],
) -> Learned:
    """The gradient is added to `dbias`, if that is given."""
    return [(bias, dbias)] if learns_bias else []


attention_backward_biased_learned = attention_backward.bind(score=biased, learned=learned)
