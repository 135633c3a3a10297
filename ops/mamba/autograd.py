"""Joins each scan's operator to that of its backward pass. A scan saves only its arguments, and none of its results."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from turnout.ops.library.operators import Operator, differentiate


def backward_operator(forward: Operator, name: str, run: Callable[..., list[Tensor]], floats: int) -> Operator:
    """Makes `run` an operator, and the backward pass of `forward`, whose first so many arguments are `floats`.

    `run` takes the forward call's arguments, and then its results' gradients, with None for any that it did not give.
    It returns the gradient of each of the floats that is not None.
    """

    def allocate(*arguments: Any) -> list[Tensor]:
        return [each.new_empty(each.shape) for each in arguments[:floats] if each is not None]

    backward = Operator(name, run, allocate)

    def gradients(needed: Sequence[bool], given: Sequence[list[Tensor]], *arguments: Any) -> list[Tensor | None]:
        missing = [None] * (len(backward.names) - len(arguments) - len(given[0]))
        found = iter(backward(*arguments, *given[0], *missing))
        return [None if each is None else next(found) for each in arguments[:floats]]

    differentiate(forward.op, gradients, keep=lambda inputs, output: inputs)
    return backward
