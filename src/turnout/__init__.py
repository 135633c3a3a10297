"""Turnout: GPU kernels written once, over static layouts and switch axes.

The names in `__all__` are public. Importing this package loads neither the compiler nor torch.
"""

from typing import Any

from turnout._kernel import Kernel, kernel
from turnout.dsl import dtypes as _dtypes
from turnout.dsl.arch import Arch
from turnout.dsl.core import (
    Layout,
    Swizzle,
)
from turnout.dsl.declarations import Strides
from turnout.dsl.errors import Error
from turnout.dsl.schedule import Schedule, lag
from turnout.dsl.switches import Flag, Switch
from turnout.dsl.tracing.control import loop, require, stage, tiles, when
from turnout.dsl.tracing.functions import (
    cdiv,
    clamp,
    exp,
    exp2,
    floor,
    full,
    indices,
    log,
    log2,
    maximum,
    minimum,
    rsqrt,
    shared,
    sqrt,
    tanh,
    var,
    where,
    zeros,
)
from turnout.dsl.tracing.tiles import Index, Tile
from turnout.dsl.tracing.views import In, InOut, Out, View, load, store

# Typed as Any, so that a type checker accepts them as annotations too: `scale: tn.f32`.
f16: Any = _dtypes.f16
bf16: Any = _dtypes.bf16
f32: Any = _dtypes.f32
i32: Any = _dtypes.i32
boolean: Any = _dtypes.boolean

sm80, sm86, sm90 = Arch.sm80, Arch.sm86, Arch.sm90
