"""Layouts of shared tiles: the default ones, and what any one allows."""

from functools import cache
from typing import Any

import numpy as np

from turnout.dsl.core import Layout, Swizzle, SwizzledLayout, equivalent, tile_to_shape
from turnout.dsl.dtypes import DType
from turnout.dsl.ir.expressions import Expr, Shape, rearranged
from turnout.lowering.ir.values import Shared
from turnout.lowering.targets.limits import VECTOR_BYTES

PANEL_BYTES = (128, 64, 32, 16)  # the spans that TMA and wgmma can swizzle; 16 means none
PLAIN = Swizzle(0, 3, 3)


def panels(shape: Shape, dtype: DType, major: int, span: int) -> SwizzledLayout:
    """Cuts axis `major` into panels of `span` bytes. Each lies row by row, its 16-byte chunks XORed by row."""
    width, rows = span // dtype.bytes, shape[1 - major]
    swizzle = Swizzle((span // VECTOR_BYTES).bit_length() - 1, (VECTOR_BYTES // dtype.bytes).bit_length() - 1, 3)
    down, across = tile_to_shape(Layout((8, width), (width, 1)), (rows, shape[major]))
    modes = (down, across) if major == 1 else (across, down)
    return swizzle @ Layout([mode.shape for mode in modes], [mode.stride for mode in modes])


def _spans(shape: Shape, dtype: DType, major: int) -> list[int]:
    if len(shape) != 2 or shape[1 - major] % 8:
        return []
    return [span for span in PANEL_BYTES if shape[major] * dtype.bytes % span == 0]


def default_layout(shape: Shape, dtype: DType, major: int, widest: int = PANEL_BYTES[0]) -> SwizzledLayout:
    """The widest panels that divide the tile, or else plain rows along `major`."""
    if spans := [span for span in _spans(shape, dtype, major) if span <= widest]:
        return panels(shape, dtype, major, spans[0])
    return plain_layout(shape, major)


def plain_layout(shape: Shape, major: int) -> SwizzledLayout:
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda n: (n != major, -n)):
        strides[axis], step = step, step * shape[axis]
    return PLAIN @ Layout(shape, tuple(strides))


@cache
def as_panels(layout: SwizzledLayout, dtype: DType) -> tuple[int, int] | None:
    """The major axis and the span, if the layout is one that TMA and wgmma know."""
    shape = extents(layout)
    candidates = [(major, span) for major in (1, 0) for span in _spans(shape, dtype, major)]
    return next((found for found in candidates if equivalent(layout, panels(shape, dtype, *found))), None)


def extents(layout: SwizzledLayout) -> Shape:
    return tuple(int(mode.size) for mode in layout.layout)


def offsets(layout: SwizzledLayout) -> np.ndarray[Any, Any]:
    """Every element's offset, as an array of the tile's shape."""
    shape = extents(layout)
    return np.broadcast_to(layout(*np.indices(shape, sparse=True)), shape)


@cache
def run_along(layout: SwizzledLayout, dtype: DType, axis: int) -> int:
    """The most neighbours along an axis that are always one aligned access."""
    table = np.moveaxis(offsets(layout), axis, -1)
    width = VECTOR_BYTES // dtype.bytes
    while width > 1:
        if table.shape[-1] % width == 0:
            runs = table.reshape(-1, width)
            if np.array_equal(runs, runs[:, :1] // width * width + np.arange(width)):
                break
        width //= 2
    return width


def major_axis(layout: SwizzledLayout, dtype: DType) -> int:
    return max(reversed(range(layout.rank)), key=lambda axis: run_along(layout, dtype, axis))


def contiguity(view: Expr) -> tuple[int, int]:
    """The axis of a shared tile, perhaps rearranged, along which it is contiguous, and the longest run there."""
    tile, axes = rearranged(view)
    assert isinstance(tile, Shared)
    major = major_axis(tile.buffer.layout, tile.dtype)
    return (axes.index(major), run_along(tile.buffer.layout, tile.dtype, major)) if major in axes else (0, 1)
