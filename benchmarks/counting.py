"""Counts the SASS instructions of a loop of products, in a cubin of ours or of Triton's."""

import re
from typing import Any, NamedTuple

from triton.backends.compiler import GPUTarget

from turnout.dsl.arch import Branch
from turnout.lowering.reports.main_loops import innermost_loops
from turnout.lowering.targets.limits import WARP, WARPGROUP
from turnout.lowering.targets.mma_atoms import GROUP_ROWS, WARP_ROWS

Code = dict[int, str]  # instructions by their addresses

MULTIPLY_ADDS = 1024


class Count(NamedTuple):
    each: float  # instructions for each element
    instructions: list[str]  # of one thread
    warps: int
    spills: bool
    note: str = ""

    def __str__(self) -> str:
        spills = ", SPILLS" if self.spills else ""
        return f"{self.each:7.2f} ({len(self.instructions)} x {self.warps} warps{self.note}{spills})"


class NoCard:
    """All that Triton asks of its driver before it compiles."""

    def __init__(self, branch: Branch) -> None:
        self.capability = branch.value

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.capability, WARP)

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps one target for each device.

    def get_current_stream(self, device: int) -> int:
        return 0


def _multiply_adds(instruction: str) -> int:
    """One warp's share."""
    if shape := re.match(r"\wGMMA\.64x(\d+)x(\d+)", instruction):
        return GROUP_ROWS // 4 * int(shape[1]) * int(shape[2])
    if shape := re.match(r"\wMMA\.168(\d+)", instruction):
        return WARP_ROWS * 8 * int(shape[1])
    return 0


def _loops(code: Code, holding: str) -> list[list[str]]:
    return [[code[at] for at in span] for span in innermost_loops(code, holding)]


def _producer(code: Code) -> tuple[list[str], int]:
    """The loop of a producer warpgroup, and how many of its warps run that."""
    # Beside cp.async, TMA's instruction stands in a tiny loop of its own.
    holding = "LDGSTS" if any(text.startswith("LDGSTS") for text in code.values()) else "UTMALDG"
    loops = [loop for loop in _loops(code, holding) if not any(map(_multiply_adds, loop))]
    loop = min(loops, key=len, default=[])
    return loop, WARPGROUP // WARP if any(text.startswith("LDGSTS") for text in loop) else 1


def has_spills(code: Code) -> bool:
    return any(text.startswith(("STL", "LDL")) for text in code.values())


def count_products(code: Code, warps: int, has_producer: bool) -> Count:
    """The instructions that all of a block's threads issue in its shortest loop, for each 1,024 multiply-adds."""
    loop = min(_loops(code, r"\w+MMA"), key=len)
    loads, loaders = _producer(code) if has_producer else ([], 0)
    issued, work = warps * len(loop) + loaders * len(loads), warps * sum(map(_multiply_adds, loop))
    note = f" + {len(loads)} x {loaders}" if loads else ""
    return Count(WARP * issued * MULTIPLY_ADDS / work, loop, warps, has_spills(code), note)
