"""Operators on known integers, and layouts over foreign ones."""

import itertools
import operator

import pytest

from turnout.dsl import core
from turnout.dsl.core import Dynamic, Layout, Swizzle, static_result
from turnout.dsl.core.integers import OPERATIONS, apply, known
from turnout.dsl.core.tuples import map_leaves
from turnout.dsl.errors import LayoutError

BINARY = ["add", "sub", "mul", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]


class Opaque:
    """Stands for a traced scalar: it computes, but it refuses to give up its value."""

    __hash__ = None

    def __init__(self, hidden):
        self.hidden = hidden

    def __bool__(self):
        raise AssertionError("the core looked at a foreign value")

    __int__ = __index__ = __bool__

    def __repr__(self):
        return "?"

    def apply(self, op, *operands):
        assert op in ("min", "max", "abs")
        assert any(operand is self for operand in operands)
        return Opaque(OPERATIONS[op](*map(hidden, operands)))


def hidden(value):
    return value.hidden if isinstance(value, Opaque) else value


for _name in BINARY + COMPARISONS:
    _function = getattr(operator, f"__{_name}__")
    setattr(Opaque, f"__{_name}__", lambda a, b, f=_function: Opaque(f(a.hidden, hidden(b))))
    setattr(Opaque, f"__r{_name}__", lambda a, b, f=_function: Opaque(f(b, a.hidden)))


def revealed(t):
    return map_leaves(lambda leaf: Dynamic(leaf.hidden) if isinstance(leaf, Opaque) else leaf, t)


@pytest.mark.parametrize("name", BINARY + COMPARISONS)
def test_operators_keep_pythons_meaning(name):
    function = getattr(operator, f"__{name}__")
    for a, b in itertools.product((-7, -1, 0, 1, 6), (1, 2, 5) if "shift" in name else (-4, -1, 1, 3)):
        for x, y in ((Dynamic(a), b), (a, Dynamic(b)), (Dynamic(a), Dynamic(b))):
            assert known(function(x, y)) == function(a, b)


def test_unary_operators_and_truth():
    n = Dynamic(-3)
    assert [repr(value) for value in (+n, -n, ~n, abs(n), n < 0)] == ["-3", "3", "2", "3", "1"]
    assert n < 0
    assert not n > 0


def test_static_results_of_a_foreign_operand():
    n = Opaque(5)
    for op, *args in [("mul", 0, n), ("and", n, 0), ("mod", n, 1), ("floordiv", 0, n), ("shl", 0, n), ("shr", 0, n)]:
        assert static_result(op, *args) == 0
    for op, *args in [("mul", 1, n), ("add", 0, n), ("mod", n, 2), ("eq", n, n), ("where", n, 1, 2), ("sqrt", 4)]:
        assert static_result(op, *args) is None
    assert static_result("logical_or", n, 2) is True
    assert static_result("where", n, 3, 3) == 3
    assert static_result("floordiv", -7, 2) == -4
    with pytest.raises(LayoutError, match="division by zero"):
        static_result("mod", n, 0)


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        ("floordiv", (1, Dynamic(0)), "division by zero in floordiv(1, 0)"),
        ("lcm", (0, 0), "division by zero in lcm(0, 0)"),
        ("safe_div", (Dynamic(7), 2), "safe_div(7, 2) leaves a remainder"),
        ("shl", (1, 10**12), "cannot shift left by 1000000000000: the count must be from 0 to 63"),
        ("shr", (1, -1), "cannot shift right by -1: the count is negative"),
    ],
)
def test_refusals(op, args, message):
    with pytest.raises(LayoutError) as caught:
        apply(op, *args)
    assert str(caught.value) == message


@pytest.mark.parametrize(
    "operation",
    [
        lambda n: core.coalesce(Layout((n(4), 1, n(6)))),
        lambda n: core.filter(Layout((n(4), 2, 3), (0, n(0), 1))),
        lambda n: core.composition(Layout((n(6), n(2)), (n(8), 2)), Layout((4, n(3)), (n(3), 1))),
        lambda n: core.complement(Layout(n(4), n(2)), (n(8), n(4))),
        lambda n: core.right_inverse(Layout((n(4), 8), (1, n(4)))),
        lambda n: core.left_inverse(Layout((n(16), 2), (1, 64))),
        lambda n: core.zipped_divide(Layout((n(100), n(70)), (n(72), 1)), (16, 8)),
        lambda n: core.flat_divide(Layout((n(8), n(6)), (n(6), 1)), Layout(4, 2)),
        lambda n: core.raked_product(Layout((2, 2), (1, 4)), Layout((n(2), n(3)))),
        lambda n: core.tile_to_shape(Layout((8, 8)), (n(20), 16)),
        lambda n: core.upcast(4, Layout((n(16), n(3)), (1, n(32)))),
        lambda n: core.downcast(2, Layout((n(16), n(3)), (1, n(32)))),
    ],
)
def test_foreign_leaves_act_as_known_dynamic_ones(operation):
    got, want = operation(Opaque), operation(Dynamic)
    assert Layout(revealed(got.shape), revealed(got.stride)) == want
    assert repr(revealed((got.size, got.cosize, got(Opaque(5))))) == repr((want.size, want.cosize, want(Dynamic(5))))


def test_a_foreign_coordinate():
    staged = Swizzle(3, 3, 3) @ Layout(((8, 2), 64), ((64, 1024), 1))
    assert staged(Opaque(11), Opaque(17)).hidden == staged(11, 17)
    assert Layout((4, 4), (0, 0))(Opaque(5)) == 0


def test_foreign_leaves_compare_by_identity():
    m, n = Opaque(8), Opaque(8)
    assert len({Layout((m, 4)), Layout((m, 4), (1, m)), Layout((n, 4)), Layout((Dynamic(8), 4)), Layout((8, 4))}) == 4
    assert [leaf is m for leaf in core.dynamic_leaves(((2, m), 4, n))] == [True, False]
    assert Layout(m)._repr_svg_() is None
