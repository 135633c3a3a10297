"""Finds the innermost matrix loops of a cubin, and estimates what bounds each, from peak rates and not from a card."""

import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, files
from pathlib import Path

from turnout.dsl.errors import CompilerError
from turnout.dsl.ir.statements import Block, Loop, each
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Bind
from turnout.lowering.ir.products import Mma, Product
from turnout.lowering.targets.limits import WARP
from turnout.lowering.targets.mma_atoms import GROUP_ROWS, WARP_ROWS

# What a multiprocessor can do in each cycle.
SCHEDULERS = 4  # instructions
SPECIAL_LANES = 16  # results of special functions
SHARED_BYTES = 128
INSTRUCTION_BYTES = 16

_WGMMA = re.compile(r"\wGMMA\.64x(?P<columns>\d+)x\d+\S* \w+, (?P<left_is_shared>gdesc)?")


def _program(name: str) -> Path:
    try:
        return next(Path(str(file.locate())) for file in files(f"nvidia-cuda-{name}") or () if file.name == name)
    except PackageNotFoundError:
        raise CompilerError(f"counting instructions needs the package nvidia-cuda-{name}") from None


def disassembled(cubin: bytes) -> dict[int, str]:
    """The SASS instructions by their addresses. Each starts with its opcode, and ends with any predicate."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        environment = os.environ | {"NVDISASM_PATH": str(_program("nvdisasm").parent)}
        command = [str(_program("cuobjdump")), "-sass", file.name]
        sass = subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?(.*?);", sass)
    return {int(at, 16): text + predicate for at, predicate, text in found}


def main_loops(cubin: bytes) -> list[list[str]]:
    """Each loop's SASS instructions."""
    code = disassembled(cubin)
    return [[code[at] for at in span] for span in innermost_loops(code, holding=r"\w+MMA")]


def innermost_loops(code: dict[int, str], holding: str) -> list[range]:
    """Their addresses, among the loops with an instruction that starts as the pattern `holding` does."""
    loops = [span for span in _loops(code) if any(re.match(holding, code[at]) for at in span)]
    innermost = [span for span in loops if not any(_is_within(other, span) for other in loops)]
    merged: list[range] = []
    for span in sorted(innermost, key=lambda span: span.start):
        if merged and span.start < merged[-1].stop:  # A rotated loop has two back edges, which overlap.
            span = range(merged.pop().start, span.stop, INSTRUCTION_BYTES)
        merged.append(span)
    return merged


def _loops(code: dict[int, str]) -> Iterator[range]:
    """The addresses from each backward jump's target to the jump."""
    end = max(at for at, text in code.items() if text.startswith("EXIT"))  # Cold paths follow the last exit.
    for at, text in code.items():
        jump = re.match(r"BRA.* 0x(\w+)", text)
        if jump and at < end:
            yield range(int(jump[1], 16), at + INSTRUCTION_BYTES, INSTRUCTION_BYTES)


def _is_within(inner: range, outer: range) -> bool:
    return inner != outer and outer.start <= inner.start and inner.stop <= outer.stop


def opcodes(loop: list[str]) -> Counter[str]:
    """With the modifiers of matrix instructions."""
    return Counter(re.findall(r"\w*MMA\S*|\w+", text)[0] for text in loop)


def cycles(launch: Launch, loop: list[str]) -> dict[str, int]:
    """What one trip of a whole block takes of each unit of its multiprocessor, if every instruction runs."""
    warps = launch.schedule.threads // WARP
    operations = sum(_tensor_operations(launch, text) for text in loop)
    moved = sum(_shared_bytes(text) for text in loop)
    special = sum(text.startswith("MUFU") for text in loop)
    return {
        "tensor cores": warps * operations // launch.target.cards.tensor_operations,
        "special functions": warps * special * WARP // SPECIAL_LANES,
        "issue slots": warps * len(loop) // SCHEDULERS,
        "shared memory": (warps * moved + _by_others(launch)) // SHARED_BYTES,
    }


def _tensor_operations(launch: Launch, text: str) -> int:
    """One warp's share of an instruction, counted as the 16-bit operations that would take as long."""
    for atom in launch.mma_atoms:
        if text.startswith(atom.sass):
            stated = _WGMMA.match(text)
            columns = int(stated["columns"]) if stated else atom.shape[1]
            return 2 * WARP_ROWS * columns * atom.k // atom.rate
    return 0


def _shared_bytes(text: str) -> int:
    """What one warp's instruction reads or writes of shared memory."""
    if wgmma := _WGMMA.match(text):  # It reads 32 bytes of k for each row of its operands, and four warps share that.
        rows = int(wgmma["columns"]) + (GROUP_ROWS if wgmma["left_is_shared"] else 0)
        return rows * 32 // 4
    opcode, *modifiers = text.split()[0].split(".")
    if opcode in ("LDSM", "STSM"):
        return 128 * (int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1)
    if opcode in ("LDS", "STS", "LDGSTS") and not text.startswith("LDS RZ"):  # Those pad, and never run.
        return WARP * (16 if "128" in modifiers else 8 if "64" in modifiers else 4)
    return 0


def _by_others(launch: Launch) -> int:
    """The bytes that the producer brings for one trip, and that TMA takes away."""
    trips = [
        loop.body for loop in each(Loop, launch.body) if any(isinstance(stmt, Product | Mma) for stmt in loop.body)
    ]

    def moved(body: Block) -> int:
        tiles = {tile for bind in each(Bind, body) for tile in bind.target if tile.buffer.asynchronous}
        return sum(tile.buffer.slot_bytes for tile in tiles)

    return max(map(moved, trips), default=0)
