"""The examples in docs/layouts.md give the output that they show."""

import doctest
import importlib
import re
import shlex

import pytest
import typer
from checkout import ROOT
from typer.testing import CliRunner

import turnout
from turnout.tools.cli.layout import layout

PAGE = (ROOT / "docs" / "layouts.md").read_text()


def test_python_examples():
    source = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))
    examples = doctest.DocTestParser().get_doctest(source, {"tn": turnout}, "layouts.md", None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert (failed, attempted > 0) == (0, True)


def test_command_examples():
    app = typer.Typer()
    app.command()(layout)
    examples = re.findall(r"^\$ turnout layout (.*)\n((?:[^$`].*\n)+)", PAGE, re.MULTILINE)
    assert examples
    for arguments, output in examples:
        assert CliRunner().invoke(app, shlex.split(arguments)).stdout == output


@pytest.mark.parametrize("name", ["algebra", "compose", "layout", "recast", "tiling"])
def test_the_examples_in_docstrings(name):
    result = doctest.testmod(importlib.import_module(f"turnout.dsl.core.{name}"))
    assert result.attempted
    assert not result.failed
