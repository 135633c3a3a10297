"""How a register tile lies over a block's threads, one axis at a time.

A thread's number is a row of digits: five lane bits, then the prime factors of the warp counts, and of the blocks
that share tiles. Along one axis, the element that a thread holds as its value `v` has the coordinate
`threads(thread) + values(v)`. A digit serves at most one axis of a tile; threads that differ only in a digit that
serves none hold copies.

For the accumulator of a matmul on 4 x 1 warps:

    rows      threads (2,2,2,2,2,2,2):(0,0,1,2,4,16,32)    values (2,M):(8,64)
    columns   threads (2,2,2,2,2,2,2):(2,4,0,0,0,0,0)      values (2,N):(1,8)
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from turnout.dsl.core import Layout, coalesce, composition, concatenate
from turnout.dsl.core.layout import from_modes
from turnout.dsl.dtypes import DType
from turnout.dsl.ir.expressions import Shape
from turnout.lowering.targets.limits import VECTOR_BYTES, WARP
from turnout.lowering.targets.mma_atoms import FragmentLayout

LANE_DIGITS = 5
USUAL_RUN = 4  # Runs so long are worth having, even where longer ones do not divide a thread's share.


@dataclass(frozen=True)
class AxisLayout:
    """Who holds what along one axis of a register tile."""

    threads: Layout
    """From a thread's number to the coordinate of its first value. It is flat, with one mode for each digit."""
    values: Layout
    """From a value's number to its distance from that first one. It is coalesced."""

    @property
    def count(self) -> int:
        """How many values each thread holds."""
        return int(self.values.size)

    @property
    def digits(self) -> frozenset[int]:
        """The digits of a thread's number that step along this axis."""
        return frozenset(n for n, (_, stride) in enumerate(self.threads.flat_modes) if stride)

    @property
    def run(self) -> int:
        """How many of a thread's first values are neighbours."""
        size, stride = self.values.flat_modes[0]
        return int(size) if stride == 1 else 1

    def __str__(self) -> str:
        return f"threads {coalesce(self.threads)}, values {self.values}"


def in_groups(axis_layout: AxisLayout, size: int) -> AxisLayout:
    """The layout of the first of every `size` of a thread's values."""
    firsts = composition(axis_layout.values, Layout(axis_layout.count // size, size))
    return AxisLayout(axis_layout.threads, coalesce(firsts))


def in_vectors(axis_layouts: Sequence[AxisLayout], axis: int, width: int) -> list[AxisLayout]:
    """The layouts of a tile that has one element for each vector of `width` neighbours along one axis."""
    return [in_groups(along, width) if n == axis else along for n, along in enumerate(axis_layouts)]


def _factors(number: int) -> tuple[int, ...]:
    prime = next((n for n in range(2, number + 1) if number % n == 0), None)
    return (prime, *_factors(number // prime)) if prime else ()


class Threads:
    """The digits of a block's threads, and the axis layouts that can be made from them."""

    def __init__(self, warps: tuple[int, int], blocks: int = 1) -> None:
        self.warps = warps
        down, across = _factors(warps[0]), _factors(warps[1]) + _factors(blocks)
        self.radices = (2,) * LANE_DIGITS + down + across
        self.lanes = range(LANE_DIGITS)
        self.warp_digits = (
            range(LANE_DIGITS, LANE_DIGITS + len(down)),
            range(LANE_DIGITS + len(down), len(self.radices)),
        )

    @property
    def count(self) -> int:
        return math.prod(self.radices)

    def axis_layout(self, strides: dict[int, int], values: Layout) -> AxisLayout:
        return AxisLayout(
            Layout(self.radices, tuple(strides.get(n, 0) for n in range(len(self.radices)))), coalesce(values)
        )

    def whole(self, extent: int) -> AxisLayout:
        """Every thread holds the whole axis."""
        return self.axis_layout({}, Layout(extent))

    def filled(self, strides: dict[int, int], extent: int) -> AxisLayout:
        """Those of the digits that fit an axis of this extent, with a thread's own values in the gaps between them."""
        kept, gaps, covered = {}, [], 1
        for digit, stride in sorted(strides.items(), key=lambda item: item[1]):
            span = stride * self.radices[digit]
            if stride % covered == 0 and extent % span == 0:
                gaps.append((stride // covered, covered))
                kept[digit], covered = stride, span
        return self.axis_layout(kept, from_modes([*gaps, (extent // covered, covered)]))

    def projected(self, axis_layouts: Sequence[AxisLayout], shape: Shape) -> tuple[AxisLayout, ...]:
        """The layouts of a tile of this shape that broadcasts to one with the given layouts."""
        return tuple(axis_layout if size > 1 else self.whole(1) for axis_layout, size in zip(axis_layouts, shape))

    def strides(self, digits: Iterable[int], first: int) -> dict[int, int]:
        """Compact strides for some digits."""
        strides = {}
        for digit in digits:
            strides[digit], first = first, first * self.radices[digit]
        return strides

    def fragment(
        self, matrix: FragmentLayout, axis: int, extent: int, shared_by: int | None, blocked: bool = False
    ) -> AxisLayout:
        """One axis of a matmul's operand or result, over which one warp's `matrix` is repeated.

        `shared_by` says which warps share the axis out: 0 for those down the rows, 1 for those across the columns, and
        None if each warp holds all of it. They take turns, matrix by matrix, or if `blocked` take one stretch each.
        """
        lanes, values = _along(matrix, axis)
        size = matrix.shape[axis]
        strides = {digit: int(lanes(1 << digit)) for digit in self.lanes}
        warps = 1
        if shared_by is not None:
            warps = self.warps[shared_by]
            strides |= self.strides(self.warp_digits[shared_by], extent // warps if blocked else size)
        repeats = Layout(extent // (size * warps), size if blocked else size * warps)
        return self.axis_layout(strides, concatenate(values, repeats))

    def coalesced(
        self, shape: Shape, runs: dict[int, int], taken: Sequence[frozenset[int] | None], reach: int | None = None
    ) -> dict[int, AxisLayout]:
        """Layouts for a tile's free axes, with which a warp's accesses to memory coalesce.

        `taken` has None for an axis whose layout is settled, and for a free one the digits that it must leave alone.
        `runs` names the axes along which memory is contiguous, with the number of elements in one access. Lanes are
        placed along those first, over at most `reach` elements while the other axes have room for them.
        """
        axes = sorted((n for n in range(len(shape)) if taken[n] is not None), key=lambda n: (n not in runs, -n))
        each_thread = max(math.prod(shape) // self.count, 1)
        first = {n: math.gcd(runs.get(n, 1), shape[n]) for n in axes}
        if reach is None:  # Narrower accesses are better than idle threads.
            first = {n: min(run, 1 << each_thread.bit_length() - 1) for n, run in first.items()}
            if math.prod(shape) % (self.count * USUAL_RUN) == 0:  # as for 20 elements each, which are no runs of 8
                first = {n: math.gcd(run, each_thread) for n, run in first.items()}
        covered = dict(first)
        strides: dict[int, dict[int, int]] = {n: {} for n in axes}

        def place(digit: int, wanted: Iterable[int], reach: int | None = reach) -> None:
            for n in wanted:
                if any(digit in used for used in strides.values()) or n not in axes or digit in (taken[n] or ()):
                    continue
                span = covered[n] * self.radices[digit]
                if shape[n] % span == 0 and not (reach and n in runs and span > reach):
                    strides[n][digit], covered[n] = covered[n], span

        for digit in self.lanes:
            place(digit, axes)
        for digits, axis in zip(self.warp_digits, (0, len(shape) - 1)):
            for digit in digits:
                place(digit, [axis] if reach is None else [])
        for digit in range(LANE_DIGITS, len(self.radices)):
            place(digit, reversed(axes))
        for digit in range(len(self.radices)):  # A tile of a few long rows would leave most threads idle.
            place(digit, axes, reach=None)
        return {
            n: self.axis_layout(strides[n], Layout((first[n], shape[n] // covered[n]), (1, covered[n]))) for n in axes
        }

    def chunks(self, shape: Shape, dtype: DType, axis: int) -> tuple[AxisLayout, ...]:
        """For copies of 16 bytes at a time. Eight lanes cover a line of the cache, and a row of a swizzled panel."""
        run = VECTOR_BYTES // dtype.bytes
        axis_layouts = self.coalesced(shape, {axis: run}, [frozenset()] * len(shape), reach=8 * run)
        return tuple(axis_layouts[n] for n in range(len(shape)))

    def pooled(self, rows: AxisLayout, columns: AxisLayout) -> tuple[AxisLayout, int]:
        """Where neighbouring lanes share the rows of a copy, each can look up other rows. Also gives how many share."""
        lanes = math.gcd(1 << len(columns.digits.intersection(self.lanes)), rows.count)
        strides = dict(enumerate(rows.threads.stride)) | self.strides(range(lanes.bit_length() - 1), rows.values(1))
        return self.axis_layout(strides, Layout(rows.count // lanes, rows.values(1) * lanes)), lanes

    def contiguous(self, axis_layout: AxisLayout) -> int:
        """How many neighbouring elements one access of a warp covers."""
        covered = axis_layout.run
        lane_strides = {stride for _, stride in axis_layout.threads.flat_modes[:LANE_DIGITS]}
        while covered in lane_strides and covered < WARP * axis_layout.run:
            covered *= 2
        return covered


@cache
def _along(matrix: FragmentLayout, axis: int) -> tuple[Layout, Layout]:
    """Projects a warp's matrix on one axis. It gives each lane's offset, and those of the values that differ there."""
    lanes, values = composition(Layout(matrix.shape, (1 - axis, axis)), matrix.layout)
    return lanes, from_modes((size, stride) for size, stride in values.flat_modes if stride)
