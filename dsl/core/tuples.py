"""Nested tuples of integers: the shapes, strides and coordinates of layouts. They are plain Python tuples."""

import numbers
from collections.abc import Callable, Hashable
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from turnout.dsl.core.integers import BITS, Dynamic, Integer, apply, is_static, known, mul
from turnout.dsl.errors import LayoutError

IntTuple: TypeAlias = Any
"""An `Integer`, or a tuple of `IntTuple`s."""

MAX_DEPTH = 64


def as_integer(value: object, what: str) -> Integer:
    """Check a user's integer, and turn NumPy's into Python's. `what` names it in the error."""
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if isinstance(value, int | Dynamic) and not isinstance(value, bool):
        number = value.value if isinstance(value, Dynamic) else int(value)
        if number.bit_length() >= BITS:
            raise LayoutError(f"{what} does not fit in a signed {BITS}-bit integer")
        return value if isinstance(value, Dynamic) else number
    arithmetic = all(hasattr(type(value), name) for name in ("__add__", "__mul__", "__floordiv__"))
    if not arithmetic or isinstance(value, numbers.Number | np.ndarray):
        raise LayoutError(f"{what} must be an integer, not {value!r} ({type(value).__name__})")
    return value


def _as_integers(value: object, what: str) -> IntTuple:
    return normalize(value.tolist(), what, as_integer) if isinstance(value, np.ndarray) else as_integer(value, what)


def normalize(value: object, what: str, leaf: Callable[[Any, str], Any] = _as_integers) -> IntTuple:
    """A user's nested lists and tuples as nested tuples. `leaf` checks all else: by default, integers and arrays."""

    def visit(item: object, level: int) -> IntTuple:
        if not isinstance(item, tuple | list):
            return leaf(item, what)
        if level == MAX_DEPTH:
            raise LayoutError(f"{what} is nested more than {MAX_DEPTH} deep")
        return tuple(visit(child, level + 1) for child in item)

    return visit(value, 0)


def as_shape(value: object) -> IntTuple:
    """A user's shape as nested tuples."""
    shape = normalize(value, "a size")
    if any((known(size) or 0) < 0 for size in leaves(shape)):
        raise LayoutError(f"the shape {show(shape)} has a negative size")
    return shape


def show(t: IntTuple) -> str:
    """CuTe's notation: `(_4,(2,_-1))`. Truth values print as 1 and 0."""
    if isinstance(t, tuple):
        return f"({','.join(map(show, t))})"
    return f"_{t:d}" if is_static(t) else str(t)


def wrap(t: IntTuple) -> tuple[IntTuple, ...]:
    """The top-level entries. An integer is its own only entry."""
    return t if isinstance(t, tuple) else (t,)


def leaves(t: IntTuple) -> tuple[Integer, ...]:
    return tuple(leaf for child in t for leaf in leaves(child)) if isinstance(t, tuple) else (t,)


def dynamic_leaves(t: IntTuple) -> tuple[Integer, ...]:
    """The leaves that cost a kernel parameter, in order. Static leaves cost nothing."""
    return tuple(leaf for leaf in leaves(t) if not is_static(leaf))


def map_leaves(function: Callable[[Integer], Any], t: IntTuple) -> IntTuple:
    return tuple(map_leaves(function, child) for child in t) if isinstance(t, tuple) else function(t)


def depth(t: IntTuple) -> int:
    return 1 + max(map(depth, t), default=0) if isinstance(t, tuple) else 0


def product(t: IntTuple) -> Integer:
    return reduce(mul, leaves(t), 1)


def get(t: IntTuple, index: int) -> IntTuple:
    entries = wrap(t)
    if not -len(entries) <= index < len(entries):
        raise LayoutError(f"{show(t)} has rank {len(entries)}, so it has no mode {index}")
    return entries[index]


def tuple_cat(*tuples: tuple[IntTuple, ...]) -> tuple[IntTuple, ...]:
    return sum(tuples, ())


def find(t: tuple[IntTuple, ...], item: IntTuple) -> int:
    """The position of the first entry of `item`'s type, or `len(t)`. All dynamic integers are of one type."""
    *types, sought = map_leaves(lambda leaf: leaf if is_static(leaf) else None, (*t, item))
    return types.index(sought) if sought in types else len(t)


def congruent(a: IntTuple, b: IntTuple) -> bool:
    """Whether both are nested alike."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(congruent, a, b))
    return not isinstance(a, tuple) and not isinstance(b, tuple)


def equal(a: IntTuple, b: IntTuple) -> Integer:
    """Whether the values agree. The answer is static when the nesting and the static leaves settle it."""
    result: Integer = congruent(a, b)
    if result:
        for x, y in zip(leaves(a), leaves(b)):
            result = apply("logical_and", result, apply("eq", x, y))
    return result


def spelling(t: IntTuple) -> Any:
    """A key that tells `_4` from `4`, and foreign leaves apart by identity. It is valid while `t` lives."""

    def key(leaf: Integer) -> Hashable:
        if is_static(leaf):
            return leaf
        return repr(leaf) if isinstance(leaf, Dynamic) else f"@{id(leaf)}"

    return map_leaves(key, t)
