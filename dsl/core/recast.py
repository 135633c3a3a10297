"""The same memory, counted in wider or narrower elements."""

from collections.abc import Callable
from typing import cast

from turnout.dsl.core.integers import Integer, apply, ceil_div, floordiv, is_constant, is_static, known, mul
from turnout.dsl.core.layout import Layout, Mode, as_layout, concatenate
from turnout.dsl.core.swizzle import L, Swizzle, SwizzledLayout
from turnout.dsl.core.tuples import as_integer
from turnout.dsl.errors import LayoutError


def _as_factor(value: int, operation: str) -> int:
    factor = as_integer(value, f"the factor of {operation}")
    if not is_static(factor) or factor < 1:
        raise LayoutError(f"the factor of {operation} must be static and positive, not {factor}")
    return factor


def _map_modes(function: Callable[[Integer, Integer], Mode], layout: Layout) -> Layout:
    if layout.depth:
        return concatenate(*(_map_modes(function, mode) for mode in layout))
    return Layout(*function(layout.shape, layout.stride))


def _log2(factor: int, layout: SwizzledLayout) -> int:
    if factor.bit_count() != 1:
        raise LayoutError(f"cannot recast {layout} by {factor}: a swizzle needs a power of two")
    return factor.bit_length() - 1


def upcast(factor: int, layout: L) -> L:
    """The layout over elements `factor` times as wide: the same memory in 16-byte vectors, say.

    >>> upcast(8, Layout((4, 64), (64, 1)))
    (_4,_8):(_8,_1)
    """
    factor = _as_factor(factor, "upcast")
    if isinstance(layout, SwizzledLayout):
        swizzle = layout.swizzle
        base = swizzle.base - _log2(factor, layout)
        if base < 0 and swizzle.bits:
            raise LayoutError(f"upcast of {layout}: the swizzle moves runs of {1 << swizzle.base}, less than {factor}")
        return cast(L, Swizzle(swizzle.bits, max(base, 0), swizzle.shift) @ upcast(factor, layout.layout))

    def widen(size: Integer, stride: Integer) -> Mode:
        if (known(stride) or 0) % factor == 0:
            return size, floordiv(stride, factor)
        if not is_static(stride):
            raise LayoutError(f"upcast of {layout}: the dynamic stride {stride} must be a multiple of {factor}")
        if factor % stride:
            raise LayoutError(f"upcast of {layout}: the stride _{stride} must be a multiple or a divisor of {factor}")
        return ceil_div(size, factor // abs(stride)), apply("signum", stride)

    return cast(L, _map_modes(widen, as_layout(layout, "upcast")))


def downcast(factor: int, layout: L) -> L:
    """The layout over elements `factor` times as narrow: the same memory in bytes, say.

    >>> downcast(2, Layout((4, 64), (64, 1)))
    (_4,_128):(_128,_1)
    """
    factor = _as_factor(factor, "downcast")
    if isinstance(layout, SwizzledLayout):
        swizzle = layout.swizzle
        base = swizzle.base + _log2(factor, layout)
        return cast(L, Swizzle(swizzle.bits, base, swizzle.shift) @ downcast(factor, layout.layout))

    def is_unit(stride: Integer) -> bool:
        return is_constant(stride, 1) or is_constant(stride, -1)

    def narrow(size: Integer, stride: Integer) -> Mode:
        return (mul(size, factor), stride) if is_unit(stride) else (size, mul(stride, factor))

    plain = as_layout(layout, "downcast")
    if not any(is_unit(stride) for _, stride in plain.flat_modes):
        raise LayoutError(f"downcast of {layout}: the elements must be adjacent, but no stride is _1")
    return cast(L, _map_modes(narrow, plain))
