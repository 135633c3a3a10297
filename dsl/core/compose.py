"""Composition: looking at one layout through another."""

from collections.abc import Callable
from typing import Any, TypeAlias

from turnout.dsl.core import tuples
from turnout.dsl.core.algebra import merge_modes
from turnout.dsl.core.integers import Integer, apply, ceil_div, floordiv, is_constant, known, mul
from turnout.dsl.core.layout import Layout, Mode, concatenate, from_modes
from turnout.dsl.core.swizzle import keeps_swizzle
from turnout.dsl.core.tuples import show
from turnout.dsl.errors import LayoutError

Tiler: TypeAlias = Any
"""A layout, a size, or a tuple with a tiler for each of the leading modes."""


def as_tiler(tiler: object) -> Tiler:
    """A user's tiler as nested tuples of layouts and sizes."""

    def leaf(value: object, what: str) -> Tiler:
        return value if isinstance(value, Layout) else tuples.as_shape(tuples.normalize(value, what))

    return tuples.normalize(tiler, "a tiler that is not a plain layout", leaf)


def by_mode(operation: Callable[[Layout, Tiler], Layout], layout: Layout, tiler: tuple[Tiler, ...]) -> list[Layout]:
    """`operation` on each mode that has a tiler."""
    if len(tiler) > layout.rank:
        raise LayoutError(f"the tiler {show(tiler)} has {len(tiler)} modes, but {layout} has only {layout.rank}")
    return list(map(operation, layout, tiler))


@keeps_swizzle
def composition(layout: Layout, tiler: Tiler) -> Layout:
    """The layout R with `R(c) == layout(tiler(c))`.

    A size `n` stands for `n:1`. A tuple composes mode by mode, and drops the modes that it does not reach.

    >>> composition(Layout(20, 2), Layout((4, 5), (5, 1)))
    (_4,_5):(_10,_2)
    """
    tiler = as_tiler(tiler)
    if isinstance(tiler, tuple):
        return concatenate(*by_mode(composition, layout, tiler))
    return compose(layout, tiler if isinstance(tiler, Layout) else Layout(tiler, 1), exact=True)


def compose(outer: Layout, inner: Layout, *, exact: bool) -> Layout:
    """Compose each leaf of `inner` with `outer`.

    Unless `exact`, a leaf may run over the end of a mode of `outer`, as if that mode were padded. This is how a
    divide rounds its count of tiles up.
    """
    # The last mode has no end, so it stays even if its size is 1.
    *leading, (last_size, last_stride) = outer.flat_modes or [(1, 0)]
    *bounded, (_, last_stride) = merge_modes([*leading, (2 if is_constant(last_size, 1) else last_size, last_stride)])
    reach = [0] * len(bounded)  # The largest coordinate that the leaves together give each bounded mode.

    def refuse(reason: str) -> LayoutError:
        return LayoutError(f"cannot compose {outer} with {inner}: {reason}")

    def check(position: int, count: Integer, step: Integer) -> None:
        """Can `count` indices, `step` apart, be split at the end of this mode of `outer`?"""
        extent, n, d = known(bounded[position][0]), known(count), known(step)
        if extent == 0:
            raise refuse("the first layout is empty")
        if d == 0:
            raise refuse("a dynamic stride of 0 leads to a division by zero; make it static")
        if extent is None or n is None or d is None or n <= 1 or d % extent == 0:
            return
        d = abs(d)
        fit = min(-(-extent // d), n)
        if d > extent or (exact and fit < n and extent % d):
            raise refuse(
                f"stride divisibility fails, as neither the stride {d} nor the size {extent} divides the other"
            )
        if n % fit:
            raise refuse(
                f"shape divisibility fails, as a mode of size {extent} holds {fit} steps of {d}, "
                f"and {fit} does not divide {n}"
            )
        reach[position] += (fit - 1) * d

    def check_carries() -> None:
        """The leaves are composed one by one, which is right only if their sum stays within each mode."""
        carry = 0
        following = [*(stride for _, stride in bounded[1:]), last_stride]
        for (size, stride), next_stride, total in zip(bounded, following, reach):
            extent, step = known(size), known(stride)
            total += carry
            carry = total // extent if extent else 0
            # Dynamic modes stay apart even where one continues the other, and there a carry does no harm.
            if extent and carry and (step is None or extent * step != known(next_stride)):
                raise refuse(f"the second layout's modes add up to {total} within a mode of size {extent}")

    def visit(part: Layout) -> Layout:
        if part.depth:
            return concatenate(*map(visit, part))
        count, step = part.shape, part.stride
        if is_constant(step, 0):
            return part
        modes: list[Mode] = []
        for position, (extent, stride) in enumerate(bounded):
            check(position, count, step)
            distance = apply("abs", step)
            fit = ceil_div(extent, distance)
            if not is_constant(fit, 1) and not is_constant(count, 1):
                taken = apply("min", fit, count)
                modes.append((taken, mul(step, stride)))
                count = floordiv(count, taken)
            sign = apply("max", apply("min", step, 1), -1)
            step = mul(ceil_div(distance, extent), sign)
        if not modes or not is_constant(count, 1):
            modes.append((count, mul(step, last_stride)))
        return from_modes(modes)

    result = visit(inner)
    if exact:
        check_carries()
    return result
