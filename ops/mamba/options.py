"""The checks that the chunk scan makes of its options, whether it is called alone or within a layer."""

import numbers
from collections.abc import Sequence

import torch

from turnout.dsl.errors import ArgumentError, ArgumentTypeError
from turnout.ops.library.tensors import FLOATS


def check_scan_options(name: str, chunk_size: int, dt_limit: Sequence[float], state_dtype: torch.dtype | None) -> None:
    """`name` is that of the function which the user called."""
    if not isinstance(chunk_size, numbers.Integral) or chunk_size < 1:
        raise ArgumentError(f"{name}: chunk_size must be a positive integer, not {chunk_size!r}")
    if not hasattr(dt_limit, "__len__") or len(dt_limit) != 2 or not dt_limit[0] <= dt_limit[1]:
        raise ArgumentError(f"{name}: dt_limit must be a pair of numbers, the least first, not {dt_limit!r}")
    if state_dtype not in (None, *FLOATS):
        raise ArgumentTypeError(f"{name}: state_dtype must be float16, bfloat16 or float32, not {state_dtype!r}")
