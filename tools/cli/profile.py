"""`turnout profile`: run a script, and report each of its launches as it would be on a card."""

import dataclasses
import difflib
import importlib
import json as json_format
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated
from unittest import mock

import typer

from turnout.dsl.errors import ArgumentError
from turnout.tools.cli.options import check_outputs, words


def profile(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python file that calls kernels on CPU tensors.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS]", help="The script's own.")] = None,
    card: Annotated[str, typer.Option(metavar="NAME", help="Such as a100, h200 or rtx4090.")] = "h100",
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Every launch, as a list.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="A roofline, as an .svg, .png or .pdf.")] = None,
    full: Annotated[
        list[str] | None, typer.Option(metavar="K[,K]", help="Compute all of these kernels' results, however slow.")
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="K[,K]", help="Leave zeros in these kernels' integer outputs, if slow.")
    ] = None,
) -> None:
    """Run a script, and report each launch as it would be on a card. It needs no GPU.

    Every time is a lower bound, and no measurement. Large launches do not compute their results.
    """
    from turnout.tools.profile import profiling
    from turnout.tools.profile.cards import card_named
    from turnout.tools.profile.report import report

    chosen, in_full, skipped = card_named(card), words(full), words(skip)
    if both := sorted(set(in_full) & set(skipped)):
        raise ArgumentError(f"--full and --skip both name {both[0]}")
    if not script.is_file():
        raise ArgumentError(f"there is no file {script} to run")
    check_outputs("turnout profile", json, plot)
    if any(path and path.exists() and path.samefile(script) for path in (json, plot)):
        raise ArgumentError(f"the output would overwrite the script {script}")

    json, plot = (path and path.absolute() for path in (json, plot))  # The script may change the folder.
    with profiling(card, in_full, skipped) as launches:
        status = _run(script.absolute(), arguments or [])
    if launches or not status:
        typer.echo(report(launches, chosen))
        if json:
            json.write_text(json_format.dumps([dataclasses.asdict(launch) for launch in launches], indent=1) + "\n")
        if plot:
            importlib.import_module("turnout.tools.profile.roofline").draw(launches, chosen, plot)
    if not launches and not status:
        typer.echo("warning: the script called no kernel on CPU tensors", err=True)
    for option, names in (("--full", in_full), ("--skip", skipped)):
        _warn_of_unused(option, names, [launch.kernel for launch in launches])
    raise typer.Exit(status)


def _run(script: Path, arguments: Sequence[str]) -> int:
    """As `python` would. What was launched before a failure is still worth reporting, so it returns a status."""
    as_python = mock.patch.multiple(sys, argv=[str(script), *arguments], path=[str(script.resolve().parent), *sys.path])
    try:
        with as_python:
            runpy.run_path(str(script), run_name="__main__")
    except SystemExit as exit:
        if exit.code not in (None, 0):
            typer.echo(f"error: the script exited with {exit.code!r}", err=True)
            return 1
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


def _warn_of_unused(option: str, names: Sequence[str], launched: Sequence[str]) -> None:
    for name in names:
        if name not in map(str.lower, launched):
            guess = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, launched, 1))
            typer.echo(f"warning: {option} names {name}, which the script did not call{guess}", err=True)
