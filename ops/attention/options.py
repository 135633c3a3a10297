"""The attention functions' arguments that are not tensors, read as callers pass them."""

import math
import numbers
import operator
from typing import Any, NamedTuple

from turnout.dsl.errors import ArgumentError, ArgumentTypeError

MAX_SPLITS = 256
I32_MAX = 2**31 - 1
F32_LIMIT = 1.7e38
F32_LEAST = 2.0**-126
LEAST_CAP = 1e-20  # The scale over it must stay finite.


class Options(NamedTuple):
    """Plain Python numbers, under the names that the operators have for them."""

    scale: float | None  # None for 1 / sqrt(head size)
    left: int  # -1 for no bound
    right: int  # 0 for a causal mask
    chunk: int  # 0 for none
    cap: float  # 0 for none
    splits: int  # 0 to choose
    pack_gqa: bool | None  # None to choose
    margin: int  # the multiprocessors to leave free
    dropout_p: float = 0.0


def read_options(
    function: str,
    *,
    softmax_scale: object = None,
    causal: object = False,
    window_size: object = None,
    attention_chunk: object = 0,
    softcap: object = None,
    num_splits: object = 1,
    pack_gqa: object = None,
    sm_margin: object = 0,
    dropout_p: object = 0.0,
) -> Options:
    """Checks the arguments of these names. Callers pass NumPy's numbers and torch's scalars too."""
    if isinstance(causal, float):
        raise ArgumentTypeError(
            f"{function}: causal must be True or False, not {causal}. FlashAttention-3 has no dropout_p, so "
            "positional arguments for FlashAttention-2 do not carry over. Its functions are in turnout.ops.fa2"
        )
    scale = None if softmax_scale is None else _number(function, "softmax_scale", softmax_scale)
    if scale is not None and not abs(scale) < F32_LIMIT:
        raise ArgumentError(f"{function}: softmax_scale must be finite, and under {F32_LIMIT}, not {softmax_scale}")
    cap = 0.0 if softcap is None else _number(function, "softcap", softcap)
    if not (cap <= 0 or cap >= LEAST_CAP):
        raise ArgumentError(f"{function}: softcap must be a number from {LEAST_CAP} up, or 0 for none, not {cap}")
    splits = whole_number(function, "num_splits", num_splits)
    if splits > MAX_SPLITS:
        raise ArgumentError(f"{function}: num_splits must be at most {MAX_SPLITS}, or 0 to choose, not {splits}")
    dropped = _number(function, "dropout_p", dropout_p)
    if not 0 <= dropped <= 1:
        raise ArgumentError(f"{function}: dropout_p must be from 0 to 1, not {dropout_p}")
    left, right = _window(function, window_size)
    return Options(
        scale=scale,
        left=left,
        right=0 if causal else right,
        chunk=whole_number(function, "attention_chunk", attention_chunk),
        cap=cap if 0 < cap < F32_LIMIT else 0.0,  # A cap that no score can come near changes nothing.
        splits=splits,
        pack_gqa=None if pack_gqa is None else bool(pack_gqa),
        margin=whole_number(function, "sm_margin", sm_margin),
        dropout_p=dropped if dropped >= F32_LEAST else 0.0,  # The kernel takes it as a float32.
    )


def whole_number(function: str, name: str, given: Any, least: float = 0) -> int:
    """From an integer of any kind. One past any size that a tensor can have is as good as the largest."""
    if type(given) is int and least <= given <= I32_MAX:  # the usual case, which must be quick
        return given
    try:
        number = operator.index(given)
    except TypeError:
        raise ArgumentTypeError(f"{function}: {name} must be an integer, not {given!r}") from None
    if number < least:
        raise ArgumentError(f"{function}: {name} must not be negative, and is {number}")
    return min(number, I32_MAX)


def _number(function: str, name: str, given: Any) -> float:
    if not (isinstance(given, (float, numbers.Real)) or getattr(given, "ndim", None) == 0):
        raise ArgumentTypeError(f"{function}: {name} must be a number, not {given!r}")
    return float(given)


def _window(function: str, given: Any) -> tuple[int, int]:
    """The left and the right side, each -1 if it has no bound."""
    try:
        sides = [-1, -1] if given is None else list(given)
    except TypeError:
        sides = []
    if len(sides) != 2:
        raise ArgumentError(f"{function}: window_size must be (left, right), not {given!r}")
    left, right = sides
    return _side(function, left), _side(function, right)


def _side(function: str, given: object) -> int:
    if given is None or (type(given) is int and given < 0):
        return -1
    return max(whole_number(function, "window_size", given, least=-math.inf), -1)
