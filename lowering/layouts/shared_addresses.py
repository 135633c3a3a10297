"""Each thread's addresses in a shared buffer, in the cheapest form that is exact.

A swizzle XORs a few bits of an offset. Where a thread's own offset and the static steps do not carry into each other,
the address is `(base ^ a constant) + a constant`: one register serves a whole tile.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from turnout.dsl.core import Layout, SwizzledLayout, coalesce, composition
from turnout.dsl.dtypes import i32
from turnout.dsl.errors import LayoutError
from turnout.dsl.ir.expressions import Const, Expr, Shape, Value, as_expr
from turnout.dsl.ir.statements import Assign, Block
from turnout.lowering.ir.machine import SHARED_BASE, Buffer, steps, thread_offset
from turnout.lowering.layouts.axis_layouts import Spread

BASE_ALIGNMENT = 1024  # of a block's shared memory


def shared_address(
    buffer: Buffer, slot: Expr, axes: Sequence[int | None], shape: Shape, spreads: Sequence[Spread], before: Block
) -> Expr:
    """Byte addresses for a tile whose axis `n` is the buffer's axis `axes[n]`. Named scalars are added to `before`."""

    def named(name: str, expr: Expr) -> Expr:
        if isinstance(expr, Const):
            return expr
        before.append(Assign(value := Value(name, i32), expr))
        return value

    size, start = buffer.dtype.bytes, SHARED_BASE + buffer.offset + slot * buffer.slot_bytes
    if not spreads:
        return start
    modes = [Layout(1) if axis is None else buffer.layout.layout[axis] for axis in axes]
    layout = buffer.layout.swizzle @ Layout([mode.shape for mode in modes], [mode.stride for mode in modes])
    flipped = _flipped_bits(layout) * size
    strides = _static_strides(layout, tuple(spreads)) if flipped < BASE_ALIGNMENT else None
    own = [named("row" if n == 0 else "column", thread_offset(spread)) for n, spread in enumerate(spreads)]
    if strides is None:
        point = [at + steps(shape, n, spread.values) for n, (at, spread) in enumerate(zip(own, spreads))]
        return start + as_expr(layout(tuple(point))) * size
    offset = named("offset", as_expr(sum(coalesce(mode)(at) for mode, at in zip(modes, own))))
    address = named(f"{buffer.name}_at", start + as_expr(layout.swizzle(offset)) * size)
    added = []
    for n, stride in enumerate(strides):
        step = steps(shape, n, coalesce(composition(Layout(stride.cosize, size), stride)))
        plain = stride(np.arange(stride.size))
        if np.any((swizzled := layout.swizzle(plain)) != plain):
            step = as_expr(buffer.byte_swizzle(step))
        if np.any(swizzled * size & flipped):
            address, step = address ^ (step & flipped), step & ~flipped
        added.append(step)
    return sum(added, start=address)


def _flipped_bits(layout: SwizzledLayout) -> int:
    swizzle = layout.swizzle
    return (1 << swizzle.bits) - 1 << swizzle.base + max(-swizzle.shift, 0)


@cache
def _static_strides(layout: SwizzledLayout, spreads: tuple[Spread, ...]) -> list[Layout] | None:
    """The offsets of a thread's values along each axis, if the cheap form is exact for every thread and value."""
    try:
        strides = [composition(mode, spread.values) for mode, spread in zip(layout.layout, spreads)]
    except LayoutError:
        return None
    thread, *value = np.indices((spreads[0].threads.size, *(spread.count for spread in spreads)), sparse=True)
    own = tuple(spread.threads(thread) for spread in spreads)
    exact = layout(tuple(at + spread.values(index) for at, spread, index in zip(own, spreads, value)))
    flipped, cheap = _flipped_bits(layout), layout(own)
    for stride, index in zip(strides, value):
        step = layout.swizzle(stride(index))
        cheap = (cheap ^ step & flipped) + (step & ~flipped)
    return strides if np.all(exact == cheap) else None
