"""The examples in the pages on switches, bundles and the commands give the output that they show."""

import contextlib
import doctest
import io
import re
import shlex
import sys

import pytest
from checkout import ROOT

from turnout.tools.cli import jobs, main

DOCS = ROOT / "docs"


def steady(text):
    """Without times, and the assembler's counts."""
    return re.sub(r"in \d+ s$|(?: +\d+){3} +-$", "", text, flags=re.MULTILINE)


def check_console(block):
    line, shown = block.split("\n", 1)
    printed, status = io.StringIO(), "1" if "FAULT" in shown else "0"
    with (
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
        pytest.raises(SystemExit, match=status),
    ):
        main(shlex.split(line.removeprefix("$ turnout ")))
    matches = doctest.OutputChecker().check_output(steady(shown), steady(printed.getvalue()), doctest.ELLIPSIS)
    assert matches, f"{line}\n{printed.getvalue()}"


def test_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(jobs, "DEFAULT_JOBS", 1)
    names = {}
    for page in ("switches.md", "from-cpp.md", "cli.md", "bundles.md", "check.md", "tuning.md"):
        monkeypatch.setenv("TURNOUT_CACHE", str(tmp_path / page))
        blocks = re.findall(r"```(?:python|console)\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
        assert blocks
        for block in blocks:
            if named := re.match(r"# (\w+\.py)\n", block):
                (tmp_path / named[1]).write_text(block)
            elif block.startswith("$"):
                check_console(block)
            else:
                examples = doctest.DocTestParser().get_doctest(block, names, page, None, 0)
                failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples, clear_globs=False)
                assert (failed, attempted > 0) == (0, True)
                names = examples.globs
    del sys.modules["rows"], sys.modules["idioms"]
