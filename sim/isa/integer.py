"""Integer arithmetic, which wraps."""

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.isa.floating import paired
from turnout.sim.isa.forms import Action, Form, Spelling, only_if, repeated
from turnout.sim.numerics.dtypes import DTYPES, Array, bits_of


def _remainder(a: Array, b: Array) -> Array:
    return np.where(b == 0, ~b, np.fmod(a, b))


def _quotient(a: Array, b: Array) -> Array:
    """Truncates. Division by zero has no defined result; it is all ones here."""
    return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


def _wide(a: Array, b: Array) -> Array:
    product: Array = a.astype(object if a.itemsize == 8 else f"{a.dtype.kind}{2 * a.itemsize}") * b
    return product


def _high(a: Array, b: Array) -> Array:
    return (_wide(a, b) >> 8 * a.itemsize).astype(a.dtype)


# name → operands, function
_OPERATIONS: dict[str, tuple[int, Action]] = {
    "add": (2, np.add),
    "sub": (2, np.subtract),
    "div": (2, _quotient),
    "rem": (2, _remainder),
    "min": (2, np.minimum),
    "max": (2, np.maximum),
    "abs": (1, np.abs),
    "neg": (1, np.negative),
}
_PRODUCTS: dict[str, Action] = {"lo": np.multiply, "hi": _high, "wide": _wide}
_WITH_CARRY = ("addc", "subc", "madc")
NAMES = {*_OPERATIONS, *_WITH_CARRY, "mul", "mad"}


def decode(spelling: Spelling, type_name: str) -> Form:
    carry_out = spelling.name.startswith(("add", "sub", "mad")) and spelling.flag("cc")
    if carry_out or spelling.name in _WITH_CARRY:
        return _extended(spelling, type_name, carry_out)
    if spelling.name in ("mul", "mad"):
        return _multiply(spelling, type_name)
    count, function = _OPERATIONS[spelling.name]
    signature = f"={type_name} {repeated(type_name, count)}"
    if spelling.name in ("add", "sub") and type_name == "s32" and spelling.flag("sat"):
        return Form(lambda a, b: np.clip(function(a.astype(np.int64), b), -(2**31), 2**31 - 1), signature)
    if spelling.name in ("min", "max") and spelling.flag("relu"):
        return Form(paired(lambda a, b: np.maximum(function(a, b), 0), type_name), signature)
    return Form(paired(function, type_name), signature)


def _extended(spelling: Spelling, type_name: str, carry_out: bool) -> Form:
    """One word of a longer sum or difference."""
    carry_in, sign = spelling.name in _WITH_CARRY, -1 if spelling.name.startswith("sub") else 1
    product = _PRODUCTS[spelling.one_of("lo", "hi")] if spelling.name.startswith("mad") else None

    def action(*operands: Array) -> Array | tuple[Array, Array]:
        if product:
            operands = (product(*operands[:2]), *operands[2:])
        first, *others = (bits_of(x).astype(object) for x in operands)
        total: Array = first + sign * sum(others)
        word: Array = (total % 256 ** operands[0].itemsize).astype(np.uint64)
        return (word, word != total) if carry_out else word

    inputs = repeated(type_name, 3 if product else 2)
    carries = f"{only_if(carry_in, 'pred')} {only_if(carry_out, '=pred')}"
    return Form(action, f"=b{type_name[1:]} {inputs} {carries}", carries=len(carries.split()))


def _multiply(spelling: Spelling, type_name: str) -> Form:
    part = spelling.one_of(*_PRODUCTS)
    product = _PRODUCTS[part]
    result = f"{type_name[0]}{16 * DTYPES[type_name].itemsize}" if part == "wide" else type_name
    if result not in DTYPES or type_name.endswith("x2"):
        raise Fault(f"there is no .{part} product of .{type_name}")
    if spelling.name == "mul":
        return Form(product, f"={result} {type_name} {type_name}")
    return Form(lambda a, b, c: product(a, b) + c, f"={result} {type_name} {type_name} {result}")
