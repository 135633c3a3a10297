"""Counts the SASS instructions of the gallery's kernels beside those of their Triton peers. It needs no GPU.

Both are compiled for sm90 and sm80, at the same tile. A count is of the instructions that all of a block's threads
issue, for each element or for each 1,024 multiply-adds. Exits with 1 if ours has more than Triton's best, or spills.
"""

import argparse
import ast
import importlib.util
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import triton
from counting import Code, Count, NoCard, count_products, has_spills

from turnout._kernel import definition_of
from turnout.dsl.arch import CARDS, Branch
from turnout.dsl.errors import KernelError
from turnout.lowering.driver.build import lower_variant
from turnout.lowering.reports.main_loops import INSTRUCTION_BYTES, disassembled, innermost_loops
from turnout.lowering.targets.limits import WARP
from turnout.tools.bench.gallery.exhibit import Counted, Exhibit, configurations
from turnout.tools.bench.gallery.table import exhibits
from turnout.tools.bench.scale import Scale
from turnout.tools.bench.timing import Method
from turnout.tools.cli.measured import variants

WITHOUT_DATA = Scale(Method(device="meta"))  # Triton specialises on real sizes and strides, and reads no element.


def _bytes_moved(instruction: str) -> tuple[int, int]:
    """From global memory, and to it."""
    opcode = instruction.split()[0]
    sizes = {"128": 16, "64": 8, "16": 2, "8": 1, "x4": 16, "x2": 8}
    size = sizes[found[1]] if (found := re.search(r"(?:\.[US]?|F32)(128|64|16|8|x4|x2)\b", opcode)) else 4
    return size * opcode.startswith("LDG"), size * opcode.startswith(("STG", "RED", "ATOMG"))


def _successors(code: Code, at: int, span: range) -> Iterator[int]:
    """Where an instruction may lead. A jump backward or out of the span, or an exit, leads to the span's end."""
    text = code[at]
    if jump := re.match(r"EXIT|BRA.* 0x(\w+)", text):
        target = int(jump[1] or "0", 16)
        yield target if at < target < span.stop else span.stop
    if not jump or re.search(r"P\d", text):
        yield at + span.step


def _shortest_way(code: Code, spans: list[range], loaded: int, stored: int) -> list[str]:
    """Through each span in turn, of the ways on which a thread moves at least so many bytes."""
    ways: dict[tuple[int, int], list[str]] = {(0, 0): []}  # by the bytes that they have moved
    for span in spans:
        arriving = {span.start: ways}
        for at in span:
            more = _bytes_moved(code[at])
            for (read, written), way in arriving.pop(at, {}).items():
                moved = min(read + more[0], loaded), min(written + more[1], stored)
                for following in _successors(code, at, span):
                    known = arriving.setdefault(following, {})
                    if moved not in known or len(way) + 1 < len(known[moved]):
                        known[moved] = [*way, code[at]]
        ways = arriving[span.stop]
    return ways[loaded, stored]


def _count(cubin: bytes, warps: int, counted: Counted, elements: int, has_producer: bool = False) -> Count:
    code = disassembled(cubin)
    if counted.part == "products":
        return count_products(code, warps, has_producer)

    end = max(at for at, text in code.items() if text.startswith("EXIT"))  # Padding and cold paths follow.
    whole = range(0, end + INSTRUCTION_BYTES, INSTRUCTION_BYTES)
    spans = innermost_loops(code, "LDG|UTMALDG") if counted.part == "loops" else [whole]
    instructions, note = [code[at] for span in spans for at in span], ""
    if counted.moved:
        loaded, stored = (size * elements // (WARP * warps) for size in counted.moved)
        way = _shortest_way(code, spans, loaded, stored)
        instructions, note = way, f", of {len(instructions)}" if len(way) < len(instructions) else ""
    return Count(WARP * warps * len(instructions) / elements, instructions, warps, has_spills(code), note)


def _elements(exhibit: type[Exhibit], counted: Counted, branch: Branch) -> int:
    return counted.elements or math.prod(exhibit.tile(counted.kernel, branch))


def ours(exhibit: type[Exhibit], counted: Counted, branch: Branch, warps: int | None) -> Count:
    ((program, choice),) = variants(counted.kernel, [exhibit.variants[counted.kernel]], [branch])
    if warps:
        definition = definition_of(counted.kernel)
        assert definition is not None
        program = definition.trace(branch, choice, {"warps": (warps, 1)})
    lowered = lower_variant(program, choice)
    launch, _ = lowered.launches[counted.launch]
    cubin, warps = lowered.compile().files[counted.launch]["cubin"], launch.schedule.threads // WARP
    return _count(cubin, warps, counted, _elements(exhibit, counted, branch), bool(launch.pipelines))


def tritons(exhibit: type[Exhibit], counted: Counted, branch: Branch, warps: int | None) -> Iterator[Count]:
    """One for each configuration that fits the card's shared memory."""
    triton.runtime.driver.set_active(NoCard(branch))
    launches = {}

    def record(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        launches[kernel.__name__] = kernel, grid, arguments, constants

    exhibit(WITHOUT_DATA).in_triton(exhibit.peer_module(), record, branch)
    kernel, grid, arguments, constants = launches[counted.peer]
    stages = sorted({each["num_stages"] for each in exhibit.tried})
    for configuration in configurations([warps], stages) if warps else exhibit.tried:
        # Warming up specialises on the arguments as a launch does: on alignment, and on multiples of 16.
        compiled = kernel.warmup(*arguments, grid=grid, **constants, **configuration)
        if compiled.metadata.shared <= CARDS[branch.name].shared_bytes:
            count = _count(
                compiled.asm["cubin"], configuration["num_warps"], counted, _elements(exhibit, counted, branch)
            )
            yield count._replace(note=f"{count.note}, {configuration['num_stages']} stages")


def lines_of_code(module: str) -> int:
    """Those that are not blank, a comment, a docstring or an import."""
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    source = Path(spec.origin).read_text()
    lines = dict(enumerate(source.splitlines(), start=1))
    for node in ast.walk(ast.parse(source)):
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if isinstance(node, ast.stmt) and (is_docstring or isinstance(node, ast.Import | ast.ImportFrom)):
            for number in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                del lines[number]
    return sum(bool(line.strip()) and not line.strip().startswith("#") for line in lines.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="files of examples/gallery, by default all")
    parser.add_argument("--arch", choices=("sm90", "sm80"), help="only this branch")
    parser.add_argument("--warps", type=int, choices=(1, 2, 4, 8, 16), help="for both, in place of their own")
    parser.add_argument("--sass", metavar="DIR", type=Path, help="for the instructions that were counted")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {exhibit.name() for exhibit in exhibits()}:
        parser.error(f"the gallery has no {', '.join(sorted(unknown))}")
    branches = [Branch[arguments.arch]] if arguments.arch else [Branch.sm90, Branch.sm80]

    missed = False
    for exhibit in exhibits():
        if arguments.names and exhibit.name() not in arguments.names:
            continue
        lines = [
            lines_of_code(f"turnout.{folder}.{exhibit.name()}") for folder in ("gallery", "tools.bench.gallery.triton")
        ]
        print(f"{exhibit.title}: {lines[0]} lines, and {lines[1]} in Triton", flush=True)
        for counted in exhibit.counted:
            for asked in branches:
                branch = asked if asked in exhibit.branches() else Branch.sm89  # sm80 has no FP8.
                our = ours(exhibit, counted, branch, arguments.warps)
                best = min(tritons(exhibit, counted, branch, arguments.warps), key=lambda count: count.each)
                falls_short = our.spills or our.each > best.each
                missed |= falls_short
                verdict = "LONGER" if our.each > best.each else "SPILLS" if our.spills else "ok"
                print(
                    f"  {counted.kernel.__name__} {branch} {counted.part}: {our}  Triton {best}  {verdict}", flush=True
                )
                if arguments.sass:
                    arguments.sass.mkdir(parents=True, exist_ok=True)
                    for author, count in (("turnout", our), ("triton", best)):
                        file = arguments.sass / f"{exhibit.__name__}-{counted.peer}-{branch}-{author}.sass"
                        file.write_text("\n".join(count.instructions) + "\n")
    return int(missed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KernelError as error:  # A schedule may refuse --warps.
        sys.exit(f"error: {error}")
