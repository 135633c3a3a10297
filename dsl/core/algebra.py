"""The basic operations on layouts: coalescing, complements, inverses and comparison.

Results are spelled as CuTe spells them, and only static leaves decide that spelling: a dynamic size of 1 or a dynamic
stride of 0 removes no mode. A condition is checked whenever its values are known, and assumed of foreign leaves.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from turnout.dsl.core import tuples
from turnout.dsl.core.integers import Integer, ceil_div, floordiv, is_constant, is_static, known, mul, static_result
from turnout.dsl.core.layout import Layout, Mode, as_layout, column_major, from_modes
from turnout.dsl.core.swizzle import AnyLayout, SwizzledLayout, keeps_swizzle
from turnout.dsl.core.tuples import IntTuple, leaves, show
from turnout.dsl.errors import LayoutError

MAX_ENUMERATED = 1 << 22
"""The largest size at which `equivalent` compares layouts offset by offset."""


@keeps_swizzle
def flatten(layout: Layout) -> Layout:
    """The same modes without nesting.

    >>> flatten(Layout(((2, 3), 4)))
    (_2,_3,_4):(_1,_2,_6)
    """
    return Layout(leaves(layout.shape), leaves(layout.stride)) if layout.depth else layout


def merge_modes(modes: Sequence[Mode]) -> list[Mode]:
    """Drop modes of size 1, and join each mode with a next one that continues it."""
    merged: list[Mode] = []
    for size, stride in reversed(modes):
        if is_constant(size, 1):
            continue
        if merged and all(map(is_static, merged[0])) and static_result("mul", size, stride) == merged[0][1]:
            merged[0] = mul(size, merged[0][0]), stride
        else:
            merged.insert(0, (size, stride))
    return merged


@keeps_swizzle
def coalesce(layout: Layout) -> Layout:
    """The same function of an index, in as few modes as possible.

    >>> coalesce(Layout((2, 1, 6), (1, 7, 2)))
    _12:_1
    """
    return from_modes(merge_modes(layout.flat_modes))


@keeps_swizzle
def filter(layout: Layout) -> Layout:
    """`coalesce` without the modes of stride 0, which only repeat the offsets that the others give.

    >>> filter(Layout((4, 3), (0, 2)))
    _3:_2
    """
    moving = [(size, stride) for size, stride in layout.flat_modes if not is_constant(stride, 0)]
    return from_modes(merge_modes(moving))


def _join_sizes(sizes: Sequence[Integer]) -> tuple[Integer, ...]:
    """Multiply each run of static sizes, and each run of dynamic ones."""
    return tuple(tuples.product(tuple(run)) for _, run in itertools.groupby(sizes, is_static))


def complement(layout: Layout, size: IntTuple | None = None) -> Layout:
    """The increasing layout of the offsets at which `layout` can repeat without overlap, until it covers `size`.

    `size` is an integer or a shape. It defaults to the cosize, which fills only the gaps. Here the layout gives the
    offsets 0 and 2, and copies of it at 0, 1, 4 and 5 cover all from 0 to 7:

    >>> complement(Layout(2, 2), 8)
    (_2,_2):(_1,_4)
    """
    filtered = filter(as_layout(layout, "complement"))
    target = leaves(filtered.cosize if size is None else tuples.as_shape(size))
    modes = filtered.flat_modes
    if is_constant(filtered.stride, 0):
        counts = _join_sizes(target)
        return from_modes(zip(counts, column_major(counts)))
    if len(modes) > 1:
        if tuples.dynamic_leaves(filtered.stride):
            raise LayoutError(f"complement of {layout}: several modes need static strides, to be put in order")
        modes = tuple(sorted(modes, key=lambda mode: mode[1]))

    gaps: list[Mode] = []
    span: Integer = 1
    for length, stride in modes:
        step, covered = known(stride), known(span)
        if known(length) == 0:
            raise LayoutError(f"complement of {layout}: the layout is empty")
        if step is not None and step < 0:
            raise LayoutError(f"complement of {layout}: the stride {show(stride)} is negative")
        if step is not None and covered is not None and step < covered:
            raise LayoutError(
                f"complement of {layout}: the layout must be injective, with no modes interleaved, but the stride "
                f"{show(stride)} falls inside the span {show(span)} of the modes below it"
            )
        gaps.append((floordiv(stride, span), span))
        span = mul(stride, length)

    repeats, divisor = [], span
    for position, extent in enumerate(target):
        if position:
            divisor = ceil_div(divisor, target[position - 1])
        repeats.append(ceil_div(extent, divisor))
    counts = _join_sizes(repeats)
    return from_modes(merge_modes([*gaps, *zip(counts, column_major(counts, span))]))


def _by_stride(layout: Layout) -> list[tuple[Integer, int, Integer]]:
    """The size, stride and index step of each coalesced mode whose stride is static, by increasing stride."""
    modes = coalesce(layout).flat_modes
    steps = itertools.accumulate((size for size, _ in modes[:-1]), mul, initial=1)
    rows = [(size, stride, step) for (size, stride), step in zip(modes, steps) if is_static(stride)]
    # An exchange sort leaves equal strides in CuTe's order, which a stable sort does not.
    for i, j in itertools.combinations(range(len(rows)), 2):
        if rows[j][1] < rows[i][1]:
            rows[i], rows[j] = rows[j], rows[i]
    return rows


def right_inverse(layout: Layout) -> Layout:
    """A layout R with `layout(R(i)) == i`, over the run of offsets from 0 that the static strides reach.

    So it answers "which index has offset i?", and its size says how many offsets from 0 on are contiguous.

    >>> right_inverse(Layout((2, 4), (4, 1)))
    (_4,_2):(_2,_1)
    """
    modes: list[Mode] = []
    reached: Integer = 1
    for size, stride, step in _by_stride(as_layout(layout, "right_inverse")):
        if is_constant(reached, stride):
            modes.append((size, step))
            reached = mul(size, stride)
    return from_modes(merge_modes(modes))


def left_inverse(layout: Layout) -> Layout:
    """A layout R with `R(layout(i)) == i`, if `layout` is injective. Unlike `right_inverse`, it allows gaps.

    >>> left_inverse(Layout(4, 2))
    (_2,_4):(_0,_1)
    """
    if tuples.dynamic_leaves(coalesce(as_layout(layout, "left_inverse")).stride):
        raise LayoutError(f"left_inverse of {layout}: the strides must be static")
    rows = _by_stride(layout)
    modes: list[Mode] = []
    below, below_step = 1, 0
    for _, stride, step in rows:
        if stride < 0:
            raise LayoutError(f"left_inverse of {layout}: the stride {show(stride)} is negative")
        if stride % below:
            raise LayoutError(
                f"left_inverse of {layout}: each stride must divide the next larger, "
                f"but {show(below)} does not divide {show(stride)}"
            )
        if stride:
            modes.append((stride // below, below_step))
            below, below_step = stride, step
    return from_modes(merge_modes([*modes, (rows[-1][0], below_step)]))


def equivalent(a: AnyLayout, b: AnyLayout) -> bool:
    """Whether two static layouts have one size and give each index the same offset. Their shapes may differ."""
    for layout in (a, b):
        if not isinstance(layout, AnyLayout) or not layout.is_static:
            raise LayoutError(f"equivalent compares static layouts, but got {show(layout)}")
    if a.size != b.size:
        return False
    # A coalesced layout is a normal form, and a swizzle is a bijection.
    if a.size == 0 or coalesce(a) == coalesce(b):
        return True
    swizzle_a, swizzle_b = (x.swizzle if isinstance(x, SwizzledLayout) else None for x in (a, b))
    if swizzle_a == swizzle_b:
        return False
    if a.size > MAX_ENUMERATED:
        raise LayoutError(
            f"equivalent compares differently swizzled layouts up to a size of {MAX_ENUMERATED}, but got {a.size}"
        )
    indices = np.arange(a.size)
    return np.array_equal(a(indices), b(indices))
