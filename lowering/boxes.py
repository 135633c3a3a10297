"""What the hardware can do with a box of a tensor: how wide its accesses are, and whether TMA can move it."""

import math

from turnout.dsl.ir.expressions import Expr
from turnout.dsl.ir.statements import Box, Gather
from turnout.lowering.facts import Facts
from turnout.lowering.machine import TensorMap
from turnout.lowering.targets import VECTOR_BYTES

TMA_RANK = 5
TMA_BOX = 256


def unit_axis(access: Box | Gather) -> int | None:
    """The tile's axis along which memory is contiguous."""
    if isinstance(access, Box) and access.tensor.unit in access.dimensions:
        return access.dimensions.index(access.tensor.unit)
    return None


def access_width(access: Box | Gather, facts: Facts) -> int:
    """The most elements that are always aligned, and wholly inside or wholly past each edge."""
    axis = unit_axis(access)
    if axis is None or isinstance(access, Gather):
        return 1
    tensor, dimension = access.tensor, access.dimensions[axis]
    edges = [access.origin[dimension], tensor.extents[dimension]]
    edges += [edge for w in access.windows if w.dimension == dimension for edge in (w.start, w.stop)]
    return math.gcd(tensor.align // tensor.dtype.bytes, access.shape[axis], *map(facts.divisor, edges))


def is_bulk(access: Box | Gather, facts: Facts) -> bool:
    """Whether it is a matrix that moves 16 bytes at a time."""
    return len(access.shape) == 2 and access_width(access, facts) * access.tensor.dtype.bytes == VECTOR_BYTES


def last_coordinate(box: Box, dimension: int) -> Expr:
    return box.origin[dimension] + (dict(zip(box.dimensions, box.shape)).get(dimension, 1) - 1)


def suits_tma(box: Box, facts: Facts) -> bool:
    """TMA clips at the tensor's edges only, so no window may cut the box anywhere else."""
    return (
        is_bulk(box, facts)
        and len(box.origin) <= TMA_RANK
        and all(
            (facts.holds(w.start <= 0) or facts.holds(w.start <= box.origin[w.dimension]))
            and (
                facts.holds(w.stop >= box.tensor.extents[w.dimension])
                or facts.holds(w.stop > last_coordinate(box, w.dimension))
            )
            for w in box.windows
        )
    )


def tensor_map(box: Box, rows: int, span: int) -> TensorMap:
    """The descriptor that moves `rows` rows of one panel of the box."""
    tensor, axis = box.tensor, unit_axis(box)
    assert axis is not None
    walked = (box.dimensions[axis], box.dimensions[1 - axis])
    others = tuple(n for n in reversed(range(len(box.origin))) if n not in walked)
    sizes = (span // tensor.dtype.bytes, rows) + (1,) * len(others)
    return TensorMap(tensor, walked + others, sizes, span if span > VECTOR_BYTES else 0)
