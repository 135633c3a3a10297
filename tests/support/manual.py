"""Runs the examples on a page of the manual as a reader would, in the current folder.

| A block of | That starts with | Is |
|---|---|---|
| python | `# name.py` | saved under that name, for later blocks |
| python | `>>>` | a session, whose output must be the one shown |
| python | anything else | run, with the names that the page's earlier blocks made |
| console | `$ turnout` or `$ python` | commands, whose output must be the one shown, but for `...` |
"""

import contextlib
import doctest
import io
import re
import runpy
import shlex
from pathlib import Path

import pytest

from turnout.tools.cli import main

BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_page(page):
    names = {"__name__": "__main__"}
    for number, (language, block) in enumerate(BLOCK.findall(page.read_text())):
        if language == "console":
            for command in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                _check_command(*command.split("\n", 1))
        elif named := re.match(r"# (\w+\.py)\n", block):
            Path(named[1]).write_text(block)
        elif block.startswith(">>>"):
            names = _check_session(block, names, page.name)
        else:
            path = Path(f"{page.stem}-{number}.py").resolve()  # The tracer reads a kernel's lines from its file.
            path.write_text(block)
            exec(compile(block, path, "exec"), names)


def _check_session(block, names, title):
    session = doctest.DocTestParser().get_doctest(block, names, title, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(session, clear_globs=False)
    assert (failed, attempted > 0) == (0, True)
    return session.globs


def _check_command(line, shown):
    program, *arguments = shlex.split(line, comments=True)
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        if program == "python":
            (script,) = arguments
            runpy.run_path(script, run_name="__main__")
        else:
            assert program == "turnout", line
            with pytest.raises(SystemExit, match="1" if "FAULT" in shown else "0"):
                main(arguments)
    matches = doctest.OutputChecker().check_output(_steady(shown), _steady(printed.getvalue()), doctest.ELLIPSIS)
    assert matches, f"{line}\n{printed.getvalue()}"


def _steady(text):
    """Without times, and the assembler's counts."""
    return re.sub(r"in \d+ s$|(?: +\d+){3} +-$", "", text, flags=re.MULTILINE)
