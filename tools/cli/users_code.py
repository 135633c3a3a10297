"""Runs a user's file, kernel or schedule for the command line, where a mistake gets a line number and no traceback."""

import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from turnout.dsl.errors import Error, KernelError, RuledOut
from turnout.dsl.ir.expressions import Source, mistake

_LOCATED = re.compile(r".+:[0-9]+: ")


@contextmanager
def users_code(fallback: Source | None = None) -> Iterator[None]:
    """`fallback` is blamed when none of the user's lines ran, as when a function cannot be called at all.

    What the code prints goes to standard error, so that it stays out of a command's result.
    """
    try:
        with redirect_stdout(sys.stderr):
            yield
    except RuledOut:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, KernelError) and _LOCATED.match(str(error)):
            raise
        if isinstance(error, SyntaxError) and error.lineno and error.filename and error.filename[0] != "<":
            raise mistake(Source(error.filename, error.lineno), f"{type(error).__name__}: {error.msg}") from None
        source = _blamed(error) or fallback
        if source is None:
            raise
        if isinstance(error, SystemExit):
            message = 'this exits the program; put a script\'s own work under `if __name__ == "__main__":`'
        else:
            message = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}".removesuffix(": ")
        raise mistake(source, message) from None


def _blamed(error: BaseException) -> Source | None:
    """The innermost line that is the user's. One in an installed package counts only if there is no other."""
    lines = [
        Source(frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("turnout", *sys.stdlib_module_names)
    ]
    installed = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), "<")
    own = [source for source in lines if not source.file.startswith(installed)]
    return (own or lines)[-1] if lines else None
