"""The static core: static integers, nested tuples, and CuTe's layouts with their algebra."""

from turnout.dsl.core.algebra import coalesce, complement, equivalent, filter, flatten, left_inverse, right_inverse
from turnout.dsl.core.compose import Tiler, composition
from turnout.dsl.core.integers import Dynamic, Integer, is_static, static_result
from turnout.dsl.core.layout import Layout, concatenate
from turnout.dsl.core.recast import downcast, upcast
from turnout.dsl.core.swizzle import AnyLayout, Swizzle, SwizzledLayout
from turnout.dsl.core.tiling import (
    blocked_product,
    flat_divide,
    logical_divide,
    logical_product,
    raked_product,
    tile_to_shape,
    tiled_divide,
    tiled_product,
    zipped_divide,
    zipped_product,
)
from turnout.dsl.core.tuples import IntTuple, dynamic_leaves, leaves, show

__all__ = [
    "AnyLayout",
    "Dynamic",
    "IntTuple",
    "Integer",
    "Layout",
    "Swizzle",
    "SwizzledLayout",
    "Tiler",
    "blocked_product",
    "coalesce",
    "complement",
    "composition",
    "concatenate",
    "downcast",
    "dynamic_leaves",
    "equivalent",
    "filter",
    "flat_divide",
    "flatten",
    "is_static",
    "leaves",
    "left_inverse",
    "logical_divide",
    "logical_product",
    "raked_product",
    "right_inverse",
    "show",
    "static_result",
    "tile_to_shape",
    "tiled_divide",
    "tiled_product",
    "upcast",
    "zipped_divide",
    "zipped_product",
]
