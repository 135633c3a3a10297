"""The softmax, backward: from a block's products to its weights, and to the gradient of its scores."""

from collections.abc import Callable
from dataclasses import dataclass
from math import e, inf, log2

import turnout as tn
from turnout.kernels.attention.axes import Condition
from turnout.kernels.attention.backward_hooks import BackwardHooks, Learned
from turnout.kernels.attention.backward_masks import TransposedMask
from turnout.kernels.attention.dropout import Draws, Odds
from turnout.kernels.attention.masks import Mask, rows_and_columns


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoreBlock:
    """Where one step's scores lie. Their rows are queries, or if the mask is transposed, keys."""

    batch: tn.Index
    head: tn.Index
    mask: Mask
    first_column: tn.Index
    needs_care: Condition  # whether to apply the mask, and to round each score as the forward pass did
    is_partial: tn.Tile | None  # under a block mask: whether the user's `visible` applies
    draws: Draws | None  # the sequence's, with dropout
    column_warps: int  # how many warps share the columns

    @property
    def is_transposed(self) -> bool:
        return isinstance(self.mask, TransposedMask)

    def place(self, scores: tn.Tile) -> tuple[tn.Index, tn.Index, tn.Index, tn.Index]:
        """The sequence, the head, the queries' positions and the keys, as a user's function takes them."""
        row, column = rows_and_columns(scores)
        if isinstance(self.mask, TransposedMask):
            return self.batch, self.head, self.mask.position_of(self.first_column + column), self.mask.first_row + row
        return self.batch, self.head, self.mask.position(row), self.first_column + column

    def kept(self, shape: tuple[int, ...]) -> tn.Tile | None:
        """Which weights dropout keeps, or None without it."""
        if self.draws is None:
            return None
        first_query, first_key = self.mask.first_row, self.first_column
        if self.is_transposed:
            first_query, first_key = first_key, first_query
        return self.draws.kept(
            shape,
            head=self.head,
            first_query=first_query,
            first_key=first_key,
            transposed=self.is_transposed,
            column_warps=self.column_warps,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Weights:
    """Those of one block, with what their gradient needs."""

    exact: tn.Tile  # in f32, before dropout
    narrow: tn.Tile  # after dropout, and rounded to the inputs' dtype: an operand of the product for dv
    kept: tn.Tile | None  # by dropout
    slopes: tn.Tile | None  # with a cap: the derivative of its tanh, times the weights unless a hook comes between
    pullback: Callable[[tn.Tile], tn.Tile] | None  # that of the user's score function


class SoftmaxGradient:
    """Make it outside the launches, so that the host works out its factors. `cap` is None without a soft cap."""

    def __init__(
        self, scale: tn.Tile, cap: tn.Tile | None, dtype: tn.DType, hooks: BackwardHooks, odds: Odds | None
    ) -> None:
        self.dtype, self.hooks, self.odds = dtype, hooks, odds
        # A score is `scale * product`, or with a cap, `cap * tanh(scale / cap * product)`.
        self.inner_scale = None if cap is None else scale / cap
        self.outer_scale = scale if cap is None else cap
        self.rate = self.outer_scale * log2(e)

    def prepared(self, lse: tn.Tile) -> tn.Tile:
        """Log-sum-exps as `weights` takes them.

        That is in base 2, unless there is a score function. A bias may be the least float, which would overflow there.
        """
        return lse if self.hooks.score else lse * log2(e)

    def weights(
        self, products: tn.Tile, block: ScoreBlock, lse: tn.Tile, excess: tn.Tile | float = 0.0, learned: Learned = ()
    ) -> Weights:
        """`products` is q @ k.T, or its transpose. Only one launch may ask for the gradients of what is `learned`."""
        scores = products if self.inner_scale is None else tn.tanh(products * self.inner_scale)
        place, pullback = block.place(scores), None
        if hook := self.hooks.score:
            changed, pullback = tn.vjp(lambda x: hook(x, *place), scores * self.outer_scale, gradients=learned)
            power = tn.var(changed * log2(e) - lse * log2(e))
        else:
            power = tn.var(scores * self.rate - lse)

        # Listed blocks come in any order, so they branch. Otherwise the caller's loop is split, with no test in it.
        with tn.when(block.needs_care, split=block.is_partial is None):
            if hook:  # It may round a huge score otherwise than it did forward, which must not overflow the weight.
                in_base_2 = tn.minimum(changed - lse, 0.0) * log2(e) - excess
                power.set(block.mask.apply(in_base_2, block.first_column))
            else:  # A row's top score went through these two roundings on its way into `lse`, so they cancel exactly.
                in_base_2 = tn.rounded_mul(scores * self.outer_scale, log2(e))
                power.set(block.mask.apply(in_base_2 - lse, block.first_column))
            if self.hooks.visible and block.is_partial is not None:
                power.set(tn.where(self.hooks.visible(*place) | ~block.is_partial, power, -inf))
        if self.hooks.visible and block.is_partial is None:
            power.set(tn.where(self.hooks.visible(*place), power, -inf))

        exact = tn.exp2(power)
        kept = block.kept(scores.shape)
        narrow = (exact if kept is None else tn.where(kept, exact, 0.0)).to(self.dtype)
        slopes = None
        if self.inner_scale is not None:
            slopes = 1 - scores * scores if pullback else exact * (1 - scores * scores)
        return Weights(exact=exact, narrow=narrow, kept=kept, slopes=slopes, pullback=pullback)

    def dscores(self, weights: Weights, dweights: tn.Tile, delta: tn.Tile) -> tn.Tile:
        """`dweights` is dout @ v.T, or its transpose. The gradients of q and k still need the scale."""
        if self.odds and weights.kept is not None:
            dweights = tn.where(weights.kept, dweights, 0.0) * self.odds.scale
        if weights.pullback:
            dscores = weights.pullback(weights.exact * (dweights - delta))
            return (dscores if weights.slopes is None else dscores * weights.slopes).to(self.dtype)
        if weights.slopes is None:
            return (weights.exact * (dweights - delta)).to(self.dtype)
        # A cap leaves no registers for delta while `dweights` is on its way, so that is used first.
        return (tn.rounded_mul(weights.slopes, dweights) - weights.slopes * delta).to(self.dtype)
