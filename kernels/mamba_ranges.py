"""Keeps the chunk scan's operands within the range of f16.

A state is carried in f32, and may be far larger or smaller than f16 holds while the output is not. So each row of an
operand is scaled by a power of two before it is rounded, and the product is scaled back. bf16 has the range of f32,
and needs none of this.
"""

from typing import Any, NamedTuple

import turnout as tn

TOP = 14  # A row's largest element is brought to just under 2^TOP.
LEAST = 2.0**-26  # A row of zeros is scaled as if it held this, so that the scaled sum that it joins stays finite.


class Narrowed(NamedTuple):
    """A matrix in 16 bits. Its rows were multiplied by `scale`, and `unit` undoes that. For bf16 both are None."""

    tile: tn.Tile
    scale: Any = None
    unit: Any = None

    def read_by(self, left: tn.Tile, name: str) -> Any:
        """left @ this matrix.T. The matrix goes through shared memory, where schedules know it by `name`."""
        units = None if self.unit is None else tn.shared(self.unit[:, 0], name="units")
        product = left @ tn.shared(self.tile, name=name).T
        return product if units is None else product * units

    def add_product(self, total: Any, kept: tn.Tile, right: tn.Tile) -> None:
        """Sets the variable `total` to total * kept + this matrix @ right."""
        total *= kept if self.scale is None else kept * self.scale
        total += self.tile @ right
        if self.unit is not None:
            total *= self.unit


def narrowed(matrix: tn.Tile, dtype: Any) -> Narrowed:
    """An f32 matrix as an operand of tensor cores."""
    if dtype is not tn.f16:
        return Narrowed(matrix.to(dtype))
    scale, unit = scaling(abs(matrix).max(axis=1), TOP)
    return Narrowed((matrix * scale).to(dtype), scale, unit)


def scaling(largest: tn.Tile, top: int) -> tuple[tn.Tile, tn.Tile]:
    """The power of two that brings `largest` to just under 2^top, and its inverse."""
    power = tn.ceil(tn.log2(tn.maximum(largest, LEAST))) - top
    return tn.exp2(-power), tn.exp2(power)
