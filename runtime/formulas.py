"""Host arithmetic as data. A manifest's grids, checks and parameters are small trees, and loading one runs no code.

7                               an integer
"total"                         an earlier step's result
["const", "f32", "0.5"]         any other constant
["extent", "a", 0]              an input: also "stride", "scalar", "axis" and "multiprocessors"
["add", "i32", "m", 127]        an operation, its result's dtype, and its operands
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from turnout.dsl.dtypes import DTYPES, I32_RANGE, f32
from turnout.dsl.errors import ArgumentError
from turnout.dsl.operations import OPERATIONS, as_scalar

Formula = Any
Step = Mapping[str, Any]
"""`{"let": name, "be": formula}` or `{"require": formula, "message": text}`."""

INPUTS = ("extent", "stride", "scalar", "axis", "multiprocessors")
Inputs = Mapping[tuple[str, str, int], Any]


class Calculator:
    """Runs steps in order, and then evaluates formulas over their results."""

    def __init__(self, steps: Iterable[Step], inputs: Inputs) -> None:
        self.inputs = inputs
        self.results: dict[str, Any] = {}
        for step in steps:
            if "let" in step:
                self.results[step["let"]] = self(step["be"])
            elif not self(step["require"]):
                raise ArgumentError(step["message"])

    def __call__(self, formula: Formula) -> Any:
        try:
            with np.errstate(all="ignore"):
                return self._evaluate(formula)
        except ZeroDivisionError:
            raise ArgumentError("its host arithmetic divides by zero") from None

    def _evaluate(self, formula: Formula) -> Any:
        if isinstance(formula, int):
            return formula
        if isinstance(formula, str):
            return self.results[formula]
        op, second, *rest = formula
        if op in INPUTS:
            return self.inputs[op, second, rest[0]]
        dtype = DTYPES[second]
        if op == "const":
            return as_scalar(float(rest[0]), dtype)
        result = OPERATIONS[op].evaluate(*map(self._evaluate, rest))
        if dtype.kind == "int" and isinstance(result, f32.numpy.type):  # As on the card, it saturates.
            result = np.clip(np.nan_to_num(float(result)), I32_RANGE[0], I32_RANGE[-1])
        return as_scalar(result, dtype)
