"""The online softmax: a softmax over scores that arrive a block at a time.

Each row keeps the greatest score so far, `row_max`, and the sum of its weights relative to that, `row_sum`. A block
that raises the maximum makes all earlier weights too large by one factor, so whatever was summed from them is
multiplied by its inverse:

    new_max    = max(row_max, max(scores))
    correction = exp(scale * (row_max - new_max))
    weights    = exp(scale * (scores - new_max))
    row_sum    = row_sum * correction + sum(weights)

The card has `exp2`, so log2(e) is folded into the scale, and each weight then costs one multiply-add and one `exp2`.
"""

from dataclasses import dataclass
from math import e, inf, log, log2, nan
from typing import NamedTuple

import turnout as tn
from turnout.kernels.attention.arguments import F32_MAX
from turnout.kernels.attention.axes import Condition

F32_LEAST = 2.0**-149  # the least f32 above zero
FP8_SHIFT = 8  # FP8 has little range below 1, so its weights are made 2 ** 8 times as large. The division undoes that.


def check_softmax(scale: tn.Tile, slack: float, dtype: tn.DType) -> None:
    """Refuses a scale or a slack whose weights would overflow. They reach 2 ** slack, in the inputs' dtype.

    f16 ends at 2 ** 16, and the rounding of a huge score takes two more powers. In bf16 the limit is the f32 sum of
    weighted values. FP8's weights are 256 times as large already.
    """
    tn.require(is_usable_scale(scale), "scale must be finite and not negative")
    most = {tn.f16: 13, tn.bf16: 32}.get(dtype, 0)
    tn.require(0 <= slack <= most, f"the schedule's slack must be from 0 to {most} for {dtype}, not {slack}")


def is_usable_scale(scale: tn.Tile) -> tn.Tile:
    """Whether a row's greatest score is still its greatest once it is scaled. The maximum is taken beforehand."""
    return (scale >= 0) & (scale < F32_MAX / 2)


@dataclass(frozen=True, eq=False, kw_only=True)
class Rates:
    """The softmax's scale in base 2. A weight is exp2(score * rate - row_max * rate).

    The first product is fused into the subtraction and the second is rounded, so they differ even for the greatest
    score. For huge scores that gap could overflow the weight. There f32 is too coarse to feel the scale's last bit, so
    a power of two stands in for the rate, and both products are exact.
    """

    scale: tn.Tile | float
    dtype: tn.DType  # what the weights are rounded to, for their product with the values
    exact: tn.Tile | float  # scale * log2(e)
    coarse: tn.Tile  # the power of two
    coarse_from: tn.Tile | float  # the size of maximum from which a row takes that
    lowest: tn.Tile  # where a maximum starts. It is finite, so that a row with no key computes no inf - inf.

    @staticmethod
    def of(scale: tn.Tile | float, dtype: tn.DType) -> "Rates":
        exact = tn.maximum(scale * log2(e), F32_LEAST)
        coarse = tn.exp2(tn.floor(tn.log2(tn.maximum(scale, F32_LEAST))))
        lowest = -F32_MAX / tn.maximum(coarse, 1.0)
        coarse_from = 2.0 ** (22 if dtype.is_fp8 else 26) / exact
        return Rates(scale=scale, dtype=dtype, exact=exact, coarse=coarse, coarse_from=coarse_from, lowest=lowest)

    def for_rows(self, row_max: tn.Tile) -> tn.Tile:
        """The rate that each row takes."""
        return tn.where(abs(row_max) < self.coarse_from, self.exact, self.coarse)

    def offset(self, row_max: tn.Tile, rate: tn.Tile) -> tn.Tile:
        """What is subtracted from `score * rate` to give a weight's power of two."""
        return row_max * rate - FP8_SHIFT if self.dtype.is_fp8 else row_max * rate


class Totals(NamedTuple):
    """What the softmax knows of each row once it has seen every block."""

    lse: tn.Tile  # the log-sum-exp of the scaled scores: -inf for a row with no key
    row_sum: tn.Tile
    divisor: tn.Tile  # `row_sum`, with the greatest weight rounded as it was for the product with the values

    def normaliser(self, factor: tn.Tile | float) -> tn.Tile:
        """What turns a sum of weighted values into `factor` times their mean. A row with no key gives zeros."""
        return tn.where(self.row_sum == 0, 0.0, factor / self.divisor)


class OnlineSoftmax:
    """The state of a tile's rows. For each block call `raise_max` and then `weights`, and at the end `finish`.

    With a `slack`, a row keeps its old maximum until a score passes it by that many powers of two. The result is the
    same, and most blocks then have a correction of exactly 1, whose product the schedule can skip.

    A row for which `is_valid` is false starts with a maximum of NaN. That stays, and makes all its results NaN.
    """

    def __init__(self, rows: int, rates: Rates, slack: float, is_valid: Condition) -> None:
        self.rates = rates
        self.slack = slack
        self.row_max = tn.var(tn.full((rows, 1), tn.where(is_valid, rates.lowest, nan)))
        self.row_sum = tn.var(tn.zeros((rows, 1)))

    def raise_max(self, scores: tn.Tile) -> tuple[tn.Tile, tn.Tile]:
        """Takes in a block's maximum. Gives the new one, and the correction for all that was summed before."""
        new_max = tn.maximum(self.row_max, scores.max(axis=1))
        if self.slack:
            new_max = tn.where((new_max - self.row_max) * self.rates.exact > self.slack, new_max, self.row_max)
        correction = tn.exp2((self.row_max - new_max) * self.rates.exact)
        self.row_sum *= correction
        self.row_max.set(new_max)
        return new_max, correction

    def weights(self, scores: tn.Tile, new_max: tn.Tile) -> tn.Tile:
        """A block's weights, in f32 and not yet divided by their sum."""
        rate = self.rates.for_rows(new_max)
        weights = tn.exp2(scores * rate - self.rates.offset(new_max, rate))
        self.row_sum += weights.partial_sum(axis=1)  # The threads of a row add their parts only once, in `finish`.
        return weights

    def finish(self) -> Totals:
        """Each row's log-sum-exp, and the divisor of its output.

        The greatest score's own weight is not quite 1: its offset was rounded, and it was rounded again for the product
        with the values. With both errors taken out, a row that one key rules gives exactly that key's scaled score, and
        its value. The backward pass subtracts these from its own, where for large scores a last bit is a large error.
        """
        row_max = self.row_max
        is_number = row_max == row_max
        row_sum = tn.where(is_number, self.row_sum.total(), nan)  # A NaN counts even if no block was walked.

        # The rates are worked out again, since keeping the main loop's in registers until here would lengthen it.
        rates = Rates.of(self.rates.scale, self.rates.dtype)
        rate = rates.for_rows(row_max)
        offset = rates.offset(row_max, rate)
        top_score = tn.rounded_mul(row_max, rates.scale)
        own_power = row_max * rate - offset
        own_weight = tn.exp2(own_power)
        lse = tn.where(row_sum == 0, -inf, top_score + (tn.log2(row_sum) - own_power) * log(2))
        divisor = row_sum + (own_weight.to(rates.dtype) - own_weight)
        return Totals(lse=lse, row_sum=row_sum, divisor=divisor)
