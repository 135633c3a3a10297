"""Comparisons and selection."""

import numpy as np

from turnout.sim.isa.forms import Action, Form, Spelling, instruction, only_if
from turnout.sim.numerics.dtypes import BITS, DTYPES, FLOATS, INTEGERS, Array, bits_of, element
from turnout.sim.numerics.rounding import flush

_ORDERED: dict[str, Action] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_FLOAT: dict[str, Action] = {
    **_ORDERED,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_SIGNED: dict[str, Action] = {**_ORDERED, "ne": np.not_equal}
_UNSIGNED: dict[str, Action] = {**_SIGNED, "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
_COMBINE: dict[str, Action] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
_CLASSES: dict[str, Action] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda x: x == x,
    "notanumber": np.isnan,
    "normal": lambda x: np.isfinite(x) & (flush(x) == x),  # zero counts as normal
    "subnormal": lambda x: np.isfinite(x) & (flush(x) != x),
}


def _comparison(spelling: Spelling, type_name: str) -> Action:
    """On a packed pair, it gives the two halves' results side by side."""
    table = _FLOAT if type_name in FLOATS else _SIGNED if type_name[0] == "s" else _UNSIGNED
    test = table[spelling.one_of(*table)]
    half = element(type_name)
    if type_name in FLOATS and spelling.flag("ftz"):
        return lambda a, b: test(flush(a.view(half)), flush(b.view(half)))
    return test if half == DTYPES[type_name] else lambda a, b: test(a.view(half), b.view(half))


@instruction("setp")
def _setp(spelling: Spelling) -> Form:
    name = spelling.one_of(*BITS, *INTEGERS, *FLOATS)
    test, operator, two = _comparison(spelling, name), spelling.option(*_COMBINE), "|" in spelling.shapes
    signature = f"=pred {only_if(two, '=pred')} {name} {name} {only_if(operator, 'pred')}"
    if not two and not operator:
        return Form(test, signature)

    def action(a: Array, b: Array, *other: Array) -> Array | list[Array]:
        holds = test(a, b)
        results = [holds[..., 0::2], holds[..., 1::2]] if name.endswith("x2") else [holds, ~holds]
        if operator:
            results = [_COMBINE[operator](result, *other) for result in results]
        return results if two else results[0]

    return Form(action, signature)


@instruction("set")
def _set(spelling: Spelling) -> Form:
    """True is 1.0 in a float and all ones in an integer; for a packed pair, in each half."""
    result, name = spelling.one_of(*INTEGERS, *FLOATS), spelling.one_of(*BITS, *INTEGERS, *FLOATS)
    test, operator = _comparison(spelling, name), spelling.option(*_COMBINE)
    halves = 2 if name.endswith("x2") else 1
    size = DTYPES[result].itemsize
    true = bits_of(np.ones(1, element(result))) if result in FLOATS else ~np.zeros(1, f"u{size // halves}")

    def action(a: Array, b: Array, *other: Array) -> Array:
        holds = _COMBINE[operator](test(a, b), other[0].repeat(halves, -1)) if operator else test(a, b)
        bits: Array = holds * true
        return bits.view(f"u{size}")

    return Form(action, f"=b{8 * size} {name} {name} {only_if(operator, 'pred')}")


@instruction("selp")
def _selp(spelling: Spelling) -> Form:
    name = spelling.one_of(*BITS, *INTEGERS, "f32", "f64")
    return Form(lambda a, b, condition: np.where(condition, a, b), f"={name} {name} {name} pred")


@instruction("testp")
def _testp(spelling: Spelling) -> Form:
    return Form(_CLASSES[spelling.one_of(*_CLASSES)], f"=pred {spelling.one_of('f32', 'f64')}")
