"""Keeps the chunk scan's operands within the range of f16.

A state is carried in f32, and may be far larger or smaller than f16 holds while the output is not. So an operand is
scaled by a power of two before it is rounded, and the product is scaled back. bf16 has the range of f32, and needs
none of this.
"""

from typing import Any, NamedTuple

import turnout as tn

TOP = 14  # An operand's largest element is brought to just under 2^TOP.
LEAST = 2.0**-26  # Zeros are scaled as if they held this, so that the scaled sum that they join stays finite.


class Scaling(NamedTuple):
    """A power of two for an operand, or for each of its rows, and its inverse. With neither, nothing is scaled."""

    factor: Any = None
    inverse: Any = None

    @staticmethod
    def to_fit(largest: tn.Tile, top: int = TOP) -> "Scaling":
        """The one that brings `largest` to just under 2^top."""
        power = tn.ceil(tn.log2(tn.maximum(largest, LEAST))) - top
        return Scaling(tn.exp2(-power), tn.exp2(power))

    def applied(self, tile: tn.Tile) -> Any:
        return tile if self.factor is None else tile * self.factor

    def add_product(self, total: Any, kept: tn.Tile, left: tn.Tile, right: tn.Tile) -> None:
        """Sets the variable `total` to total * kept + left @ right, where this was applied to `left` beforehand."""
        total *= self.applied(kept)
        total += left @ right
        if self.inverse is not None:
            total *= self.inverse


def read_state(reads: tn.Tile, state: tn.Tile) -> Any:
    """reads @ state.T. The state goes through shared memory in 16 bits, where schedules know it by that name."""
    if reads.dtype is not tn.f16:
        return reads @ tn.shared(state.to(reads.dtype), name="state").T
    scaling = Scaling.to_fit(abs(state).max(axis=1))
    inverse = tn.shared(scaling.inverse[:, 0], name="inverse")
    return reads @ tn.shared(scaling.applied(state).to(tn.f16), name="state").T * inverse


def scaling_for_writes(outward: tn.Tile, dtype: Any) -> Scaling:
    """For the factors by which a chunk's x is written to the state. With none above 1, that fits f16 as x does."""
    return Scaling.to_fit(abs(outward).max(axis=0)[0], top=0) if dtype is tn.f16 else Scaling()


def scaling_for_pairs(pairs: tn.Tile, step: tn.Tile, rate: tn.Tile, restarts: tn.Tile | None, dtype: Any) -> Scaling:
    """For each row of a chunk's mixing matrix, whose elements are one of `pairs` times a step that has decayed.

    The sum of all the steps that a token hears, each as it has decayed by then, bounds the second factor.
    """
    if dtype is not tn.f16:
        return Scaling()
    decay = tn.exp2(step * rate)
    decay = decay if restarts is None else tn.where(restarts, 0.0, decay)
    _, heard = tn.scan(_chained, (decay, abs(step)), axis=0)
    largest = abs(pairs).max(axis=1)
    return Scaling.to_fit(largest * tn.shared(heard, name="heard")[:, None])


def _chained(earlier: Any, later: Any) -> tuple[tn.Tile, tn.Tile]:
    """Each is a map from a sum to sum * decay + gain. A decay of 0 forgets even an infinity."""
    decay, gain = later
    kept_decay, kept_gain = (tn.where(decay == 0, 0.0, each * decay) for each in earlier)
    return kept_decay, kept_gain + gain
