"""The checks that all the norms make of their arguments."""

import numbers
from collections.abc import Mapping

from torch import Tensor

from turnout.dsl.errors import ArgumentError, ArgumentTypeError
from turnout.ops.library.tensors import check_floats


def check_norm(name: str, required: Mapping[str, Tensor], optional: Mapping[str, Tensor | None], eps: float) -> None:
    """The weight and the bias have a number for each column of x, and any other tensor has the shape of x."""
    given = check_floats(name, required, optional)
    x = given["x"]
    if not x.dim():
        raise ArgumentError(f"{name}: x needs a dimension to normalise along")
    for what, tensor in given.items():
        wanted = x.shape[-1:] if what in ("weight", "bias") else x.shape
        if tensor.shape != wanted:
            raise ArgumentError(
                f"{name}: {what} has shape {tuple(tensor.shape)}, "
                f"but with x of shape {tuple(x.shape)} must have {tuple(wanted)}"
            )
    check_eps(name, "eps", eps)


def check_eps(name: str, parameter: str, eps: float) -> None:
    """`parameter` is what the function `name` calls it."""
    if not isinstance(eps, (float, numbers.Real)):
        raise ArgumentTypeError(f"{name}: {parameter} must be a number, not {type(eps).__name__}")
