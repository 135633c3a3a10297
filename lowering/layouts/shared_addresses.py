"""Each thread's addresses in a shared buffer, in the cheapest form that is exact.

A swizzle XORs a few bits of an offset. Where a thread's own offset and the static steps do not carry into each other,
the address is `(base ^ a constant) + a constant`: one register serves a whole tile.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from turnout.dsl.core import Layout, SwizzledLayout, coalesce, composition
from turnout.dsl.errors import LayoutError
from turnout.dsl.ir.expressions import Apply, Const, Expr, Shape, as_expr
from turnout.dsl.ir.statements import Block
from turnout.lowering.ir.values import SHARED_BASE, Buffer, SlotOffset, define, steps, thread_offset
from turnout.lowering.layouts.axis_layouts import AxisLayout

BASE_ALIGNMENT = 1024  # of a block's shared memory


def shared_address(
    buffer: Buffer,
    slot: Expr,
    axes: Sequence[int | None],
    shape: Shape,
    axis_layouts: Sequence[AxisLayout],
    before: Block,
) -> Expr:
    """The byte address of each value that a thread holds of a tile, whose axis `n` is the buffer's axis `axes[n]`.

    The scalars that the result is made from are defined by statements that this adds to `before`.
    """

    def named(suffix: str, expr: Expr, remark: str = "") -> Expr:
        return define(before, f"{buffer.name}_{suffix}", expr, remark)

    size, start, last = buffer.dtype.bytes, SHARED_BASE + buffer.offset, as_expr(0)
    match slot:
        case Apply(op="floordiv", args=(SlotOffset() as slot_offset, Const(value=unit))):
            last = slot_offset * (buffer.slot_bytes // unit)
        case _:
            start += slot * buffer.slot_bytes
    if not axis_layouts:
        return start + last
    modes = [Layout(1) if axis is None else buffer.layout.layout[axis] for axis in axes]
    layout = buffer.layout.swizzle @ Layout([mode.shape for mode in modes], [mode.stride for mode in modes])
    flipped = _flipped_bits(layout) * size
    strides = _static_strides(layout, tuple(axis_layouts)) if flipped < BASE_ALIGNMENT else None
    own = [
        named("row" if n == 0 else "column", thread_offset(axis_layout)) for n, axis_layout in enumerate(axis_layouts)
    ]
    if strides is None:
        point = [at + steps(shape, n, axis_layout.values) for n, (at, axis_layout) in enumerate(zip(own, axis_layouts))]
        return start + as_expr(layout(tuple(point))) * size + last
    remark = f"{buffer.name} in shared memory: {buffer.layout}"
    offset = named("offset", as_expr(sum(coalesce(mode)(at) for mode, at in zip(modes, own))))
    address = named("smem", start + as_expr(layout.swizzle(offset)) * size, remark)
    added = [last]
    for n, stride in enumerate(strides):
        step = steps(shape, n, coalesce(composition(Layout(stride.cosize, size), stride)))
        plain = stride(np.arange(stride.size))
        swizzled = layout.swizzle(plain)
        if np.any(swizzled != plain):
            step = as_expr(buffer.byte_swizzle(step))
        if np.any(swizzled * size & flipped):
            address, step = address ^ (step & flipped), step & ~flipped
        added.append(step)
    return sum(added, start=address)


def _flipped_bits(layout: SwizzledLayout) -> int:
    """A mask of the bits of an offset that the swizzle may change."""
    swizzle = layout.swizzle
    lowest = swizzle.base + max(-swizzle.shift, 0)
    return ((1 << swizzle.bits) - 1) << lowest


@cache
def _static_strides(layout: SwizzledLayout, axis_layouts: tuple[AxisLayout, ...]) -> list[Layout] | None:
    """The offsets of a thread's values along each axis, if the cheap form is exact for every thread and value."""
    try:
        strides = [composition(mode, axis_layout.values) for mode, axis_layout in zip(layout.layout, axis_layouts)]
    except LayoutError:
        return None
    thread, *value = np.indices(
        (axis_layouts[0].threads.size, *(axis_layout.count for axis_layout in axis_layouts)), sparse=True
    )
    own = tuple(axis_layout.threads(thread) for axis_layout in axis_layouts)
    exact = layout(tuple(at + axis_layout.values(index) for at, axis_layout, index in zip(own, axis_layouts, value)))
    flipped, cheap = _flipped_bits(layout), layout(own)
    for stride, index in zip(strides, value):
        step = layout.swizzle(stride(index))
        cheap = (cheap ^ step & flipped) + (step & ~flipped)
    return strides if np.all(exact == cheap) else None
