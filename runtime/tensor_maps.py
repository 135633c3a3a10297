"""The TMA descriptor for one of a launch's parameters, but for its address.

TMA clips only at a dimension's length. To let a box stop after any n rows, the map says that there are 2^30 of them,
and the box starts at 2^30 - n. One more dimension then steps to the row after the box's last. Another, always at 2^30,
has a stride that cancels the 2^30 rows, since addresses wrap at 2^64. Moving the base back would save that dimension,
but a load may fault if its base is not mapped.
"""

import itertools
import math

from turnout.runtime.arguments import Call
from turnout.runtime.device import TensorMap
from turnout.runtime.limits import END_ROWS, MAX_EXTENT
from turnout.runtime.manifest import Json

EMPTY_ROW = 16  # the bytes that stand for an empty tensor


def tensor_map(parameter: Json, call: Call) -> TensorMap:
    name, order, box = parameter["tensor"], parameter["dimensions"], parameter["box"]
    geometry = call.tensors[name]
    size = geometry.dtype.bytes

    def pitch(dimension: int | None) -> int:
        return 0 if dimension is None else int(call.inputs["stride", name, dimension] * size)

    extents = [EMPTY_ROW // size, *[1] * (len(order) - 1)] if geometry.empty else [geometry.shape[n] for n in order]
    # A dimension of one element gets the stride that packed data would give it.
    packed = itertools.accumulate(extents, lambda stride, extent: stride * extent, initial=size)
    strides = [pitch(n) if extent > 1 else min(natural, 2**39) for n, extent, natural in zip(order, extents, packed)]
    if (end := parameter.get("end")) is not None:
        extents[order.index(end)], strides[order.index(end)] = END_ROWS, pitch(end)
        extents += [MAX_EXTENT + 1, END_ROWS + 1]
        strides += [math.gcd(pitch(end), pitch(parameter["folded"])), -pitch(end) % (2**64 // END_ROWS)]
        box = [*box, 1, 1]
    return TensorMap(geometry.dtype_name, 0, tuple(extents), tuple(strides[1:]), tuple(box), parameter["swizzle"])
