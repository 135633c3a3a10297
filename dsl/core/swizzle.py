"""Swizzles, which permute offsets so that shared memory is read without bank conflicts, and swizzled layouts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar, cast

import numpy as np

from turnout.dsl.core import pictures
from turnout.dsl.core.integers import BITS, Integer, apply, ceil_div, is_static, mul
from turnout.dsl.core.layout import Layout, as_layout
from turnout.dsl.core.tuples import IntTuple, as_integer
from turnout.dsl.errors import LayoutError


@dataclass(frozen=True, slots=True)
class Swizzle:
    """XORs one field of an offset into another.

        Swizzle(2, 3, 4):   ..YY..ZZ...     ZZ ^= YY

    Both fields are `bits` wide, and the lower starts at bit `base`. The field that is read lies `shift` bits above
    the one that changes, or below it if `shift` is negative. `swizzle @ layout` swizzles a layout's offsets.
    """

    bits: int
    base: int
    shift: int

    def __post_init__(self) -> None:
        for name in ("bits", "base", "shift"):
            value = as_integer(getattr(self, name), f"a swizzle's {name}")
            if not is_static(value):
                raise LayoutError(f"a swizzle's {name} must be static, not {value}")
            object.__setattr__(self, name, value)
        if self.bits < 0 or self.base < 0:
            raise LayoutError(f"{self}: bits and base cannot be negative")
        if abs(self.shift) < self.bits:
            raise LayoutError(f"{self}: the two fields overlap, since |shift| is less than bits")
        if self.base + abs(self.shift) + self.bits >= BITS:
            raise LayoutError(f"{self}: base + |shift| + bits must be less than {BITS}")

    def __call__(self, offset: Integer) -> Integer:
        if isinstance(offset, np.ndarray) and offset.dtype.kind in "iu":
            offset = offset.astype(np.int64)
        else:
            offset = as_integer(offset, "an offset")
        field = apply("and", offset, ((1 << self.bits) - 1) << (self.base + max(self.shift, 0)))
        return apply("xor", offset, apply("shr" if self.shift >= 0 else "shl", field, abs(self.shift)))

    def __matmul__(self, layout: Layout) -> SwizzledLayout:
        return SwizzledLayout(self, layout)

    def __repr__(self) -> str:
        return f"Sw<{self.bits},{self.base},{self.shift}>"


@dataclass(frozen=True, slots=True)
class SwizzledLayout:
    """`swizzle @ layout`: maps a coordinate to `swizzle(layout(coordinate))`."""

    swizzle: Swizzle
    layout: Layout

    def __post_init__(self) -> None:
        as_layout(self.layout, f"{self.swizzle} @")

    @property
    def shape(self) -> IntTuple:
        return self.layout.shape

    @property
    def size(self) -> Integer:
        return self.layout.size

    @property
    def cosize(self) -> Integer:
        """The layout's cosize in whole blocks of the swizzle, so that it bounds the swizzled offsets too."""
        bits, base, shift = self.swizzle.bits, self.swizzle.base, self.swizzle.shift
        block = 1 << (base + max(-shift, 0) + bits) if bits else 1
        return mul(ceil_div(self.layout.cosize, block), block)

    @property
    def rank(self) -> int:
        return self.layout.rank

    @property
    def depth(self) -> int:
        return self.layout.depth

    @property
    def is_static(self) -> bool:
        return self.layout.is_static

    def __call__(self, *coordinate: IntTuple) -> Integer:
        return self.swizzle(self.layout(*coordinate))

    def __repr__(self) -> str:
        # CuTe prints an offset between the two; here it is always zero.
        return f"{self.swizzle} o _0 o {self.layout}"

    def _repr_svg_(self) -> str | None:
        return pictures.for_notebook(self)


AnyLayout: TypeAlias = Layout | SwizzledLayout
L = TypeVar("L", bound=AnyLayout)
P = ParamSpec("P")


def keeps_swizzle(operation: Callable[Concatenate[Layout, P], Layout]) -> Callable[Concatenate[L, P], L]:
    """Extend an operation that rearranges a layout's coordinates to swizzled layouts, and check its operand."""

    @functools.wraps(operation)
    def extended(layout: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(layout, SwizzledLayout):
            return layout.swizzle @ operation(layout.layout, *args, **kwargs)
        return operation(as_layout(layout, operation.__name__), *args, **kwargs)

    return cast(Callable[..., Any], extended)
