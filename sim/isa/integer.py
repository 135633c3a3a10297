"""Integer arithmetic, which wraps."""

import numpy as np

from turnout.sim.dtypes import DTYPES, Array
from turnout.sim.faults import Fault
from turnout.sim.forms import Action, Form, Spelling
from turnout.sim.isa.floating import paired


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
NAMES = {*_OPERATIONS, "mul", "mad"}


def decode(spelling: Spelling, type_name: str) -> Form:
    if spelling.name in ("mul", "mad"):
        return _multiply(spelling, type_name)
    count, function = _OPERATIONS[spelling.name]
    action = function
    if spelling.name in ("add", "sub") and type_name == "s32" and spelling.flag("sat"):
        action = lambda a, b: np.clip(function(a.astype(np.int64), b), -(2**31), 2**31 - 1)  # noqa: E731
    elif spelling.name in ("min", "max") and spelling.flag("relu"):
        action = lambda a, b: np.maximum(function(a, b), 0)  # noqa: E731
    return Form(paired(action, type_name), f"={type_name}" + f" {type_name}" * count)


def _multiply(spelling: Spelling, type_name: str) -> Form:
    part = spelling.one_of(*_PRODUCTS)
    product = _PRODUCTS[part]
    result = f"{type_name[0]}{16 * DTYPES[type_name].itemsize}" if part == "wide" else type_name
    if result not in DTYPES or type_name.endswith("x2"):
        raise Fault(f"there is no .{part} product of .{type_name}")
    if spelling.name == "mul":
        return Form(product, f"={result} {type_name} {type_name}")
    return Form(lambda a, b, c: product(a, b) + c, f"={result} {type_name} {type_name} {result}")
