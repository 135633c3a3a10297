"""Turnout: GPU kernels written once, over static layouts and switch axes.

The names in `__all__` are public. Importing this package loads neither the compiler nor torch.
"""

from typing import Any

from turnout._kernel import Kernel, kernel, open_bundle
from turnout.dsl import dtypes as _dtypes
from turnout.dsl.arch import Arch
from turnout.dsl.core import (
    Layout,
    Swizzle,
    blocked_product,
    coalesce,
    complement,
    downcast,
    equivalent,
    filter,
    flatten,
    left_inverse,
    logical_product,
    raked_product,
    right_inverse,
    tile_to_shape,
    tiled_product,
    upcast,
    zipped_product,
)
from turnout.dsl.declarations import Strides, absent
from turnout.dsl.dtypes import DType
from turnout.dsl.errors import (
    ArgumentError,
    ArgumentTypeError,
    BundleError,
    CompilerError,
    DeviceError,
    Error,
    KernelError,
    LayoutError,
    OverlapError,
    RuledOut,
    UnsupportedError,
    VariantError,
)
from turnout.dsl.groups import ArgumentGroup
from turnout.dsl.schedule import Schedule, lag
from turnout.dsl.signature import Hook
from turnout.dsl.switches import Flag, Switch
from turnout.dsl.tracing.accesses import given, load, store
from turnout.dsl.tracing.algebra import composition, flat_divide, logical_divide, tiled_divide, zipped_divide
from turnout.dsl.tracing.atomics import atomic_add, atomic_cas, atomic_exchange, atomic_max, atomic_min, signal, wait
from turnout.dsl.tracing.bits import mulhi, unpack4
from turnout.dsl.tracing.control import break_if, continue_if, loop, require, return_if, stage, tiles, when, while_loop
from turnout.dsl.tracing.functions import (
    cdiv,
    clamp,
    fmax,
    fmin,
    full,
    indices,
    matmul,
    maximum,
    minimum,
    print,
    rounded_mul,
    shared,
    var,
    where,
    zeros,
)
from turnout.dsl.tracing.gradients import vjp
from turnout.dsl.tracing.maths import (
    ceil,
    cos,
    erf,
    exp,
    exp2,
    floor,
    log,
    log1p,
    log2,
    round,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
)
from turnout.dsl.tracing.random import rand, random_bits
from turnout.dsl.tracing.scans import cumsum, reduce, scan
from turnout.dsl.tracing.shapes import concatenate, stack
from turnout.dsl.tracing.sorting import argsort, sort, topk
from turnout.dsl.tracing.stream_k import StreamK
from turnout.dsl.tracing.tiles import Index, Tile, Var
from turnout.dsl.tracing.views import In, InOut, Out, Tiling, View

# Typed as Any, so that a type checker accepts them as annotations too: `scale: tn.f32`.
f16: Any = _dtypes.f16
bf16: Any = _dtypes.bf16
e4m3: Any = _dtypes.e4m3
e5m2: Any = _dtypes.e5m2
f32: Any = _dtypes.f32
i8: Any = _dtypes.i8
u8: Any = _dtypes.u8
i16: Any = _dtypes.i16
i32: Any = _dtypes.i32
u32: Any = _dtypes.u32
i64: Any = _dtypes.i64
boolean: Any = _dtypes.boolean

sm80 = Arch.sm80
sm86 = Arch.sm86
sm90 = Arch.sm90

__all__ = [  # noqa: RUF022
    # Kernels, their signatures, axes and schedules
    "kernel",
    "Kernel",
    "open_bundle",
    "In",
    "Out",
    "InOut",
    "Strides",
    "absent",
    "f16",
    "bf16",
    "e4m3",
    "e5m2",
    "f32",
    "i8",
    "u8",
    "i16",
    "i32",
    "u32",
    "i64",
    "boolean",
    "Switch",
    "Flag",
    "Arch",
    "sm80",
    "sm86",
    "sm90",
    "Schedule",
    "lag",
    "Hook",
    "ArgumentGroup",
    # The language
    "View",
    "Tiling",
    "Tile",
    "Var",
    "Index",
    "DType",
    "tiles",
    "loop",
    "while_loop",
    "when",
    "break_if",
    "continue_if",
    "return_if",
    "stage",
    "require",
    "load",
    "store",
    "shared",
    "var",
    "full",
    "zeros",
    "indices",
    "where",
    "minimum",
    "maximum",
    "fmin",
    "fmax",
    "clamp",
    "cdiv",
    "given",
    "matmul",
    "concatenate",
    "stack",
    "cumsum",
    "scan",
    "reduce",
    "sort",
    "argsort",
    "topk",
    "rand",
    "random_bits",
    "mulhi",
    "unpack4",
    "print",
    "rounded_mul",
    "vjp",
    # Between work items
    "atomic_add",
    "atomic_max",
    "atomic_min",
    "atomic_exchange",
    "atomic_cas",
    "signal",
    "wait",
    "StreamK",
    # Maths
    "floor",
    "ceil",
    "round",
    "exp",
    "exp2",
    "log",
    "log2",
    "log1p",
    "sqrt",
    "rsqrt",
    "sin",
    "cos",
    "tanh",
    "sigmoid",
    "erf",
    # Layouts and their algebra
    "Layout",
    "Swizzle",
    "blocked_product",
    "coalesce",
    "complement",
    "composition",
    "downcast",
    "equivalent",
    "filter",
    "flat_divide",
    "flatten",
    "left_inverse",
    "logical_divide",
    "logical_product",
    "raked_product",
    "right_inverse",
    "tile_to_shape",
    "tiled_divide",
    "tiled_product",
    "upcast",
    "zipped_divide",
    "zipped_product",
    # Errors
    "Error",
    "LayoutError",
    "KernelError",
    "RuledOut",
    "ArgumentError",
    "OverlapError",
    "ArgumentTypeError",
    "UnsupportedError",
    "VariantError",
    "BundleError",
    "CompilerError",
    "DeviceError",
]
