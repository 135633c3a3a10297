"""A recorded `score_mod` and `mask_mod`: what they compute, with none of the values that they captured.

A formula decides the kernels. The tensors and numbers that the functions captured are those kernels' arguments, so a
new value never compiles anything, and is never mistaken for an old one.
"""

import json
from typing import NamedTuple

_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


class Step(NamedTuple):
    """One operation. Besides those of `operations.py`, there are these:

    - "input": the score or a coordinate, by name;
    - "argument": a captured number, by name;
    - "constant": a number that is a part of the formula;
    - "load": an element of the captured tensor of that name, whose indices are the operands.
    """

    operation: str
    dtype: str  # of its result, as torch names it
    operands: tuple[int, ...] = ()  # the numbers of earlier steps
    detail: str | float | None = None  # the name, or the constant


class Argument(NamedTuple):
    """What a kernel must know of a captured tensor or number."""

    name: str
    dtype: str
    rank: int | None = None  # None for a number
    has_unit_stride: bool = False  # in its last dimension


class Formula(NamedTuple):
    """The last step of a function is its result. A function that changes or hides nothing has no steps."""

    arguments: list[Argument]
    score: list[Step]
    visible: list[Step]

    def to_text(self) -> str:
        """An operator takes the formula as text, so a graph that holds it means the same in any process."""
        return _ENCODER.encode(self)

    @staticmethod
    def from_text(text: str) -> "Formula":
        arguments, *functions = json.loads(text)
        score, visible = (
            [Step(operation, dtype, tuple(operands), detail) for operation, dtype, operands, detail in steps]
            for steps in functions
        )
        return Formula([Argument(*each) for each in arguments], score, visible)
