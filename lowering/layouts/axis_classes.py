"""Classes of tiles' axes that must have one layout, as layout inference builds them up.

Two classes are *neighbours* if some tile has an axis in each. A digit of a thread's number serves one axis of a tile at
most, so neighbours cannot be merged, and their layouts cannot share a digit.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from turnout.dsl.ir.expressions import Value
from turnout.lowering.layouts.axis_layouts import AxisLayout

Axis = tuple[Value, int]


@dataclass(eq=False)
class AxisClass:
    members: list[Axis]
    neighbours: set[AxisClass] = field(default_factory=set)
    axis_layout: AxisLayout | None = None
    fixed_by: str | None = None
    run: int = 0
    """The widest access along it, in elements, if memory is contiguous there."""
    added_run: int = 0
    """The widest vector that is added atomically along it. With a longer run, each would add to half of its sectors."""

    @property
    def digits_beside(self) -> frozenset[int]:
        """The digits that it must leave alone, since a neighbour has them."""
        return frozenset(digit for other in self.neighbours if other.axis_layout for digit in other.axis_layout.digits)

    def accepts(self, axis_layout: AxisLayout | None) -> bool:
        if axis_layout is None:
            return True
        if self.axis_layout:
            return self.axis_layout == axis_layout
        return axis_layout.digits.isdisjoint(self.digits_beside)

    def can_merge(self, other: AxisClass) -> bool:
        return other not in self.neighbours and self.accepts(other.axis_layout) and other.accepts(self.axis_layout)


class AxisClasses(dict[Axis, AxisClass]):
    def add(self, tile: Value) -> None:
        """Gives each axis of a new tile a class of its own."""
        own = [AxisClass([(tile, n)]) for n in range(len(tile.shape))]
        for n, group in enumerate(own):
            group.neighbours = set(own) - {group}
            self[tile, n] = group

    def of(self, tile: Value) -> list[AxisClass]:
        return [self[tile, n] for n in range(len(tile.shape))]

    def merge(self, one: Axis, other: Axis) -> None:
        kept, merged = sorted((self[one], self[other]), key=lambda group: -len(group.members))
        if kept is merged:
            return
        kept.axis_layout = kept.axis_layout or merged.axis_layout
        kept.fixed_by = kept.fixed_by or merged.fixed_by
        kept.run = max(kept.run, merged.run)
        kept.added_run = max(kept.added_run, merged.added_run)
        kept.members += merged.members
        kept.neighbours |= merged.neighbours
        for neighbour in merged.neighbours:
            neighbour.neighbours.remove(merged)
            neighbour.neighbours.add(kept)
        self.update(dict.fromkeys(merged.members, kept))
