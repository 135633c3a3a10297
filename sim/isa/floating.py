"""Floating-point arithmetic. Approximate instructions are computed as exactly as NumPy can."""

from collections.abc import Callable

import numpy as np

from turnout.sim.faults import Fault
from turnout.sim.isa.forms import Action, Form, Spelling, repeated
from turnout.sim.numerics.dtypes import DTYPES, Array, DType, bits_of, element
from turnout.sim.numerics.rounding import MODES, flush, relu, round_to, saturate, sticky_sum


def _extreme(pick: Action, merge_zeros: Action) -> Action:
    def action(a: Array, b: Array) -> Array:
        result: Array = pick(a, b)
        if np.count_nonzero(result) < result.size:  # NumPy does not order -0 before +0
            result = np.where(a == b, merge_zeros(bits_of(a), bits_of(b)).view(a.dtype), result)
        return result

    return action


minimum, maximum = _extreme(np.fmin, np.bitwise_or), _extreme(np.fmax, np.bitwise_and)
_KEEPING_NAN = {"min": _extreme(np.minimum, np.bitwise_or), "max": _extreme(np.maximum, np.bitwise_and)}

# name → operands, function
_EXACT: dict[str, tuple[int, Action]] = {
    "abs": (1, np.abs),
    "neg": (1, np.negative),
    "min": (2, minimum),
    "max": (2, maximum),
    "copysign": (2, lambda sign, x: np.copysign(x, sign)),
}
_APPROXIMATE: dict[str, Action] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
# name → operands, function in the operands' own type. In f64 a product is exact, and a quotient or root of f32s is
# never near enough to a step of f32 for the second rounding to matter.
_ROUNDED: dict[str, tuple[int, Action]] = {
    "add": (2, np.add),
    "sub": (2, np.subtract),
    "mul": (2, np.multiply),
    "div": (2, np.divide),
    "rcp": (1, np.reciprocal),
    "sqrt": (1, np.sqrt),
}
# name → operands, the two terms of the sum
_SUMS: dict[str, tuple[int, Callable[..., tuple[Array, Array]]]] = {
    "add": (2, lambda a, b: (a, b)),
    "sub": (2, lambda a, b: (a, -b)),
    "fma": (3, lambda a, b, c: (a * b, c)),
    "mad": (3, lambda a, b, c: (a * b, c)),
}
NAMES = {*_EXACT, *_APPROXIMATE, *_ROUNDED, *_SUMS}


def decode(spelling: Spelling, type_name: str) -> Form:
    count, action = _function(spelling, element(type_name))
    if spelling.name in ("min", "max") and type_name == "f32" and len(spelling.shapes) == 4:
        count, action = 3, _of_three(action)
    inputs = repeated(type_name, count)
    if spelling.name in ("add", "sub", "fma") and type_name == "f32" and (narrow := spelling.option("f16", "bf16")):
        # In mixed precision only the last input is f32. The others are widened, which is exact.
        inputs, action = f"{repeated(narrow, count - 1)} f32", _widening(action)
    if spelling.flag("ftz"):
        # The flush of ex2's input would change nothing.
        action = _then(action if spelling.name == "ex2" else _flushing(action), flush)
    if spelling.flag("sat"):
        action = _then(action, saturate)
    if spelling.name == "fma" and spelling.flag("relu"):
        action = _then(action, relu)
    return Form(paired(action, type_name), f"={type_name} {inputs}")


def _function(spelling: Spelling, dtype: DType) -> tuple[int, Action]:
    name = spelling.name
    if name in _KEEPING_NAN and spelling.flag("NaN"):
        return 2, _KEEPING_NAN[name]
    if name in _EXACT:
        return _EXACT[name]
    if name in _APPROXIMATE:
        spelling.require("approx")
        function = _APPROXIMATE[name]
        return 1, function if name == "ex2" and dtype == DTYPES["f32"] else _in_f64(function, dtype, "rn")
    approximate = name in ("div", "rcp", "sqrt") and spelling.option("approx", "full")
    if (name, approximate) == ("div", "approx"):  # Past 2^126, the reciprocal that it multiplies by is 0.
        return 2, lambda a, b: np.where(np.abs(b) > 2.0**126, a * np.copysign(0, b), a / b)
    mode = "rn" if approximate else spelling.option(*MODES) or "rn"
    if mode == "rn" and name in _ROUNDED and dtype.itemsize >= 4:
        return _ROUNDED[name]
    if dtype == DTYPES["f64"]:
        raise Fault("the simulator has f64 arithmetic only with .rn, and no f64 `fma`")
    if name not in _SUMS:
        return _ROUNDED[name][0], _in_f64(_ROUNDED[name][1], dtype, mode)
    count, terms = _SUMS[name]

    def total(*operands: Array) -> Array:
        a, b = terms(*operands)
        return -sticky_sum(-a, -b) if mode == "rm" else sticky_sum(a, b)  # x - x is -0 when rounding down

    return count, _in_f64(total, dtype, mode)


def _in_f64(function: Action, dtype: DType, mode: str) -> Action:
    return lambda *operands: round_to(function(*[x.astype(np.float64) for x in operands]), dtype, mode)


def _of_three(action: Action) -> Action:
    return lambda a, b, c: action(action(a, b), c)


def _widening(action: Action) -> Action:
    return lambda *operands: action(*[x.astype(np.float32) for x in operands])


def _flushing(action: Action) -> Action:
    return lambda *operands: action(*map(flush, operands))


def _then(action: Action, after: Action) -> Action:
    return lambda *operands: after(action(*operands))


def paired(action: Action, type_name: str) -> Action:
    """Applies an action to both halves, if the type is a packed pair."""
    if not type_name.endswith("x2"):
        return action
    half, whole = element(type_name), DTYPES[type_name]
    return lambda *operands: action(*[x.view(half) for x in operands]).view(whole)
