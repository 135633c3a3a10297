"""Keeps the operands of the chunk scan's matrix products within the range of f16.

A state is carried in f32, and may be far larger or smaller than f16 holds while the output is not. So an operand is
scaled by a power of two before it is rounded, and the product is scaled back. An accumulator is scaled to match for
the time of the product, so that the tensor cores can add into it.

bf16 has the range of f32, and needs none of this: for it, each function here does the plain thing.
"""

from collections.abc import Callable
from typing import NamedTuple

import turnout as tn
from turnout.kernels.mamba.steps import StepMap

TOP_EXPONENT = 14  # An operand's largest element is brought to at most 2 ** TOP_EXPONENT.
SMALLEST = 2.0**-26  # Zeros are scaled as if they held this, so that the scaled sum that they join stays finite.


class Scaling(NamedTuple):
    """A power of two for an operand, or one for each row, and its inverse. With neither, nothing is scaled."""

    factor: tn.Tile | None = None
    inverse: tn.Tile | None = None

    def apply(self, tile: tn.Tile) -> tn.Tile:
        return tile if self.factor is None else tile * self.factor

    def undone(self, tile: tn.Tile) -> tn.Tile:
        return tile if self.inverse is None else tile * self.inverse

    def undo(self, acc: tn.Var) -> None:
        if self.inverse is not None:
            acc *= self.inverse

    def shared(self, name: str) -> "Scaling":
        """Of rows, as vectors in shared memory."""
        return self._map(lambda column: tn.shared(column[:, 0], name=name))

    def row(self, k: tn.Index) -> "Scaling":
        return self._map(lambda vector: vector[k])

    def _map(self, function: Callable[[tn.Tile], tn.Tile]) -> "Scaling":
        return Scaling(*(function(tile) for tile in self if tile is not None))


def _factor_and_inverse(largest: tn.Tile, top_exponent: int = TOP_EXPONENT) -> tuple[tn.Tile, tn.Tile]:
    """The power of two that brings `largest` as near to 2 ** top_exponent as it can from below, and its inverse."""
    exponent = tn.ceil(tn.log2(tn.maximum(largest, SMALLEST))) - top_exponent
    return tn.exp2(-exponent), tn.exp2(exponent)


def scaling_for_state(state: tn.Tile, dtype: tn.DType) -> Scaling:
    """For each channel of the state, as C reads it."""
    return scaling_for_rows(state, dtype, TOP_EXPONENT)


def scaling_for_rows(tile: tn.Tile, dtype: tn.DType, top_exponent: int = 0) -> Scaling:
    """For each row. By default no element is left above 1, so that its product with any f16 fits f16 too."""
    if dtype is not tn.f16:
        return Scaling()
    return Scaling(*_factor_and_inverse(abs(tile).max(axis=-1), top_exponent))


def scaling_for_tile(tile: tn.Tile, dtype: tn.DType) -> Scaling:
    """One for all of a tile, which can then be multiplied along either axis."""
    if dtype is not tn.f16:
        return Scaling()
    return Scaling(*_factor_and_inverse(abs(tile).max()))


def sums_for_scores(step: tn.Tile, A_log2: tn.Tile, restarts: tn.Tile | None, dtype: tn.DType) -> tn.Tile | None:
    """For each token of some chunks, the sum of its chunk's steps so far, each as it has decayed by then."""
    if dtype is not tn.f16:
        return None
    decay = tn.exp2(step * A_log2)
    if restarts is not None:
        decay = tn.where(restarts, 0.0, decay)
    return tn.shared(tn.scan(_in_turn, StepMap(decay, abs(step)), axis=1).gain, name="heard")


def scaling_for_scores(scores: tn.Tile, step_sums: tn.Tile | None, k: tn.Index) -> Scaling:
    """For each row of chunk k's mixing matrix, whose elements are a score times a step that has since decayed.

    The largest score of the row bounds the first factor, and `sums_for_scores` the second. So the matrix itself need
    not be searched.
    """
    if step_sums is None:
        return Scaling()
    return Scaling(*_factor_and_inverse(abs(scores).max(axis=1) * step_sums[k][:, None]))


def _in_turn(earlier: StepMap, later: StepMap) -> StepMap:
    """The one map that does `earlier`, and then `later`. A decay of 0 forgets even an infinity."""

    def decayed(value: tn.Tile) -> tn.Tile:
        return tn.where(later.decay == 0, 0.0, value * later.decay)

    return StepMap(decayed(earlier.decay), decayed(earlier.gain) + later.gain)
