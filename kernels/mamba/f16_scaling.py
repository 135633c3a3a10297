"""Keeps the operands of the chunk scan's matrix products within the range of f16.

A state is carried in f32, and may be far larger or smaller than f16 holds while the output is not. So an operand is
scaled by a power of two before it is rounded, and the product is scaled back. bf16 has the range of f32, and needs
none of this: for it, each function here does the plain thing.
"""

from typing import NamedTuple

import turnout as tn
from turnout.kernels.mamba.steps import StepMap

TOP_EXPONENT = 14  # An operand's largest element is brought to at most 2 ** TOP_EXPONENT.
SMALLEST = 2.0**-26  # Zeros are scaled as if they held this, so that the scaled sum that they join stays finite.


class Scaling(NamedTuple):
    """A power of two for an operand, or one for each of its rows, and its inverse. With neither, nothing is scaled."""

    factor: tn.Tile | None = None
    inverse: tn.Tile | None = None

    def apply(self, tile: tn.Tile) -> tn.Tile:
        return tile if self.factor is None else tile * self.factor

    def accumulate(self, acc: tn.Var, decay: tn.Tile, left: tn.Tile, right: tn.Tile) -> None:
        """Sets `acc` to `acc * decay + left @ right`, with this scaling taken back out of `left`.

        The accumulator is scaled to match for the time of the product, so that the tensor cores can add into it.
        """
        acc *= self.apply(decay)
        acc += left @ right
        if self.inverse is not None:
            acc *= self.inverse


def _factor_and_inverse(largest: tn.Tile, top_exponent: int = TOP_EXPONENT) -> tuple[tn.Tile, tn.Tile]:
    """The power of two that brings `largest` as near to 2 ** top_exponent as it can from below, and its inverse."""
    exponent = tn.ceil(tn.log2(tn.maximum(largest, SMALLEST))) - top_exponent
    return tn.exp2(-exponent), tn.exp2(exponent)


def read_state(C: tn.Tile, state: tn.Tile) -> tn.Tile:
    """`C @ state.T`. The state goes through shared memory in 16 bits, with a scaling for each of its channels."""
    if C.dtype is not tn.f16:
        return C @ tn.shared(state.to(C.dtype), name="state").T
    factor, inverse = _factor_and_inverse(abs(state).max(axis=1))
    column_scales = tn.shared(inverse[:, 0], name="inverse")  # The state's rows are the product's columns.
    scaled_state = tn.shared((state * factor).to(tn.f16), name="state")
    return (C @ scaled_state.T) * column_scales


def scaling_for_state_update(weights: tn.Tile, dtype: tn.DType) -> Scaling:
    """For the weights with which a chunk's x enters the state. With none above 1, their product fits f16 as x does."""
    if dtype is not tn.f16:
        return Scaling()
    largest = abs(weights).max(axis=0)[0]
    return Scaling(*_factor_and_inverse(largest, top_exponent=0))


def scaling_for_scores(
    scores: tn.Tile, step: tn.Tile, A_log2: tn.Tile, restarts: tn.Tile | None, dtype: tn.DType
) -> Scaling:
    """For each row of a chunk's mixing matrix, whose elements are a score times a step that has since decayed.

    The largest score of the row bounds the first factor. The sum of all the steps up to the row's token, each as it
    has decayed by then, bounds the second. So the matrix itself need not be searched.
    """
    if dtype is not tn.f16:
        return Scaling()
    decay = tn.exp2(step * A_log2)
    if restarts is not None:
        decay = tn.where(restarts, 0.0, decay)
    step_sums = tn.scan(_in_turn, StepMap(decay, abs(step)), axis=0).gain
    largest_score = abs(scores).max(axis=1)
    bound = largest_score * tn.shared(step_sums, name="heard")[:, None]
    return Scaling(*_factor_and_inverse(bound))


def _in_turn(earlier: StepMap, later: StepMap) -> StepMap:
    """The one map that does `earlier`, and then `later`. A decay of 0 forgets even an infinity."""

    def decayed(value: tn.Tile) -> tn.Tile:
        return tn.where(later.decay == 0, 0.0, value * later.decay)

    return StepMap(decayed(earlier.decay), decayed(earlier.gain) + later.gain)
