"""The softmax, backward: from a block's products to its weights, and to the gradient of its scores."""

from math import e, log2
from typing import NamedTuple

import turnout as tn
from turnout.kernels.attention.masks import Mask


class BlockGradient(NamedTuple):
    """Both are rounded to the inputs' dtype, as operands of the products that follow."""

    weights: tn.Tile
    dscores: tn.Tile  # by the scaled scores, so the gradients of q and k still need the scale


class SoftmaxGradient:
    """Make it outside the launches, so that the host works out its factors. `cap` is None without a soft cap."""

    def __init__(self, scale: tn.Tile, cap: tn.Tile | None, dtype: tn.DType) -> None:
        self.dtype = dtype
        # A score is `scale * product`, or with a cap, `cap * tanh(scale / cap * product)`.
        self.inner_scale = None if cap is None else scale / cap
        self.outer_scale = scale if cap is None else cap
        self.rate = self.outer_scale * log2(e)

    def of_block(
        self,
        products: tn.Tile,
        dweights: tn.Tile,
        *,
        lse: tn.Tile,
        delta: tn.Tile,
        mask: Mask,
        first_column: tn.Index,
        needs_care: tn.Tile,
    ) -> BlockGradient:
        """`products` is q @ k.T and `dweights` is dout @ v.T, or both are transposed, as `mask` then is.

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
        dscores = weights * (dweights - delta)
        narrow_weights = weights.to(self.dtype)
        if self.inner_scale is not None:
            dscores = dscores * (1 - scores * scores)  # the derivative of tanh
        return BlockGradient(weights=narrow_weights, dscores=dscores.to(self.dtype))
