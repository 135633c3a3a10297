"""The operations that a formula is made of: what each does to tiles, and what dtype it gives."""

import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import turnout as tn


class Operation(NamedTuple):
    on_tiles: Callable[..., Any]
    gives: Literal["common", "float", "bool"]
    """The operands' common dtype, or a float or a boolean whatever they are."""


def _rows(gives: Literal["common", "float", "bool"], module: object, names: str) -> dict[str, Operation]:
    return {name.rstrip("_"): Operation(getattr(module, name), gives) for name in names.split()}


def _detached(x: tn.Tile) -> tn.Tile:
    """No gradient passes through an integer."""
    return x.bitcast(tn.i32).bitcast(tn.f32)


OPERATIONS = {
    **_rows("common", operator, "add sub mul neg abs floordiv mod lshift rshift and_ or_ xor invert"),
    **_rows("common", tn, "minimum maximum fmin fmax where"),
    **_rows("bool", operator, "lt le gt ge eq ne"),
    **_rows("float", operator, "truediv"),
    **_rows("float", tn, "floor ceil round exp exp2 log log2 log1p sqrt rsqrt sin cos tanh sigmoid erf"),
    "detach": Operation(_detached, "float"),
    "cast": Operation(lambda x: x, "common"),  # Every step's result is converted to the step's dtype.
}
