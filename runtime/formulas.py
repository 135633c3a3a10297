"""Host arithmetic as data. A manifest's grids, checks and parameters are small trees, and loading one runs no code.

7                               an integer
"total"                         an earlier step's result
["const", "f32", "0.5"]         any other constant
["extent", "a", 0]              an input: also "stride", "scalar" and "multiprocessors"
["add", "i32", "m", 127]        an operation, its result's dtype, and its operands
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from turnout.dsl.dtypes import DTYPES, SIZE_DTYPES
from turnout.dsl.errors import ArgumentError
from turnout.dsl.operations import OPERATIONS, as_scalar, exact_integer, integer_range, reinterpreted, wrapped

Formula = Any
Step = Mapping[str, Any]
"""`{"let": name, "be": formula}` or `{"require": formula, "message": text}`."""

INPUTS = ("extent", "stride", "scalar", "multiprocessors")
# In f32 the last bit of these depends on the processor and the library. Rounded from f64, it is the same in exported C.
TRANSCENDENTAL = ("exp2", "log2", "tanh", "sin", "cos")
Inputs = Mapping[tuple[str, str, int], Any]


def evaluate(steps: Iterable[Step], formulas: Iterable[Formula], inputs: Inputs) -> list[Any]:
    """Runs the steps in order, and gives each formula's value.

    Every value is the reference interpreter's, but for the last bits of a transcendental function. Where an i32 or an
    i64 would wrap around there, this raises: the compiler takes it that sizes do not. A requirement sees the true value
    first, as its message says more.
    """
    calculator = _Calculator(inputs)
    with np.errstate(all="ignore"):
        for step in steps:
            if "let" in step:
                calculator.results[step["let"]] = calculator.value(step["be"])
            elif not calculator.value(step["require"]):
                raise ArgumentError(step["message"])
        values = [calculator.value(formula) for formula in formulas]
    if calculator.overflow:
        raise ArgumentError(f"its arithmetic outside tn.tiles overflows: {calculator.overflow}")
    return values


class _Calculator:
    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.results: dict[str, Any] = {}
        self.overflow = ""

    def value(self, formula: Formula) -> Any:
        if isinstance(formula, str):
            return self.results[formula]
        if isinstance(formula, int):
            return formula
        op, second, *rest = formula
        if op in INPUTS:
            return self.inputs[op, second, rest[0]]
        dtype = DTYPES[second]
        if op == "const":
            return as_scalar(float(rest[0]), dtype)
        operands = [self.value(operand) for operand in rest]
        if op == "bitcast":
            return reinterpreted(operands[0], dtype)
        if op in TRANSCENDENTAL:
            operands = [np.float64(operand) for operand in operands]
        if dtype.kind != "int":
            return as_scalar(OPERATIONS[op].evaluate(*operands), dtype)
        result = exact_integer(op, dtype, operands)
        if dtype not in SIZE_DTYPES:
            return wrapped(result, dtype)
        if result not in integer_range(dtype):
            shown = f" {OPERATIONS[op].symbol or op} ".join(f"{operand:,}" for operand in operands)
            self.overflow = self.overflow or f"{shown} gives {result:,}, which does not fit {dtype}"
            return max(-(2**63), min(result, 2**63 - 1))  # Later steps must stay quick.
        return result
