"""`turnout layout`: evaluate an expression in CuTe's notation."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from turnout.dsl.core import AnyLayout, notation, pictures
from turnout.dsl.errors import ArgumentError, LayoutError


def layout(
    expression: Annotated[
        str,
        typer.Argument(
            metavar="EXPR",
            help="Such as 'zipped_divide((_8,_8):(_8,_1), (_2,_4))', or - for one a line from standard input.",
        ),
    ],
    table: Annotated[bool, typer.Option("--table", help="Also print the offsets as a table.")] = False,
    svg: Annotated[Path | None, typer.Option("--svg", metavar="FILE", help="Also draw the offsets.")] = None,
    tv: Annotated[
        str | None,
        typer.Option("--tv", metavar="MxN", help="Show which thread and value hold each element of an MxN tile."),
    ] = None,
) -> None:
    """Evaluate a layout expression. _4 is a static integer and 4 a dynamic one."""
    tile = None if tv is None else _parse_tile(tv)
    if tile and svg is None:
        table = True
    if expression != "-":
        _show(expression, table, svg, tile)
        return
    for count, (number, line) in enumerate(_input_lines()):
        if count and svg is not None:
            raise ArgumentError(f"line {number}: --svg draws one layout, and this is a second")
        try:
            _show(line, table, svg, tile)
        except LayoutError as error:
            raise LayoutError(f"line {number}: {error}") from None


def _parse_tile(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*[xX,]\s*([0-9]{1,9})\s*", text)
    if not match:
        raise ArgumentError(f"--tv takes a tile's rows and columns, such as 16x8, not {text!r}")
    return int(match[1]), int(match[2])


def _input_lines() -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. An endless line is cut where it is sure to be refused."""
    chunks = iter(lambda: sys.stdin.buffer.readline(8 * notation.MAX_LENGTH), b"")
    for number, chunk in enumerate(chunks, start=1):
        line = chunk.decode("utf-8-sig", errors="replace").rstrip("\r\n")
        if line.strip() or len(line) > notation.MAX_LENGTH:
            yield number, line


def _show(expression: str, table: bool, svg: Path | None, tile: tuple[int, int] | None) -> None:
    value = notation.evaluate(expression)
    output = [notation.render(value)]
    if table or svg is not None:
        if not isinstance(value, AnyLayout):
            raise LayoutError(f"a table or a picture needs a layout, but the result is {output[0]}")
        grid = pictures.thread_value_grid(value, *tile) if tile else pictures.offset_grid(value)
        if table:
            output.append(pictures.table(grid))
        if svg is not None:
            try:
                svg.write_text(pictures.svg(grid, output[0]), encoding="utf-8")
            except OSError as error:
                raise ArgumentError(f"cannot write {svg}: {error.strerror}") from None
    typer.echo("\n".join(output))
