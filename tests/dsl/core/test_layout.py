"""Layouts and swizzles as Python values, and the texts of their errors."""

import copy
import pickle

import numpy as np
import pytest

from turnout.dsl import core
from turnout.dsl.core import Dynamic, Layout, Swizzle
from turnout.dsl.core.notation import evaluate
from turnout.dsl.errors import LayoutError

STAGED = Swizzle(3, 3, 3) @ Layout((8, 64), (64, 1))


def test_parts():
    layout = Layout(((2, 1), 4, Dynamic(3)))
    assert repr(layout) == "((_2,_1),_4,3):((_1,_0),_2,_8)"
    assert (layout.rank, layout.depth, repr(layout.size), layout.is_static) == (3, 2, "24", False)
    assert list(layout) == [Layout((2, 1)), Layout(4, 2), layout[-1]]
    assert layout[:2] == core.concatenate(layout[0], layout[1])
    assert Layout(4, 2)[0] == Layout(4, 2)


def test_empty_layouts():
    assert (Layout((0, 4), (8, 1)).size, Layout((0, 4), (8, 1)).cosize) == (0, 0)
    assert (Layout(()).size, Layout(())(0), core.coalesce(Layout(()))) == (1, 0, Layout(1))
    assert core.zipped_divide(Layout((0, 8), (8, 1)), (4, 4))[1].size == 0


def test_lists_and_numpy_integers():
    layout = Layout([np.int32(4), np.array([2, 3])], [np.array(6), (np.uint8(3), 1)])
    assert repr(layout) == "(_4,(_2,_3)):(_6,(_3,_1))"
    assert layout([np.int64(1), [1, 2]]) == layout(1, (1, 2)) == layout(1, 5) == 11
    assert core.zipped_divide(layout, np.array([2, 2])) == core.zipped_divide(layout, [2, Layout(np.int8(2))])
    assert Swizzle(*np.array([3, 3, 3])) == STAGED.swizzle


def test_arrays_broadcast_and_do_not_overflow():
    rows, columns = np.arange(4, dtype=np.uint8)[:, None], np.arange(3, dtype=np.uint8)
    assert Layout((4, 3), (1000, -1))(rows, columns).tolist() == [[1000 * i - j for j in range(3)] for i in range(4)]
    assert Layout((4, 3), (0, 0))(rows, columns).tolist() == [[0] * 3] * 4
    assert Swizzle(1, 0, -8)(columns).tolist() == [0, 257, 2]


def test_layouts_are_values():
    for layout in (Layout((4, Dynamic(2))), STAGED):
        assert len({layout, pickle.loads(pickle.dumps(layout)), copy.deepcopy(layout), evaluate(repr(layout))}) == 1
    assert len({Layout(4), Layout((4,)), Layout(Dynamic(4))}) == 3
    with pytest.raises(AttributeError):
        STAGED.layout.shape = 4


def test_swizzled_layouts():
    assert repr(STAGED) == "Sw<3,3,3> o _0 o (_8,_64):(_64,_1)"
    assert [STAGED(row, 0) % 64 for row in range(8)] == list(range(0, 64, 8))
    assert (STAGED.shape, STAGED.size, STAGED.cosize) == ((8, 64), 512, 512)
    assert core.tile_to_shape(STAGED, (64, 64))(9, 3) == 512 + STAGED(1, 3)
    assert core.zipped_divide(STAGED, (4, 8))((3, 1), (1, 2)) == STAGED(7, 17)
    assert core.composition(STAGED, Layout(8, 8))(5) == STAGED(0, 5)
    assert core.downcast(2, STAGED)(3, 10) == 2 * STAGED(3, 5)
    assert core.upcast(2, core.downcast(2, STAGED)) == STAGED


def test_equivalent():
    assert core.equivalent(Layout((2, 1, 4)), Layout(8))
    assert not core.equivalent(Layout((2, 4), (4, 1)), Layout(8))
    assert not core.equivalent(Layout(4), Layout(8))
    assert not core.equivalent(STAGED, STAGED.layout)
    assert core.equivalent(STAGED.swizzle @ Layout(64), Layout(64))
    assert core.equivalent(Swizzle(1, 0, 1) @ Layout(2, 2), Layout(2, 3))


def test_a_carry_between_dynamic_modes_that_continue_each_other():
    assert repr(evaluate("size(composition((8,6):(1,8), (_2,_6):(_6,_1)))")) == "12"


BAD_CALLS = [
    (lambda: Layout(4.0), "a size must be an integer, not 4.0 (float)"),
    (lambda: Layout(np.array([2.5])), "a size must be an integer, not 2.5 (float)"),
    (lambda: Layout((4, True)), "a size must be an integer, not True (bool)"),
    (lambda: Layout("4:1"), "a size must be an integer, not '4:1' (str)"),
    (lambda: Layout((4, 2), (1, None)), "a stride must be an integer, not None (NoneType)"),
    (lambda: Layout(10**5000), "a size does not fit in a signed 64-bit integer"),
    (lambda: Layout((4, 2))[2], "(_4,_2) has rank 2, so it has no mode 2"),
    (lambda: Layout(4)(np.zeros(2)), "a coordinate must be an integer, not an array of float64"),
    (lambda: Layout(4)(np.array([1, -2])), "a coordinate cannot be negative, but is -2"),
    (lambda: Layout((4, 4))(np.arange(2), np.arange(3)), "coordinate arrays of shapes [(2,), (3,)] do not broadcast"),
    (lambda: Layout(4, 1 << 62)(np.arange(4)), "is too large to evaluate on 64-bit arrays"),
    (lambda: Swizzle(Dynamic(3), 3, 3), "a swizzle's bits must be static, not 3"),
    (lambda: STAGED.swizzle @ STAGED, "Sw<3,3,3> @ needs a plain layout, shape:stride, but got Sw<3,3,3> o"),
    (lambda: core.equivalent(Layout(Dynamic(4)), Layout(4)), "equivalent compares static layouts, but got 4:_1"),
    (lambda: core.equivalent(STAGED.swizzle @ Layout(1 << 40), Layout(1 << 40)), "up to a size of 4194304"),
]
BAD_EXPRESSIONS = [
    ("(_4,_2):_1", "the shape (_4,_2) and the stride _1 are not congruent"),
    ("(_4,-2):(_1,_4)", "the shape (_4,-2) has a negative size"),
    ("eval((_4,_2):(_1,_4), (1,1,1))", "the coordinate (1,1,1) is not nested like the shape (_4,_2)"),
    ("composition((_4,_6):(_1,_5), _2:_6)", "neither the stride 6 nor the size 4 divides the other"),
    ("composition((4,6):(1,5), 4:3)", "neither the stride 3 nor the size 4 divides the other"),
    ("composition((_4,_6):(_1,_5), _6)", "shape divisibility fails, as a mode of size 4 holds 4 steps of 1"),
    ("composition((_2,_2):(_1,_9), (_2,_2):(_1,_1))", "modes add up to 2 within a mode of size 2"),
    ("composition((_4,_6):(_1,_5), _2:0)", "a dynamic stride of 0 leads to a division by zero"),
    ("composition((_0,_6):(_1,_5), _2)", "the first layout is empty"),
    ("complement((_4,_4):(_1,_2))", "must be injective, with no modes interleaved, but the stride _2 falls inside"),
    ("complement((_4,_4):(1,8))", "several modes need static strides"),
    ("complement(_4:_-1, _8)", "the stride _-1 is negative"),
    ("logical_divide(_8:_1, _0)", "complement of _0:_1: the layout is empty"),
    ("left_inverse((_2,_2):(_2,_5))", "each stride must divide the next larger, but _2 does not divide _5"),
    ("left_inverse(_4:2)", "the strides must be static"),
    ("left_inverse(_4:_-2)", "the stride _-2 is negative"),
    ("zipped_divide(_8:_1, (_2,_2))", "the tiler (_2,_2) has 2 modes, but _8:_1 has only 1"),
    ("blocked_product(_2:_1, (_2,_2))", "blocked_product needs a plain layout, shape:stride, but got (_2,_2)"),
    ("tile_to_shape((_8,_8):(_1,_8), (_12,_8))", "does not divide the shape (_12,_8): 12 is no multiple of 8"),
    ("tile_to_shape((_8,_8):(_1,_8), _64)", "has more modes than the shape _64"),
    ("upcast(4, _8:_6)", "the stride _6 must be a multiple or a divisor of 4"),
    ("upcast(4, _8:2)", "the dynamic stride 2 must be a multiple of 4"),
    ("upcast(0, _8:_1)", "the factor of upcast must be static and positive, not 0"),
    ("upcast(16, Sw<3,3,3> o _512:_1)", "the swizzle moves runs of 8, less than 16"),
    ("downcast(3, Sw<3,3,3> o _512:_1)", "a swizzle needs a power of two"),
    ("downcast(2, _8:_2)", "the elements must be adjacent, but no stride is _1"),
    ("Sw<3,3,2>", "Sw<3,3,2>: the two fields overlap"),
    ("Sw<1,-1,2>", "Sw<1,-1,2>: bits and base cannot be negative"),
    ("swizzle(1,999999999999,1, 5)", "base + |shift| + bits must be less than 64"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS)
def test_bad_values(call, message):
    with pytest.raises(LayoutError) as caught:
        call()
    assert message in str(caught.value)


@pytest.mark.parametrize(("text", "message"), BAD_EXPRESSIONS)
def test_inadmissible_operations(text, message):
    with pytest.raises(LayoutError) as caught:
        evaluate(text)
    assert message in str(caught.value).splitlines()[0]


def test_a_list_that_holds_itself():
    shape = []
    shape.append(shape)
    with pytest.raises(LayoutError, match="nested more than 64 deep"):
        Layout(shape)
