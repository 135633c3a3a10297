"""Finds the line of a kernel's source that each line of its PTX came from.

The PTX that is built has no line information. A second compile adds it, to the same instructions.
"""

import difflib
import re

from turnout.dsl.arch import Branch
from turnout.lowering.driver import cache
from turnout.lowering.driver.toolchain import options_for
from turnout.lowering.driver.worker import LINE_INFO

Instruction = tuple[int, str, int]
"""A line's number in the PTX, its text, and its line of CuTe."""

_CITED = re.compile(r"\s*# (.+?:\d+)  ")
_DIRECTIVE = re.compile(r"\s*(?:$|//|\.loc\s|\.file\s|\$L__(?:tmp|func_))")


def source_lines(source: str, branch: Branch, ptx: str) -> dict[int, str]:
    """By the number of a line of `ptx`: a file's name and a line's number."""
    code: list[str] = []
    cited: list[str | None] = [None]  # by the number of a line of `code`, which has no comments to shift it
    last = None
    for line in source.splitlines():
        if not line.lstrip().startswith("#"):
            last = None if line.startswith("def ") else last
            code.append(line)
            cited.append(last)
        elif found := _CITED.match(line):
            last = found[1]
    located = cache.compile_cached("\n".join([*code, ""]), f"{options_for(branch)} {LINE_INFO}").ptx
    ours, theirs = _instructions(ptx), _with_loads_put_back(_instructions(located), code)
    matcher = difflib.SequenceMatcher(a=[text for _, text, _ in ours], b=[text for _, text, _ in theirs])
    pairs = [(ours[a + n][0], theirs[b + n][2]) for a, b, size in matcher.get_matching_blocks() for n in range(size)]
    places, place = {}, None
    for number, at in reversed(pairs):
        if not (0 < at <= len(code) and code[at - 1] == "@cute.jit"):  # Those have none, and serve what follows.
            place = cited[at] if at < len(cited) else None
        if place:
            places[number] = place
    return places


def _with_loads_put_back(instructions: list[Instruction], code: list[str]) -> list[Instruction]:
    """CuTe gives a load of one element the line of its use. The line that its address came from is the better one."""

    def loads(line: int) -> bool:
        return 0 < line <= len(code) and "load" in code[line - 1]

    found, last_load = [], 0
    for number, text, line in instructions:
        last_load = line if loads(line) else last_load
        is_misplaced = text.startswith("ld.global") and not loads(line) and last_load
        found.append((number, text, last_load if is_misplaced else line))
    return found


def _instructions(ptx: str) -> list[Instruction]:
    """Inside inline assembly, `.loc` counts on and is wrong."""
    found, line, inline = [], 0, False
    for number, text in enumerate(ptx.splitlines(), 1):
        if "inline asm" in text:
            inline = "begin" in text
        elif (place := re.match(r"\s*\.loc\s+\d+ (\d+)", text)) and not inline:
            line = int(place[1]) or line
        elif not _DIRECTIVE.match(text):
            found.append((number, text.strip(), line))
    return found
