"""The least that one warp's PTX instruction takes of a multiprocessor's units.

ptxas folds many moves, comparisons and integer sums into other instructions, so those count for nothing. It may fuse a
product with a sum, so each of those counts for a half.
"""

import re
from functools import cache
from typing import NamedTuple

from turnout.lowering.targets.limits import WARP
from turnout.sim.ptx import Statement
from turnout.tools.profile.cards import Card

_SCHEDULERS = 4  # Each issues one warp's instruction in a cycle.
_SPECIAL_LANES = 16  # results of special functions in a cycle
_WARP_ROWS, _K_BYTES = 16, 32  # of one warp's part of a `wgmma`

_SPECIAL = ("ex2", "lg2", "sin", "cos", "tanh", "rcp", "rsqrt", "sqrt")
_ALWAYS_ISSUED = ("st", "atom", "red", "cp", "ldmatrix", "stmatrix", "mma", "shfl", "redux", "fma", *_SPECIAL)
_FLOATS = {"f32", "f16", "bf16", "f16x2", "bf16x2"}
_OPERANDS = ("f16", "bf16", "tf32", "e4m3", "e5m2", "s8", "u8")


class Demand(NamedTuple):
    # Cycles of each unit:
    tensor: float = 0
    issue: float = 0
    special: float = 0
    shared: float = 0  # only a `wgmma`'s reads, which have no addresses of their own
    # Arithmetic, for the roofline:
    products: float = 0
    arithmetic: float = 0


def demand_of(statement: Statement, card: Card) -> Demand:
    left_is_shared = statement.opcode.startswith("wgmma.mma") and not statement.operands[1].startswith("{")
    return _demand(statement.opcode, left_is_shared, card)


@cache
def _demand(opcode: str, left_is_shared: bool, card: Card) -> Demand:
    name, *modifiers = opcode.split(".")
    issue = _instructions(name, modifiers) / _SCHEDULERS
    if shape := re.search(r"mma.*\.m\d+n(\d+)k(\d+)", opcode):
        columns, k = int(shape[1]), int(shape[2])
        operations = 2 * _WARP_ROWS * columns * k
        operand = next(modifier for modifier in modifiers if modifier in _OPERANDS)
        rows = columns / 4 + _WARP_ROWS * left_is_shared if name == "wgmma" else 0  # Four warps share the right one.
        return Demand(operations / card.tensor_operations(operand), issue, 0, rows * _K_BYTES / 128, operations)
    special = WARP / _SPECIAL_LANES if name in _SPECIAL else 0
    each = {"add": 1, "sub": 1, "mul": 1, "fma": 2}.get(name, 0) if modifiers and modifiers[-1] in _FLOATS else 0
    return Demand(0, issue, special, arithmetic=WARP * each * (2 if opcode.endswith("x2") else 1))


def _instructions(name: str, modifiers: list[str]) -> float:
    """Of SASS."""
    is_float = bool(_FLOATS.intersection(modifiers))
    if name in _ALWAYS_ISSUED or (name == "ld" and {"global", "shared"}.intersection(modifiers)):
        return 1
    if is_float and name in ("min", "max", "div"):
        return 1
    if is_float and name in ("add", "sub", "mul"):
        return 1 if "rn" in modifiers else 0.5
    if name == "cvt":
        return 0.5 if is_float else 0  # Two may become one that packs.
    return 0.5 if name == "mul" and "hi" in modifiers else 0
