"""Reading the notation."""

import contextlib
import random

import pytest

from turnout.dsl.core import Dynamic, Layout, Swizzle, notation
from turnout.dsl.core.notation import evaluate, render
from turnout.dsl.errors import LayoutError

STAGED = Swizzle(3, 3, 3) @ Layout((8, 64), (64, 1))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (" ( _4 ,\t8 ) : ( _-1 , _4 )\r\n", Layout((4, Dynamic(8)), (-1, 4))),
        ("(_4,):(_1,)", Layout((4,))),
        ("Sw<3,3,3>o_0o(_8,_64):(_64,_1)", STAGED),
        ("Sw< 3, 3, 3 > o (_8,_64):(_64,_1)", STAGED),
        ("composition(Sw<3,3,3>, (_8,_64):(_64,_1))", STAGED),
        ("_8:_2 o _4:_2", Layout(4, 4)),
        ("coalesce (concatenate(_2:_1, flatten(_4:_2)))", Layout(8)),
        ("eval((_4,_8):(_8,_1), _1, _2)", 10),
        ("size((_4,_8))", 32),
    ],
)
def test_spellings(text, value):
    assert evaluate(text) == value


def test_a_tiler_prints_back():
    assert render(evaluate("< _2:_1, <_3, 4:_2>, (_2,_2) >")) == "<_2:_1,<_3,4:_2>,(_2,_2)>"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "column 1: expected an integer, a tuple or a function, but found the end"),
        ("(_4,_8:(_1,_4)", "column 5: the shape _8 and the stride (_1,_4) are not congruent"),
        ("(_4,_8):(_1,_4", "column 15: expected ',' or ')', but found the end"),
        ("_4:_1 _2", "column 7: expected the end, but found '_2'"),
        ("4.5:1", "column 2: expected the end, but found '.'"),
        ("size(coalese(_4:_1))", "column 6: unknown function 'coalese'; did you mean 'coalesce'?"),
        ("print(4)", "column 1: unknown function 'print'; there are blocked_product, coalesce,"),
        ("size _4", "column 6: expected '(', but found '_4'"),
        ("complement(_4:_1, _8, _2)", "column 1: complement takes (layout, size), but got 3"),
        ("eval(_4, 1)", "column 1: eval needs a layout, shape:stride, but got _4"),
        ("eval((0,4):(1,1), 3)", "column 1: division by zero in mod(3, 0)"),
        ("9" * 4000, "column 1: the value does not fit in a signed 64-bit integer"),
        ("size((4294967296,4294967296):(0,0))", "column 1: the value does not fit in a signed 64-bit integer"),
        ("(" * 2000, "column 33: brackets are nested more than 32 deep"),
        ("1," * 10**6, "the expression is longer than 4096 characters"),
        (f"({'1,' * 200})", "column 1: the value has more than 128 modes"),
        ("(1,1):(1,1)" + " o (1,1):(1,1)" * 100, "column 97: the value has more than 128 modes"),
    ],
    ids=lambda text: text[:24],
)
def test_mistakes(text, message):
    with pytest.raises(LayoutError) as caught:
        evaluate(text)
    assert str(caught.value).startswith(message)


def test_the_caret_stays_under_the_mistake_in_a_long_line():
    with pytest.raises(LayoutError) as caught:
        evaluate("(" + "_1,\t" * 100 + "?," + "_1," * 100 + ")")
    message, excerpt, caret = str(caught.value).splitlines()
    assert message.startswith("column 402: ")
    assert excerpt[caret.index("^")] == "?"
    assert len(excerpt) < 120


def test_only_our_errors_come_out():
    rng = random.Random(0)
    operands = [
        "_0", "0", "_1", "-1", "_4", "6", "_4611686018427387904", "()", "(())", "(_2,3)", "((_2,_2),_0)", "():()",
        "_0:_1", "0:0", "_4:_-2", "(_4,2):(_1,_8)", "(_2,(_2,_3)):(_0,(_3,1))", "(_0,_2):(_2,_1)", "(_4):(_2)",
        "(_2,()):(_1,())", "<_2:_1,_2>", "<<_2:_1>>", "Sw<1,0,1>", "Sw<1,1,-1> o _8:_1", "smem_ptr[16b](unset)",
    ]  # fmt: skip
    functions = sorted(notation.FUNCTIONS)

    def expression(depth):
        if depth == 0 or rng.random() < 0.3:
            return rng.choice(operands)
        args = ", ".join(expression(depth - 1) for _ in range(rng.choice([1, 1, 2, 2, 2, 2, 4])))
        return f"{rng.choice(functions)}({args})"

    accepted = 0
    for _ in range(8000):
        text = expression(rng.choice([1, 1, 2]))
        if rng.random() < 0.2:
            cut = rng.randrange(len(text))
            text = text[:cut] + rng.choice(["", ":", " o ", "(", ">", "\0", "\u0663"]) + text[cut + 1 :]
        with contextlib.suppress(LayoutError):
            render(evaluate(text))
            accepted += 1
    assert accepted > 1000
