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
from turnout.dsl.dtypes import DType
from turnout.dsl.ir.expressions import Shape
from turnout.lowering.targets.archs import VECTOR_BYTES, WARP

LANE_DIGITS = 5

# CuTe's thread-value layout for the 16 x 8 accumulator of mma.sync. Each warp of a wgmma holds the same, and so
# does each half of an A operand.
ACCUMULATOR_ATOM = Layout(((4, 8), (2, 2)), ((32, 1), (16, 8)))
ATOM_SHAPE = (16, 8)


@dataclass(frozen=True)
class Spread:
    threads: Layout  # flat, with one mode for each digit
    values: Layout  # coalesced

    @property
    def count(self) -> int:
        """How many values each thread holds."""
        return int(self.values.size)

    @property
    def digits(self) -> frozenset[int]:
        return frozenset(n for n, (_, stride) in enumerate(self.threads.flat_modes) if stride)

    @property
    def run(self) -> int:
        """How many of a thread's first values are neighbours."""
        size, stride = self.values.flat_modes[0]
        return int(size) if stride == 1 else 1

    def __str__(self) -> str:
        return f"threads {coalesce(self.threads)}, values {self.values}"


def in_vectors(spreads: Sequence[Spread], axis: int, width: int) -> list[Spread]:
    """The spreads of the first elements of vectors that run along one axis."""
    return [
        Spread(spread.threads, coalesce(composition(spread.values, Layout(spread.count // width, width))))
        if n == axis
        else spread
        for n, spread in enumerate(spreads)
    ]


def _factors(number: int) -> tuple[int, ...]:
    prime = next((n for n in range(2, number + 1) if number % n == 0), None)
    return (prime, *_factors(number // prime)) if prime else ()


class Threads:
    """The digits of a block's threads, and the spreads that can be made from them."""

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

    def spread(self, strides: dict[int, int], values: Layout) -> Spread:
        return Spread(
            Layout(self.radices, tuple(strides.get(n, 0) for n in range(len(self.radices)))), coalesce(values)
        )

    def whole(self, extent: int) -> Spread:
        """Every thread holds the whole axis."""
        return self.spread({}, Layout(extent))

    def projected(self, spreads: Sequence[Spread], shape: Shape) -> tuple[Spread, ...]:
        """For a tile of this shape that broadcasts to one with these spreads."""
        return tuple(spread if size > 1 else self.whole(1) for spread, size in zip(spreads, shape))

    def strides(self, digits: Iterable[int], first: int) -> dict[int, int]:
        """Compact strides for some digits."""
        strides = {}
        for digit in digits:
            strides[digit], first = first, first * self.radices[digit]
        return strides

    def fragment(self, axis: int, extent: int, *, shared_by_warps: bool = True, blocked: bool = False) -> Spread:
        """One axis of a matmul's accumulator. Warps interleave atom by atom or, if `blocked`, take one block each."""
        lanes, pair = _atom_axis(axis)
        atom, warps = ATOM_SHAPE[axis], self.warps[axis] if shared_by_warps else 1
        strides = {digit: int(lanes(1 << digit)) for digit in self.lanes}
        if shared_by_warps:
            strides |= self.strides(self.warp_digits[axis], extent // warps if blocked else atom)
        repeats = Layout(extent // (atom * warps), atom if blocked else atom * warps)
        return self.spread(strides, concatenate(pair, repeats))

    def coalesced(
        self, shape: Shape, runs: dict[int, int], taken: Sequence[frozenset[int] | None], reach: int | None = None
    ) -> dict[int, Spread]:
        """Spreads for the axes where `taken` gives the digits to keep clear of.

        `runs` names the axes along which memory is contiguous, with the elements in one access. Lanes go there first,
        up to `reach` elements.
        """
        axes = sorted((n for n in range(len(shape)) if taken[n] is not None), key=lambda n: (n not in runs, -n))
        each_thread = max(math.prod(shape) // self.count, 1)
        first = {n: math.gcd(runs.get(n, 1), shape[n]) for n in axes}
        if reach is None:  # Narrower accesses are better than idle threads.
            first = {n: min(run, 1 << each_thread.bit_length() - 1) for n, run in first.items()}
        covered = dict(first)
        strides: dict[int, dict[int, int]] = {n: {} for n in axes}

        def place(digit: int, wanted: Iterable[int]) -> None:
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
        return {n: self.spread(strides[n], Layout((first[n], shape[n] // covered[n]), (1, covered[n]))) for n in axes}

    def chunks(self, shape: Shape, dtype: DType, axis: int) -> tuple[Spread, ...]:
        """For copies of 16 bytes at a time. Eight lanes cover a line of the cache, and a row of a swizzled panel."""
        run = VECTOR_BYTES // dtype.bytes
        spreads = self.coalesced(shape, {axis: run}, [frozenset()] * len(shape), reach=8 * run)
        return tuple(spreads[n] for n in range(len(shape)))

    def pooled(self, rows: Spread, columns: Spread) -> tuple[Spread, int]:
        """Where neighbouring lanes share the rows of a copy, each can look up other rows. Also gives how many share."""
        lanes = math.gcd(1 << len(columns.digits.intersection(self.lanes)), rows.count)
        strides = dict(enumerate(rows.threads.stride)) | self.strides(range(lanes.bit_length() - 1), rows.values(1))
        return self.spread(strides, Layout(rows.count // lanes, rows.values(1) * lanes)), lanes

    def contiguous(self, spread: Spread) -> int:
        """How many neighbouring elements one access of a warp covers."""
        covered = spread.run
        lane_strides = {stride for _, stride in spread.threads.flat_modes[:LANE_DIGITS]}
        while covered in lane_strides and covered < WARP * spread.run:
            covered *= 2
        return covered


@cache
def _atom_axis(axis: int) -> tuple[Layout, Layout]:
    """Projects the atom on one axis: each lane's offset, and the offsets of its two values."""
    lanes, values = composition(Layout(ATOM_SHAPE, (1 - axis, axis)), ACCUMULATOR_ATOM)
    return lanes, values[1 - axis]
