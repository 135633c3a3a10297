"""Finds the innermost matrix loops of a cubin, and estimates what bounds each, from peak rates and not from a card."""

import os
import re
import subprocess
import tempfile
from collections import Counter
from importlib.metadata import PackageNotFoundError, files
from pathlib import Path

from turnout.dsl.errors import CompilerError
from turnout.dsl.ir.statements import Block, Loop, Matmul, each
from turnout.lowering.ir import machine as m
from turnout.lowering.ir.launch import Launch
from turnout.lowering.targets.archs import WARP

# A multiprocessor's, in each cycle.
SCHEDULERS, SPECIAL_LANES, SHARED_BYTES = 4, 16, 128


def _program(name: str) -> Path:
    try:
        return next(Path(str(file.locate())) for file in files(f"nvidia-cuda-{name}") or () if file.name == name)
    except PackageNotFoundError:
        raise CompilerError(f"counting instructions needs the package nvidia-cuda-{name}") from None


def main_loops(cubin: bytes) -> list[list[str]]:
    """Each loop's SASS instructions."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        environment = os.environ | {"NVDISASM_PATH": str(_program("nvdisasm").parent)}
        command = [str(_program("cuobjdump")), "-sass", file.name]
        sass = subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?);", sass)}
    end = max(at for at, text in code.items() if text.startswith("EXIT"))  # Cold paths follow the last exit.
    jumps = [(int(to[1], 16), at) for at, text in code.items() if at < end and (to := re.match(r"BRA.* 0x(\w+)", text))]
    spans = [(low, high) for low, high in jumps if any("MMA" in code[at] for at in range(low, high, 16))]
    merged: list[list[int]] = []
    for low, high in sorted(s for s in spans if not any(t != s and s[0] <= t[0] and t[1] <= s[1] for t in spans)):
        if merged and low <= merged[-1][1]:  # A rotated loop has two overlapping back edges.
            merged[-1][1] = high
        else:
            merged.append([low, high])
    return [[code[at] for at in range(low, high + 16, 16)] for low, high in merged]


def opcodes(loop: list[str]) -> Counter[str]:
    """With the modifiers of matrix instructions."""
    return Counter(re.findall(r"\w*GMMA\S*|HMMA\S*|\w+", text)[0] for text in loop)


def cycles(launch: Launch, loop: list[str]) -> dict[str, int]:
    """What one trip of a whole block takes of each unit of its multiprocessor, if every instruction runs."""
    warps, (operations, moved) = launch.schedule.threads // WARP, map(sum, zip(*map(_work, loop)))
    special = sum(text.startswith("MUFU") for text in loop)
    return {
        "tensor cores": warps * operations // launch.target.tensor_operations,
        "special functions": warps * special * WARP // SPECIAL_LANES,
        "issue slots": warps * len(loop) // SCHEDULERS,
        "shared memory": (warps * moved + _by_others(launch)) // SHARED_BYTES,
    }


def _work(text: str) -> tuple[int, int]:
    """For one warp: operations on tensor cores, at 16 bits, and bytes of shared memory."""
    if shape := re.match(
        r"[HQ]GMMA\.64x(\d+)x\d+\S* \w+, (gdesc)?", text
    ):  # A quarter of the warpgroup's, at 32 bytes of k.
        columns = int(shape[1])
        return 2 * 16 * columns * 16, (columns + 64 * bool(shape[2])) * 32 // 4
    opcode, *modifiers = text.split()[0].split(".")
    if opcode in ("LDSM", "STSM"):
        return 0, 128 * (int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1)
    if opcode in ("LDS", "STS", "LDGSTS") and not text.startswith("LDS RZ"):  # Those pad, and never run.
        return 0, WARP * (16 if "128" in modifiers else 8 if "64" in modifiers else 4)
    return 2 * 16 * 8 * 16 * (opcode == "HMMA"), 0


def _by_others(launch: Launch) -> int:
    """The bytes that the producer brings for one trip, and that TMA takes away."""
    trips = [loop.body for loop in each(Loop, launch.body) if any(isinstance(stmt, Matmul) for stmt in loop.body)]

    def moved(body: Block) -> int:
        tiles = {tile for bind in each(m.Bind, body) for tile in bind.target if tile.buffer.asynchronous}
        return sum(tile.buffer.slot_bytes for tile in tiles)

    return max(map(moved, trips), default=0)
