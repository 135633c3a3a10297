"""The algebra against its laws, and against pycute."""

import numpy as np
import pycute
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from turnout.dsl import core
from turnout.dsl.core import Layout, Swizzle
from turnout.dsl.errors import LayoutError

quick = settings(max_examples=80, derandomize=True, database=None, deadline=None)

ANY_SIZES = st.sampled_from([1, 2, 3, 4, 6])
POWERS = st.sampled_from([1, 2, 4, 8])


@st.composite
def layouts(draw, sizes=ANY_SIZES, gaps=None):
    """With `gaps`, an injective layout: compact in some order, with each stride scaled by a gap."""
    shape = draw(st.lists(sizes, min_size=1, max_size=3))
    stride, span = [0] * len(shape), 1
    for mode in draw(st.permutations(range(len(shape)))):
        stride[mode] = draw(st.integers(0, 12)) if gaps is None else span * draw(st.sampled_from(gaps))
        span = stride[mode] * shape[mode]
    flat = Layout(shape, stride)
    return core.concatenate(flat[:2], *flat[2:]) if draw(st.booleans()) else flat


@st.composite
def swizzles(draw):
    bits = draw(st.integers(0, 2))
    distance = draw(st.integers(max(bits, 1), 4))  # pycute recurses without end on a shift of 0.
    return Swizzle(bits, draw(st.integers(0, 2)), distance * draw(st.sampled_from([1, -1])))


injective = layouts(gaps=[1, 1, 2, 3])
binary = layouts(POWERS, gaps=[1, 2])


def offsets(layout):
    return layout(np.arange(layout.size)).tolist()


def to_pycute(layout):
    return pycute.Layout(layout.shape, layout.stride)


def same(ours, theirs):
    return core.equivalent(ours, Layout(theirs.shape, theirs.stride))


@quick
@given(layouts())
def test_evaluation(layout):
    assert offsets(layout) == [to_pycute(layout)(i) for i in range(layout.size)]
    assert layout.cosize == max(offsets(layout)) + 1


@quick
@given(layouts())
def test_simplifying_keeps_the_function(layout):
    assert offsets(core.coalesce(layout)) == offsets(core.flatten(layout)) == offsets(layout)
    assert set(offsets(core.filter(layout))) == set(offsets(layout))
    assert core.coalesce(layout).shape == pycute.coalesce(to_pycute(layout)).shape


@settings(quick, max_examples=300)
@given(layouts(), layouts())
def test_a_composition_is_right_or_refused(outer, inner):
    try:
        result = core.composition(outer, inner)
    except LayoutError:
        assume(False)
    assert offsets(result) == outer(np.array(offsets(inner))).tolist()


@quick
@given(injective, st.integers(1, 500))
def test_complement(layout, size):
    rest = core.complement(layout, size)
    assert offsets(rest) == sorted(offsets(rest))
    covered = sorted(offsets(core.concatenate(layout, rest)))
    assert covered == list(range(len(covered)))
    assert len(covered) >= size
    assert same(rest, pycute.complement(to_pycute(layout), size))


@quick
@given(injective)
def test_inverses(layout):
    right, left = core.right_inverse(layout), core.left_inverse(layout)
    assert layout(np.array(offsets(right))).tolist() == list(range(right.size))
    assert right.size not in offsets(layout)
    assert left(np.array(offsets(layout))).tolist() == list(range(layout.size))
    assert same(right, pycute.right_inverse(to_pycute(layout)))


@quick
@given(binary, binary)
def test_powers_of_two_agree_with_pycute(block, tiler):
    whole = core.logical_product(block, Layout(1 << 13))
    assert same(core.composition(whole, tiler), pycute.composition(to_pycute(whole), to_pycute(tiler)))
    assert same(core.logical_divide(whole, tiler), pycute.logical_divide(to_pycute(whole), to_pycute(tiler)))
    assert same(core.logical_product(block, tiler), pycute.logical_product(to_pycute(block), to_pycute(tiler)))


@quick
@given(st.tuples(*[st.integers(1, 20)] * 6))
def test_a_divide_finds_each_element_in_its_tile(numbers):
    m, n, tile_m, tile_n, *stride = numbers
    layout = Layout((m, n), stride)
    i, j = np.indices((m, n))
    within, which = (i % tile_m, j % tile_n), (i // tile_m, j // tile_n)
    zipped = core.zipped_divide(layout, (tile_m, tile_n))
    assert [mode.size for mode in zipped[1]] == [-(-m // tile_m), -(-n // tile_n)]
    assert np.array_equal(zipped(within, which), layout(i, j))
    assert np.array_equal(core.tiled_divide(layout, (tile_m, tile_n))(within, *which), layout(i, j))
    assert np.array_equal(core.flat_divide(layout, (tile_m, tile_n))(*within, *which), layout(i, j))


@quick
@given(binary, binary)
def test_products_place_disjoint_copies(block, tiler):
    placed = sorted(offsets(core.logical_product(block, tiler)))
    assert len(set(placed)) == block.size * tiler.size
    for product in (core.blocked_product, core.raked_product, core.tiled_product, core.zipped_product):
        assert sorted(offsets(product(block, tiler))) == placed


@quick
@given(swizzles(), layouts())
def test_swizzles(swizzle, layout):
    swizzled = offsets(swizzle @ layout)
    assert swizzled == [pycute.Swizzle(swizzle.bits, swizzle.base, swizzle.shift)(x) for x in offsets(layout)]
    assert swizzle(np.array(swizzled)).tolist() == offsets(layout)
    assert max(swizzled) < (swizzle @ layout).cosize
    assert core.equivalent(swizzle @ layout, layout) == (swizzled == offsets(layout))


@quick
@given(*[layouts(st.sampled_from([1, 2, 4]), gaps=[1, 1, 2])] * 2)
def test_equivalent_means_equal_offsets(a, b):
    assert core.equivalent(a, b) == (offsets(a) == offsets(b))
