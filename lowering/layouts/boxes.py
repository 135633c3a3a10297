"""What the hardware can do with a box of a tensor: how wide its accesses are, and whether TMA can move it."""

import math
from collections.abc import Iterator

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.expressions import TRUE, ZERO, Expr, apply, as_expr, cast, wide
from turnout.dsl.ir.statements import Access, Box, Load, Require, Store, Tensor, Window, each
from turnout.lowering.analysis import register_budget
from turnout.lowering.analysis.ranges import RangeAnalysis
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.values import TensorMap
from turnout.lowering.targets.limits import VECTOR_BYTES, WORD_BYTES
from turnout.runtime.limits import END_ROWS, MAX_EXTENT

TMA_RANK = 5
TMA_BOX = 256
FEWEST_SHIFTED = 16
"""A shift that is known only at run time costs each row some branches, which so many elements in a thread repay."""


def unit_axis(access: Box) -> int | None:
    """The tile's axis along which memory is contiguous."""
    if access.tensor.unit is not None and access.tensor.unit in access.dimensions:
        return access.dimensions.index(access.tensor.unit)
    return None


def access_width(access: Box, ranges: RangeAnalysis) -> int:
    """The most elements that are always aligned, and wholly inside or wholly past each edge."""
    axis = unit_axis(access)
    tensor, dimension = access.tensor, access.tensor.unit
    if axis is None or dimension is None:
        return 1
    edges = [access.origin[dimension], tensor.extents[dimension]]
    edges += [edge for w in access.windows if w.dimension == dimension for edge in (w.start, w.stop)]
    return math.gcd(tensor.align // tensor.dtype.bytes, access.shape[axis], *map(ranges.divisor, edges))


def row_edges(box: Box) -> list[Window]:
    """The edges along the contiguous dimension: the tensor's own, and those of slices."""
    dimension = box.tensor.unit
    assert dimension is not None
    return [
        Window(dimension, ZERO, box.tensor.extents[dimension]),
        *(w for w in box.windows if w.dimension == dimension),
    ]


def shifts(box: Box, width: int, ranges: RangeAnalysis) -> tuple[int, ...]:
    """The bytes by which the box's rows may start past an aligned vector of so many elements."""
    assert box.tensor.unit is not None
    size, start = box.tensor.dtype.bytes, box.origin[box.tensor.unit]
    most = min(box.tensor.align // size, width)
    step, least = max((math.gcd(ranges.divisor(start - n), most), -n) for n in range(most))
    return tuple(range(-least * size, width * size, step * size))


def run_width(box: Box, run: int, ranges: RangeAnalysis) -> int | None:
    """The width of the vectors that move runs of so many neighbours, where that beats vectors of `access_width`."""
    size = box.tensor.dtype.bytes
    width, narrow = math.gcd(run, VECTOR_BYTES // size), math.gcd(run, access_width(box, ranges))
    if width == narrow or (width < 4 and width * size < VECTOR_BYTES):
        return None
    # A shifted run meets one more vector than it fills, and takes some arithmetic.
    vectors = run // width + any(shifts(box, width, ranges))
    return width if 3 * vectors <= 2 * (run // narrow) else None


def preferred_run(stmt: Access, launch: Launch, ranges: RangeAnalysis) -> int:
    """How many neighbours along the contiguous axis each thread should hold."""
    box, threads = stmt.access, launch.threads
    narrow, axis, size = access_width(box, ranges), unit_axis(box), box.tensor.dtype.bytes
    is_atomic = stmt.add if isinstance(stmt, Store) else not isinstance(stmt, Load)
    if is_atomic or axis is None:
        return narrow
    if narrow * size == VECTOR_BYTES:
        return narrow
    # A longer run would have each access to an aligned row of wider elements use only a part of its sectors.
    most = min(VECTOR_BYTES // size, max(_aligned_widths(launch, box.shape[axis], ranges), default=VECTOR_BYTES))
    along = threads.coalesced(box.shape, {axis: most}, [frozenset()] * len(box.shape))[axis]
    width = run_width(box, math.gcd(along.run, most), ranges)
    if width is None:
        return narrow
    # With a word for each lane, a warp's access fills a line of the cache already.
    pays = narrow * size < WORD_BYTES and along.count >= FEWEST_SHIFTED
    # Each element takes a register until it is shifted, beside the f32 values that the kernel most likely holds.
    fits = 3 * math.prod(box.shape) <= threads.count * register_budget.at_entry(launch)
    return width if (pays and fits) or len(shifts(box, width, ranges)) == 1 else narrow


def _aligned_widths(launch: Launch, length: int, ranges: RangeAnalysis) -> Iterator[int]:
    """The widths of the launch's accesses that move 16 bytes at a time, along an axis of this length."""
    for box in (stmt.access for stmt in each(Access, launch.body)):
        width = access_width(box, ranges)
        if width * box.tensor.dtype.bytes == VECTOR_BYTES and box.size(box.tensor.unit or 0) == length:
            yield width


def is_bulk(access: Box, ranges: RangeAnalysis) -> bool:
    """Whether it is a matrix or a vector that moves 16 bytes at a time, from the same columns of each row."""
    if access.tensor.unit is None or access.origin[access.tensor.unit].shape:
        return False
    return len(access.shape) <= 2 and access_width(access, ranges) * access.tensor.dtype.bytes == VECTOR_BYTES


def last_coordinate(box: Box, dimension: int) -> Expr:
    return box.origin[dimension] + (box.size(dimension) - 1)


def for_tma(box: Box, ranges: RangeAnalysis) -> Box | None:
    """The box as TMA can move it, or None if it cannot.

    TMA clips a box at the tensor's edges. With two more dimensions in its map, it can also stop short of the far edge
    along one dimension that is not contiguous. That is the only window that the result may have.
    """
    if not (box.is_dense and box.inside == TRUE and is_bulk(box, ranges)):
        return None
    if not all(ranges.holds(w.start <= 0) or ranges.holds(w.start <= box.origin[w.dimension]) for w in box.windows):
        return None
    cuts = [
        w
        for w in box.windows
        if not ranges.holds(w.stop >= box.tensor.extents[w.dimension])
        and not ranges.holds(w.stop > last_coordinate(box, w.dimension))
    ]
    if len(box.origin) + bool(cuts) > TMA_RANK:
        return None
    if not cuts:
        return box.but(windows=())
    dimension = cuts[0].dimension
    if dimension == box.tensor.unit or any(w.dimension != dimension for w in cuts):
        return None
    stop = box.tensor.extents[dimension]
    for window in cuts:
        stop = apply("min", stop, window.stop)
    return box.but(windows=(Window(dimension, ZERO, stop),)) if ranges.holds(box.origin[dimension] >= 0) else None


def for_tma_store(box: Box, ranges: RangeAnalysis) -> Box | None:
    """The same for a store, which faults if a coordinate is negative."""
    return for_tma(box, ranges) if all(ranges.holds(start >= 0) for start in box.origin) else None


def tensor_map(box: Box, rows: int, span: int = 0) -> TensorMap:
    """The descriptor for a box that `for_tma` gave. It moves `rows` rows at a time: `span` bytes of each, or all."""
    tensor = box.tensor
    walked = sorted((n for n in box.dimensions if n is not None), key=lambda n: n != tensor.unit)
    others = [n for n in reversed(range(len(box.origin))) if n not in walked]
    end = next((window.dimension for window in box.windows), None)
    folded = None
    if end is not None and len(box.origin) + 2 > TMA_RANK:
        folded = [n for n in others if n != end][-1]
    others = [n for n in others if n != folded]
    columns = span // tensor.dtype.bytes if span else box.size(walked[0])
    sizes = (columns, *(rows for _ in walked[1:]), *(1 for _ in others))
    swizzle = span if span > VECTOR_BYTES else 0
    return TensorMap(tensor, (*walked, *others), sizes, swizzle, end, folded)


def tma_coordinates(launch: Launch, box: Box, described: TensorMap) -> tuple[Expr, ...]:
    """Where the box starts in its map. `turnout.runtime.tensor_maps` explains one that has an end."""
    origin, tensor = list(box.origin), box.tensor
    if not box.windows:
        return tuple(origin[n] for n in described.dimensions)
    (window,) = box.windows
    end, stop, folded = window.dimension, window.stop, described.folded
    count = apply("min", apply("max", stop, origin[end]) - origin[end], box.size(end))
    after = origin[end] + count
    if folded is not None:
        count = apply("where", (origin[folded] >= 0) & (origin[folded] < tensor.extents[folded]), count, 0)
        steps = _in_common_steps(launch, tensor, (end, folded))
        after = after * steps[0] + origin[folded] * steps[1]
    origin[end] = END_ROWS - count
    return (*(origin[n] for n in described.dimensions), apply("where", count > 0, after, 0), as_expr(END_ROWS))


def _in_common_steps(launch: Launch, tensor: Tensor, dimensions: tuple[int, int]) -> list[Expr]:
    """Two strides, as multiples of their greatest common divisor."""
    strides = [wide(tensor.strides[n]) for n in dimensions]
    steps = [stride // apply("max", apply("gcd", *strides), 1) for stride in strides]
    reach = steps[0] * wide(tensor.extents[dimensions[0]]) + steps[1] * wide(tensor.extents[dimensions[1]])
    fits = Require(reach <= MAX_EXTENT, f"the rows of {tensor.name} are too many, or too unevenly spaced, for TMA")
    if not any(isinstance(stmt, Require) and stmt.condition == fits.condition for stmt in launch.host):
        launch.host.append(fits)
    return [launch.on_host(f"{tensor.name}_steps{n}", cast(step, i32)) for step, n in zip(steps, dimensions)]
