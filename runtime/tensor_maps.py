"""The TMA descriptor for one of a launch's parameters, but for its address.

TMA clips a box only at a dimension's length, which is fixed when the map is encoded. To let a box stop after any n rows
at run time, the map says that there are 2^30 rows, and the box starts at row 2^30 - n, so that just n are inside. Two
more dimensions then move the box back to where it should be:

    dimension    coordinate              adds to the address
    the rows     2^30 - n                (2^30 - n) rows
    one more     the row after the last  that many rows
    another      always 2^30             -2^30 rows, since addresses wrap at 2^64

Moving the base back would save the last dimension, but a load may fault if its base is not mapped.
"""

import math

from turnout.runtime.arguments import Call
from turnout.runtime.device import TensorMap
from turnout.runtime.limits import END_ROWS, MAX_EXTENT, MAX_STRIDE_BYTES
from turnout.runtime.manifest import Json

EMPTY_ROW = 16  # the bytes that stand for an empty tensor


def tensor_map(parameter: Json, call: Call) -> TensorMap:
    name, order, box = parameter["tensor"], parameter["dimensions"], parameter["box"]
    geometry = call.tensors[name]
    element_bytes = geometry.dtype.bytes

    def pitch(dimension: int | None) -> int:
        """A dimension's stride in bytes."""
        return 0 if dimension is None else int(call.inputs["stride", name, dimension] * element_bytes)

    if geometry.empty:
        extents = [1 for _ in order]
        extents[0] = EMPTY_ROW // element_bytes
    else:
        extents = [geometry.shape[dimension] for dimension in order]

    # A dimension of one element may have any stride, which TMA could refuse. It gets the one of packed data instead.
    strides, packed = [], element_bytes
    for dimension, extent in zip(order, extents):
        strides.append(pitch(dimension) if extent > 1 else min(packed, MAX_STRIDE_BYTES // 2))
        packed *= extent

    end = parameter.get("end")  # the dimension along which a box may stop short
    if end is not None:
        extents[order.index(end)] = END_ROWS
        strides[order.index(end)] = pitch(end)
        extents += [MAX_EXTENT + 1, END_ROWS + 1]
        strides += [math.gcd(pitch(end), pitch(parameter["folded"])), -pitch(end) % (2**64 // END_ROWS)]
        box = [*box, 1, 1]
    return TensorMap(geometry.dtype_name, 0, tuple(extents), tuple(strides[1:]), tuple(box), parameter["swizzle"])
