"""The attention functions' arguments that are not tensors, read as callers pass them."""

import math
import numbers
import operator
from typing import Any, NamedTuple

from turnout.dsl.errors import ArgumentError, ArgumentTypeError, UnsupportedError

MAX_SPLITS = 256
I32_MAX = 2**31 - 1
F32_LIMIT = 1.7e38
LEAST_CAP = 1e-20  # The scale over it must stay finite.


class Options(NamedTuple):
    scale: float | None
    left: int  # -1 for no bound
    right: int
    chunk: int
    cap: float
    splits: int  # 0 to choose
    pack_gqa: bool | None
    sm_margin: int


def read_options(
    function: str,
    softmax_scale: Any,
    causal: Any,
    qv: Any,
    window_size: Any,
    attention_chunk: Any,
    softcap: Any,
    num_splits: Any,
    pack_gqa: Any,
    sm_margin: Any,
) -> Options:
    if isinstance(causal, float):
        raise ArgumentTypeError(
            f"{function}: causal must be True or False, not {causal}. FlashAttention-3 has no dropout_p, so "
            "positional arguments for FlashAttention-2 do not carry over"
        )
    if qv is not None:
        raise UnsupportedError(f"{function}: qv is not supported; leave it as None")
    scale = None if softmax_scale is None else _number(function, "softmax_scale", softmax_scale)
    if scale is not None and not abs(scale) < F32_LIMIT:
        raise ArgumentError(f"{function}: softmax_scale must be finite, and under {F32_LIMIT}, not {softmax_scale}")
    cap = 0.0 if softcap is None else _number(function, "softcap", softcap)
    if not (cap <= 0 or cap >= LEAST_CAP):
        raise ArgumentError(f"{function}: softcap must be a number from {LEAST_CAP} up, or 0 for none, not {cap}")
    splits = whole_number(function, "num_splits", num_splits)
    if splits > MAX_SPLITS:
        raise ArgumentError(f"{function}: num_splits must be at most {MAX_SPLITS}, or 0 to choose, not {splits}")
    left, right = _window(function, window_size)
    return Options(
        scale,
        left,
        0 if causal else right,
        whole_number(function, "attention_chunk", attention_chunk),
        cap if 0 < cap < F32_LIMIT else 0.0,
        splits,
        None if pack_gqa is None else bool(pack_gqa),
        whole_number(function, "sm_margin", sm_margin),
    )


def whole_number(function: str, name: str, given: Any, least: float = 0) -> int:
    """From an integer of any kind. One past any size that a tensor can have is as good as the largest."""
    try:
        number = operator.index(given)
    except TypeError:
        raise ArgumentTypeError(f"{function}: {name} must be an integer, not {given!r}") from None
    if number < least:
        raise ArgumentError(f"{function}: {name} must not be negative, and is {number}")
    return min(number, I32_MAX)


def _number(function: str, name: str, given: Any) -> float:
    if not (isinstance(given, float | numbers.Real) or getattr(given, "ndim", None) == 0):
        raise ArgumentTypeError(f"{function}: {name} must be a number, not {given!r}")
    return float(given)


def _window(function: str, given: Any) -> tuple[int, int]:
    try:
        sides = [-1, -1] if given is None else list(given)
    except TypeError:
        sides = []
    if len(sides) != 2:
        raise ArgumentError(f"{function}: window_size must be (left, right), not {given!r}")
    left, right = [-1 if side is None else whole_number(function, "window_size", side, -math.inf) for side in sides]
    return max(left, -1), max(right, -1)
