"""Turnout: GPU kernels written once, over static layouts and switch axes.

The names in `__all__` are public. Importing this package loads neither the compiler nor torch.
"""

from typing import Any, TypeAlias

from turnout._kernel import Kernel, kernel, open_bundle
from turnout.dsl import declarations as _declarations
from turnout.dsl import dtypes as _dtypes
from turnout.dsl import signature as _signature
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
from turnout.dsl.declarations import Strides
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
from turnout.dsl.tracing.tiles import Tile, Var
from turnout.dsl.tracing.views import In, InOut, Out, Tiling, View

# These are named here, and not only imported, so that the API reference finds their docstrings.
absent: Any = _declarations.absent
"""As a tensor parameter's default: a caller may leave it out, or pass None. `tn.given` says whether one did."""
Hook: TypeAlias = _signature.Hook
"""As a parameter's annotation: a Python function that `Kernel.bind` supplies, for the kernel to call.

The function's annotated keyword-only parameters become arguments of the bound kernel.
"""
Index: TypeAlias = int | Tile
"""A size or a coordinate: a Python integer if it is static, and otherwise a tile of i32."""

# Typed as Any, so that a type checker accepts them as annotations too: `scale: tn.f32`.
f16: Any = _dtypes.f16
"""IEEE's 16-bit float, with 10 bits of fraction. Its greatest value is 65,504."""
bf16: Any = _dtypes.bf16
"""The 16-bit float that has the range of f32, with 7 bits of fraction."""
e4m3: Any = _dtypes.e4m3
"""The 8-bit float with 3 bits of fraction, and values up to 448. It needs sm89, sm90 or sm120."""
e5m2: Any = _dtypes.e5m2
"""The 8-bit float with 2 bits of fraction, and values up to 57,344. It needs sm89, sm90 or sm120."""
f32: Any = _dtypes.f32
"""IEEE's 32-bit float. Narrower floats are computed in it, and their products are summed in it."""
i8: Any = _dtypes.i8
"""A signed integer of 8 bits, which tensor cores can multiply."""
u8: Any = _dtypes.u8
"""An unsigned integer of 8 bits, which tensor cores can multiply."""
i16: Any = _dtypes.i16
"""A signed integer of 16 bits."""
i32: Any = _dtypes.i32
"""A signed integer of 32 bits. Sizes, coordinates and loop indices have this dtype."""
u32: Any = _dtypes.u32
"""An unsigned integer of 32 bits."""
i64: Any = _dtypes.i64
"""A signed integer of 64 bits."""
boolean: Any = _dtypes.boolean
"""True or false, as a comparison gives. In a tensor it takes a byte."""

sm80 = Arch.sm80
"""The A100."""
sm86 = Arch.sm86
"""The cards with 99 KB of shared memory: RTX 30, 40 and 50, A10, L4 and L40S."""
sm90 = Arch.sm90
"""The H100 and the H200."""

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
