"""The softmax, backward: from a block's products to its weights, and to the gradient of its scores."""

from math import e, log2
from typing import NamedTuple

import turnout as tn
from turnout.kernels.attention.masks import Mask


class Weights(NamedTuple):
    """Those of one block."""

    narrow: tn.Tile  # rounded to the inputs' dtype, as an operand of the product for dv
    slopes: tn.Tile  # what takes a weight's gradient, less delta, to that of its scaled score


class SoftmaxGradient:
    """Make it outside the launches, so that the host works out its factors. `cap` is None without a soft cap."""

    def __init__(self, scale: tn.Tile, cap: tn.Tile | None, dtype: tn.DType) -> None:
        self.dtype = dtype
        # A score is `scale * product`, or with a cap, `cap * tanh(scale / cap * product)`.
        self.inner_scale = None if cap is None else scale / cap
        self.outer_scale = scale if cap is None else cap
        self.rate = self.outer_scale * log2(e)

    def weights(
        self, products: tn.Tile, *, lse: tn.Tile, mask: Mask, first_column: tn.Index, needs_care: tn.Tile
    ) -> Weights:
        """`products` is q @ k.T, or is transposed, as `mask` then is.

        `needs_care` splits the caller's loop in two. The careful copy applies the mask, and rounds each score as the
        forward pass did.
        """
        scores = products if self.inner_scale is None else tn.tanh(products * self.inner_scale)
        power = tn.var(scores * self.rate - lse)
        with tn.when(needs_care, split=True):
            # A row's top score went through these two roundings on its way into `lse`, so they cancel exactly.
            in_base_2 = tn.rounded_mul(scores * self.outer_scale, log2(e))
            power.set(mask.apply(in_base_2 - lse, first_column))
        weights = tn.exp2(power)
        narrow = weights.to(self.dtype)
        if self.inner_scale is None:
            return Weights(narrow=narrow, slopes=weights)
        return Weights(narrow=narrow, slopes=weights * (1 - scores * scores))  # with the derivative of tanh

    def dscores(self, weights: Weights, dweights: tn.Tile, delta: tn.Tile) -> tn.Tile:
        """`dweights` is dout @ v.T, or its transpose. The gradients of q and k still need the scale."""
        if self.inner_scale is None:
            return (weights.slopes * (dweights - delta)).to(self.dtype)
        # A cap leaves no registers for delta while `dweights` is on its way, so that is used first.
        return (tn.rounded_mul(weights.slopes, dweights) - weights.slopes * delta).to(self.dtype)
