"""Torch's functions, written in the operations of a formula. Each has the value and the gradient that torch's has.

Each takes the recording first, and then torch's own parameters.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from turnout.ops.flex.symbols import DTYPE_NAMES, Recording, Symbol, as_number

Spelling = Callable[..., Symbol]
MOST_PRODUCTS = 64  # A higher power goes through the logarithm.


def _unary(operation: str) -> Spelling:
    return lambda r, input: r.apply(operation, input)


def _binary(operation: str) -> Spelling:
    return lambda r, input, other: r.apply(operation, input, other)


def _fixed(r: Recording, item: Any) -> Symbol:
    """An operand of an integer division or a shift, which is far quicker by a number that the compiler knows."""
    item = as_number(item)
    return r.constant(item) if isinstance(item, int) else r.symbol(item)


# Arithmetic


def _scaled(operation: str) -> Spelling:
    def spelling(r: Recording, input: Any, other: Any, *, alpha: Any = None) -> Symbol:
        return r.apply(operation, input, other if alpha is None else r.apply("mul", other, alpha))

    return spelling


def _div(r: Recording, input: Any, other: Any, *, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode is None:
        return _quotient(r, r.symbol(input), as_number(other))
    if rounding_mode not in ("floor", "trunc"):
        r.refuse(f"rounding_mode={rounding_mode!r}")
    a, b = r.symbol(input), _fixed(r, other)
    if torch.float32 in (a.dtype, b.dtype):
        return _whole_quotient(r, a, b, rounding_mode)
    floor = r.apply("floordiv", a, b)
    if rounding_mode == "floor":
        return floor
    was_lowered = r.apply("and", r.apply("lt", floor, r.constant(0)), r.apply("ne", r.apply("mul", floor, b), a))
    return r.apply("add", floor, was_lowered)


def _quotient(r: Recording, a: Symbol, b: Any) -> Symbol:
    """By a number, the host divides once, in place of each thread."""
    has_reciprocal = isinstance(b, int | float) and 1e-30 < abs(b) < 1e30
    quotient = r.apply("mul", a, 1 / b) if has_reciprocal else r.apply("truediv", a, b)
    if a.dtype is torch.float32:
        return quotient
    # Both ways are approximate. But `(q_idx / 7).long()` must not fall short at 21, so a whole quotient is made exact.
    nearest = r.apply("round", quotient)
    shortfall = r.apply("detach", r.apply("sub", nearest, quotient))
    is_whole = r.apply("eq", r.apply("mul", nearest, b), a)
    return r.apply("where", is_whole, r.apply("add", quotient, shortfall), quotient)


def _whole_quotient(r: Recording, a: Symbol, b: Symbol, rounding_mode: str) -> Symbol:
    """Of floats. A card's division is approximate, so 6 / 3 may fall short of 2, and the rest puts that right."""
    nearest = r.apply("round", r.apply("truediv", a, b))
    rest = r.apply("sub", a, r.apply("mul", nearest, b))
    wanted_sign = b if rounding_mode == "floor" else a  # of the remainder
    is_past = r.apply("lt", r.apply("mul", _sign(r, rest), _sign(r, wanted_sign)), r.constant(0))
    one_back = r.constant(1) if rounding_mode == "floor" else r.apply("mul", _sign(r, a), _sign(r, b))
    return r.apply("where", is_past, r.apply("sub", nearest, one_back), nearest)


def _remainder(rounding_mode: str) -> Spelling:
    def spelling(r: Recording, input: Any, other: Any) -> Symbol:
        a, b = r.symbol(input), _fixed(r, other)
        if rounding_mode == "floor" and torch.float32 not in (a.dtype, b.dtype):
            return r.apply("mod", a, b)
        return r.apply("sub", a, r.apply("mul", _div(r, a, b, rounding_mode=rounding_mode), b))

    return spelling


def _pow(r: Recording, input: Any, exponent: Any) -> Symbol:
    base, power = as_number(input), as_number(exponent)
    if isinstance(power, int | float) and 1 <= abs(power) <= MOST_PRODUCTS and power == int(power):
        x = r.symbol(base) if isinstance(power, int) and power > 0 else _to(r, base, torch.float32)
        product = _product(r, x, abs(int(power)))
        return product if power > 0 else r.apply("truediv", r.constant(1), product)
    if isinstance(base, int) and base == 2 and r.symbol(power).dtype is not torch.float32:
        return r.apply("lshift", r.constant(1), power)
    x, y = r.symbol(base), r.symbol(power)
    if torch.float32 not in (x.dtype, y.dtype):
        r.refuse("`pow` of these two integers; make one a float")
    if isinstance(base, int | float) and base > 0:
        return r.apply("exp2", r.apply("mul", y, math.log2(base)))
    size = r.apply("exp2", r.apply("mul", y, r.apply("log2", r.apply("abs", x))))
    half = r.apply("mul", y, r.constant(0.5))
    signed = r.apply("where", _is_whole(r, half), size, r.apply("neg", size))
    of_negative = r.apply("where", _is_whole(r, y), signed, r.constant(math.nan))
    result = r.apply("where", r.apply("lt", x, r.constant(0)), of_negative, size)
    # 0 ** 0 is 1, where the logarithm gives NaN.
    both_zero = r.apply("and", r.apply("eq", x, r.constant(0)), r.apply("eq", y, r.constant(0)))
    return r.apply("where", both_zero, r.constant(1.0), result)


def _product(r: Recording, x: Symbol, count: int) -> Symbol:
    """By repeated squaring."""
    if count == 1:
        return x
    half = _product(r, x, count // 2)
    square = r.apply("mul", half, half)
    return r.apply("mul", square, x) if count % 2 else square


def _is_whole(r: Recording, x: Symbol) -> Symbol:
    return r.apply("eq", r.apply("floor", x), x)


def _rounding(operation: str) -> Spelling:
    """An integer stays as it is."""

    def spelling(r: Recording, input: Any) -> Symbol:
        x = r.symbol(input)
        if x.dtype is not torch.float32:
            return x
        if operation == "trunc":
            return r.apply("where", r.apply("lt", x, r.constant(0)), r.apply("ceil", x), r.apply("floor", x))
        return r.apply(operation, x)

    return spelling


def _sign(r: Recording, input: Any) -> Symbol:
    x, zero = r.symbol(input), r.constant(0)
    return r.apply("sub", _to(r, r.apply("gt", x, zero), x.dtype), _to(r, r.apply("lt", x, zero), x.dtype))


# Choices


def _where(r: Recording, condition: Any, input: Any, other: Any) -> Symbol:
    if (chooser := r.symbol(condition)).dtype is not torch.bool:
        r.refuse(f"`where` with a condition of {chooser.dtype}; compare it with 0")
    return r.apply("where", chooser, input, other)


def _extreme(operation: str) -> Spelling:
    """`torch.max` and `torch.min`, which take an integer for a dimension to reduce."""

    def spelling(r: Recording, input: Any, other: Any) -> Symbol:
        if isinstance(other, int):
            r.refuse(f"`{operation[:3]}` over a dimension; for the {operation} with a number, write clamp")
        return r.apply(operation, input, other)

    return spelling


def _clamp(r: Recording, input: Any, min: Any = None, max: Any = None) -> Symbol:
    """Unlike `maximum`, it gives all the gradient to an input that equals its bound."""
    x = r.symbol(input)
    for bound, is_past, extreme in ((min, "lt", "maximum"), (max, "gt", "minimum")):
        if bound is None:
            continue
        bound = r.symbol(bound)
        is_float = torch.float32 in (x.dtype, bound.dtype)
        x = r.apply("where", r.apply(is_past, x, bound), bound, x) if is_float else r.apply(extreme, x, bound)
    return x


def _logical(operation: str) -> Spelling:
    return lambda r, *operands: r.apply(operation, *(_to(r, each, torch.bool) for each in operands))


# Activations


def _relu(r: Recording, input: Any, inplace: bool = False) -> Symbol:
    return r.apply("where", r.apply("le", input, r.constant(0)), r.constant(0), input)


def _leaky_relu(r: Recording, input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Symbol:
    return r.apply("where", r.apply("gt", input, r.constant(0)), input, r.apply("mul", input, negative_slope))


def _softplus(r: Recording, input: Any, beta: float = 1.0, threshold: float = 20.0) -> Symbol:
    x = r.apply("mul", input, beta)
    smooth = _div(r, r.apply("log1p", r.apply("exp", x)), beta)
    return r.apply("where", r.apply("gt", x, threshold), input, smooth)


def _gelu(r: Recording, input: Any, approximate: str = "none") -> Symbol:
    x = r.symbol(input)
    if approximate == "tanh":
        cubic = r.apply("add", x, r.apply("mul", _product(r, x, 3), r.constant(0.044715)))
        step = r.apply("tanh", r.apply("mul", cubic, r.constant(math.sqrt(2 / math.pi))))
    else:
        step = r.apply("erf", r.apply("mul", x, r.constant(math.sqrt(0.5))))
    return r.apply("mul", r.apply("mul", x, r.constant(0.5)), r.apply("add", step, r.constant(1)))


# Types and constants


def _to(r: Recording, input: Any, *targets: Any, dtype: Any = None, device: Any = None, **_: bool) -> Symbol:
    """A target is a dtype, a device, or a tensor that has both. There is only one device."""
    x = r.symbol(input)
    for target in targets:
        dtype = target if isinstance(target, torch.dtype) else getattr(target, "dtype", dtype)
    if dtype is None or (dtype is x.dtype and not x.is_weak):
        return x
    if dtype not in DTYPE_NAMES:
        r.refuse(f"{dtype}; its floats are float32 at the widest")
    return r.step("cast", dtype, [x])


def _full_like(r: Recording, input: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Symbol:
    dtype, value = dtype or r.symbol(input).dtype, as_number(fill_value)
    if isinstance(value, int) and value in (0, 1) and dtype in DTYPE_NAMES:  # Torch's `noop_mask` is then seen through.
        return r.constant(value, dtype)
    return _to(r, value, dtype)


def _new_full(r: Recording, input: Any, size: Any, fill_value: Any, **options: Any) -> Symbol:
    if tuple(size) not in ((), (1,)):
        r.refuse(f"a new tensor of shape {tuple(size)}; it computes with scalars")
    return _full_like(r, input, fill_value, **options)


def _conversion(dtype: torch.dtype) -> Spelling:
    return lambda r, input: _to(r, input, dtype)


def _detach(r: Recording, input: Any) -> Symbol:
    x = r.symbol(input)
    return r.apply("detach", x) if x.dtype is torch.float32 else x


_UNARY = ("exp", "exp2", "log", "log2", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid", "erf")

# Each key has all the names of one function: as torch's function, as a method, and as Python's operator.
_BY_NAMES: dict[str, Spelling] = {
    "add __add__": _scaled("add"),
    "sub subtract __sub__": _scaled("sub"),
    "mul multiply __mul__": _binary("mul"),
    "div divide true_divide __truediv__": _div,
    "floor_divide __floordiv__": lambda r, input, other: _div(r, input, other, rounding_mode="floor"),
    "remainder __mod__": _remainder("floor"),
    "fmod": _remainder("trunc"),
    "pow __pow__": _pow,
    "square": lambda r, input: _pow(r, input, 2),
    "reciprocal": lambda r, input: r.apply("truediv", r.constant(1), input),
    "neg negative __neg__": _unary("neg"),
    "abs absolute __abs__": _unary("abs"),
    "sign": _sign,
    **{name: _rounding(name) for name in ("floor", "ceil", "round", "trunc")},
    **{name: _unary(name) for name in _UNARY},
    "log10": lambda r, input: r.apply("mul", r.apply("log2", input), r.constant(math.log10(2))),
    "lt less __lt__": _binary("lt"),
    "le less_equal __le__": _binary("le"),
    "gt greater __gt__": _binary("gt"),
    "ge greater_equal __ge__": _binary("ge"),
    "eq __eq__": _binary("eq"),
    "ne not_equal __ne__": _binary("ne"),
    "isnan": lambda r, input: r.apply("ne", input, input),
    "isinf": lambda r, input: r.apply("eq", r.apply("abs", input), r.constant(math.inf)),
    "isfinite": lambda r, input: r.apply("lt", r.apply("abs", input), r.constant(math.inf)),
    "bitwise_and __and__": _binary("and"),
    "bitwise_or __or__": _binary("or"),
    "bitwise_xor __xor__": _binary("xor"),
    "bitwise_not __invert__": _unary("invert"),
    "bitwise_left_shift __lshift__": lambda r, input, other: r.apply("lshift", input, _fixed(r, other)),
    "bitwise_right_shift __rshift__": lambda r, input, other: r.apply("rshift", input, _fixed(r, other)),
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor")},
    "logical_not": _logical("invert"),
    "where": _where,
    "Tensor.where": lambda r, input, condition, other: _where(r, condition, input, other),
    "masked_fill": lambda r, input, mask, value: _where(r, mask, _full_like(r, input, value), input),
    **{name: _binary(name) for name in ("minimum", "maximum", "fmin", "fmax")},
    "min": _extreme("minimum"),
    "max": _extreme("maximum"),
    "clamp clip clamp_min": _clamp,
    "clamp_max": lambda r, input, max: _clamp(r, input, max=max),
    "relu": _relu,
    "leaky_relu": _leaky_relu,
    "softplus": _softplus,
    "gelu": _gelu,
    "silu": lambda r, input, inplace=False: r.apply("mul", input, r.apply("sigmoid", input)),
    "to type type_as": _to,
    "float": _conversion(torch.float32),
    "half": _conversion(torch.float16),
    "bfloat16": _conversion(torch.bfloat16),
    "int": _conversion(torch.int32),
    "long": _conversion(torch.int64),
    "bool": _conversion(torch.bool),
    "full_like": _full_like,
    "zeros_like": lambda r, input, **options: _full_like(r, input, 0, **options),
    "ones_like": lambda r, input, **options: _full_like(r, input, 1, **options),
    "new_full": _new_full,
    "new_zeros": lambda r, input, size, **options: _new_full(r, input, size, 0, **options),
    "new_ones": lambda r, input, size, **options: _new_full(r, input, size, 1, **options),
    "clone contiguous __pos__": lambda r, input: r.symbol(input),
    "detach": _detach,
}
SPELLINGS = {name: spelling for names, spelling in _BY_NAMES.items() for name in names.split()}
